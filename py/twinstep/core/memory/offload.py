"""Pinned host memory, which the step's kernel reads and writes across the bus."""

import ctypes
import threading
import weakref
from typing import NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.memory.deferred import Stowed

_unused: list[tuple[int, int]] = []  # pieces that are still to be freed, each with its GPU


def _free_unused(fw: Framework) -> None:
    while _unused and not fw.is_capturing():
        _core.unpin(*_unused.pop())


def _free(fw: Framework, gpu: int, address: int) -> None:
    """Freeing waits for the GPU, which would end a capture. So it may be left for the next time.

    The garbage collector also calls this in threads that cannot tell whether another is capturing.
    """
    _unused.append((gpu, address))
    if threading.current_thread() is threading.main_thread():
        _free_unused(fw)


class Offload(NamedTuple):
    """The host memory of one GPU's state."""

    fw: Framework
    gpu: int

    def zeros(self, size: int, dtype: str) -> Tensor:
        """Returns a host tensor of exactly this size, which is freed with its last view."""
        _free_unused(self.fw)
        kind = np.dtype(dtype.replace("bfloat16", "uint16"))
        address = _core.pin(self.gpu, size * kind.itemsize)
        if not address:
            raise MemoryError(
                f"offload_state could not pin {size * kind.itemsize / 2**30:.3g} GiB of host "
                "memory, and nothing has changed. Free some, or choose smaller state, such as "
                "moment_dtype='int8'."
            )
        memory = (ctypes.c_char * (size * kind.itemsize)).from_address(address)
        weakref.finalize(memory, _free, self.fw, self.gpu, address).atexit = False
        return self.fw.from_numpy(np.frombuffer(memoryview(memory), kind))

    def wait(self) -> None:
        """Lets the last step finish, on whatever stream or graph it runs."""
        self.fw.refuse_capture("reading or writing offloaded state")
        _core.wait(self.gpu)

    def stowed(self, view: Tensor) -> Stowed:
        def read() -> Tensor:
            self.wait()
            return view

        def write(values: Tensor) -> None:
            self.fw.assign(read(), values)

        return Stowed(self.fw.dtype(view), tuple(view.shape), read, view, write)
