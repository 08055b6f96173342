"""Runs the real paddlepaddle-gpu 2.6.2 without a GPU. docs/hardware.md says what that shows.

`python -m gpu_stand_in MODULE ...` runs a module, such as pytest, over two stand-in GPUs that live
in host memory. Paddle's choice of kernel and device, its allocators and its copies run unchanged.
Its GPU kernels get the arithmetic of its CPU kernels, and ours that of our CPU back end.

They record each mistake that real GPUs would punish, or would hide, as a *fault*: the use of a GPU
that is not current, a wrong stream, or a wait inside a step. tests/paddle_gpu/mistakes.py makes
each of these, to show that it is caught.
"""

from contextlib import contextmanager

library = None  # while the stand-in is installed


def take_faults():
    """Those since the last call."""
    return library.take_faults().decode().splitlines() if library else []


def host_waits():
    """How often the main thread has waited for a GPU."""
    return library.count_waits()


def twinstep_calls():
    """How often an operator has reached the place of the CUDA back end."""
    return library.count_twinstep_calls()


@contextmanager
def no_host_waits():
    """Inside, a wait is a fault."""
    library.forbid_waits(True)
    try:
        yield
    finally:
        library.forbid_waits(False)


def lend_fp8_dtypes(paddle):
    """Paddle 2.6 has none. twinstep only stores codes in them, which bytes can do too."""
    if not hasattr(paddle, "float8_e4m3fn"):
        paddle.float8_e4m3fn = paddle.float8_e5m2 = paddle.uint8
