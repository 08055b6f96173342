import pytest

from helpers import get_driver, need_paddle


@pytest.fixture
def d(paddle_cpu):
    need_paddle(paddle_cpu, (3, 0), "static programs are not PIR")
    return paddle_cpu


@pytest.fixture
def anywhere(d, device):
    return get_driver("paddle", device)


@pytest.fixture
def paddle(d):
    return d.lib
