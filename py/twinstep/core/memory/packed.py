"""8-bit moments, between their codes and the bfloat16 tensors that programs and files see."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import is_aligned
from twinstep.core.framework.tensors import Tensor
from twinstep.core.memory.deferred import Deferred, Stowed, tensor_of
from twinstep.core.memory.offload import Offload

_PACKABLE = ("float32", "bfloat16", "float16")


class _Loan(NamedTuple):
    arrays: dict[str, Tensor]
    checksum: int


@dataclass(eq=False)
class PackedMoments:
    """One parameter's arrays, which are packed together. See common_csrc/math/packed.h.

    Checkpoint libraries load by writing into the tensors of a state dict. So a state dict borrows
    the values as host tensors, and what those hold at the next step is the state.
    """

    fw: Framework
    rule: int  # its code
    names: tuple[str, ...]
    shape: tuple[int, ...]
    memory: Tensor
    offload: Offload | None
    loan: _Loan | None = None

    def stowed(self, name: str) -> Stowed:
        read, write = partial(self._read, name), partial(self._write, name)
        return Stowed("bfloat16", self.shape, read, self.memory, write, partial(self._lend, name))

    def codes_of(self, arrays: Mapping[str, Tensor | Deferred | None]) -> Tensor:
        """Returns new bytes for `memory`, on the device of the first array. None is zeros."""
        fw = self.fw
        given = {name: tensor_of(array) for name, array in arrays.items() if array is not None}
        device = fw.device(next(iter(given.values())))

        def packable(array: Tensor | None) -> Tensor:
            if array is None:
                return fw.full(math.prod(self.shape), 0, "bfloat16", device)
            array = fw.convert(array, None if fw.dtype(array) in _PACKABLE else "float32", device)
            return array if fw.is_contiguous(array) and is_aligned(fw, array) else fw.copy(array)

        codes = fw.empty(self.memory.shape, "uint8", device)
        with fw.no_grad():
            values = [packable(given.get(name)) for name in self.names]
            fw.run("pack", device, (codes, values), (self.rule,))
        return codes

    def take_back(self) -> None:
        """Ends a loan, and packs what the program has written into it."""
        if self.loan is not None and self._checksum(self.loan.arrays) != self.loan.checksum:
            self.fw.refuse_capture("taking over what was written into a state dict")
            self._store(self.loan.arrays)
        self.loan = None

    def _read(self, name: str) -> Tensor:
        if self.loan is not None:
            return self.loan.arrays[name]
        if self.offload is not None:
            self.offload.wait()
        fw, device = self.fw, self.fw.device(self.memory)
        values = fw.empty(self.shape, "bfloat16", device)
        numbers = self.rule, len(self.names), self.names.index(name)
        fw.run("unpack", device, (values, self.memory), numbers)
        return values

    def _write(self, name: str, values: Tensor) -> None:
        if self.loan is not None:
            return self.fw.assign(self.loan.arrays[name], values)
        self._store({each: values if each == name else self._read(each) for each in self.names})

    def _store(self, arrays: Mapping[str, Tensor]) -> None:
        codes = self.codes_of(arrays)
        if self.offload is not None:
            self.offload.wait()
        self.fw.assign(self.memory, codes)

    def _lend(self, name: str) -> Tensor:
        if self.loan is None:
            fw = self.fw
            arrays = {each: fw.convert(self._read(each), None, fw.host) for each in self.names}
            self.loan = _Loan(arrays, self._checksum(arrays))
        return self.loan.arrays[name]

    def _checksum(self, arrays: Mapping[str, Tensor]) -> int:
        checksum = 0
        for array in arrays.values():
            checksum = zlib.crc32(self.fw.to_numpy(array).tobytes(), checksum)
        return checksum
