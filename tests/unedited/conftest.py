import pytest

from helpers import stock_scalers


@pytest.fixture
def make_scaler(cpu):
    with stock_scalers(cpu) as make:
        yield make
