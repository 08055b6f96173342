"""Fixtures that run a test in each framework, and on each back end."""

import gc

import pytest

import twinstep
from emulated_gpu import EmulatedGpu
from helpers import get_driver
from twinstep.core.gradients.alarms import alarms
from twinstep.tools.drivers import FRAMEWORKS


@pytest.fixture(autouse=True, scope="module")
def _cheap_collections():
    """Many tests collect garbage, and walking all that the frameworks have imported is slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _default_cpu_settings():
    yield
    alarms.clear()  # After a captured clip, every later step in the process would ask them.
    twinstep.set_num_threads(None)
    twinstep.set_instruction_set(twinstep.instruction_sets()[0])


@pytest.fixture(params=FRAMEWORKS)
def cpu(request):
    """A driver for each framework, on the CPU."""
    return get_driver(request.param)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The device to put tensors on. Under the emulator that is the CPU."""
    if request.param == "emulated":
        with EmulatedGpu(seed=1):
            yield "cpu"
    else:
        yield request.param


@pytest.fixture(params=FRAMEWORKS)
def d(request, device):
    """A driver for each framework and back end."""
    return get_driver(request.param, device)


@pytest.fixture
def gpu():
    with EmulatedGpu(seed=1) as emulated:
        yield emulated


@pytest.fixture
def torch_cpu():
    return get_driver("torch")


@pytest.fixture
def paddle_cpu():
    return get_driver("paddle")
