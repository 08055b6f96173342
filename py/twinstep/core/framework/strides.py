"""The operators take contiguous tensors. This gets them from tensors of any strides."""

from collections.abc import Sequence

import numpy as np

from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Device, Tensor

Order = tuple[int, ...]


def memory_order(fw: Framework, tensor: Tensor) -> Order | None:
    """The permutation that makes a transposed or channels-last tensor contiguous, if one does."""
    if fw.is_contiguous(tensor):
        return None
    strides, shape = fw.strides(tensor), tensor.shape
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    axes = [axis for axis in order if shape[axis] != 1]
    expected = 1
    for axis in reversed(axes):
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return None if axes == sorted(axes) else order


def shaped_view(
    fw: Framework, flat: Tensor, offset: int, shape: Sequence[int], order: Order | None
) -> Tensor:
    """A view of `flat` whose `memory_order` is `order`."""
    if order is None:
        return fw.view(flat, offset, shape)
    view = fw.view(flat, offset, [shape[axis] for axis in order])
    return fw.permute(view, [order.index(axis) for axis in range(len(order))])


def start_of(fw: Framework, tensor: Tensor) -> tuple[Device, int]:
    return fw.device(tensor), fw.address(tensor)


def identity(fw: Framework, tensor: Tensor) -> tuple[object, ...]:
    """Equal for two tensor objects that are the same elements."""
    return *start_of(fw, tensor), tuple(tensor.shape), tuple(fw.strides(tensor))


def is_aligned(fw: Framework, tensor: Tensor) -> bool:
    """A weight that is mapped from a safetensors file may start at any byte."""
    return not fw.numel(tensor) or fw.address(tensor) % tensor.element_size() == 0


def address_range(fw: Framework, tensor: Tensor) -> range:
    """From the first byte of a tensor that is not empty to its last."""
    pairs = zip(tensor.shape, fw.strides(tensor), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in pairs)
    return range(start := fw.address(tensor), start + elements * tensor.element_size())


class _Addresses:
    """Shows NumPy where a tensor's elements are, on whatever device. They are never read."""

    def __init__(self, fw: Framework, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (fw.address(tensor), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in fw.strides(tensor)),
        }


def overlap(fw: Framework, a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have an element in common. Interleaved ones do not."""
    first, second = (np.asarray(_Addresses(fw, tensor)) for tensor in (a, b))
    return fw.device(a) == fw.device(b) and np.shares_memory(first, second)


class Staging:
    """Contiguous stand-ins for strided tensors: views where possible, else copies."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.copies: list[tuple[Tensor, Tensor]] = []  # to be written back

    def contiguous(self, tensors: list[Tensor], written: bool) -> list[Tensor]:
        if all(map(self._fw.is_contiguous, tensors)):
            return tensors
        return [self._stand_in(tensor, written) for tensor in tensors]

    def write_back(self) -> None:
        for original, copy in self.copies:
            self._fw.assign(original, copy)

    def _stand_in(self, tensor: Tensor, written: bool) -> Tensor:
        fw = self._fw
        if fw.is_contiguous(tensor):
            return tensor
        view = fw.contiguous_view(tensor)
        return self._copy(tensor, written) if view is None else view

    def _copy(self, tensor: Tensor, written: bool) -> Tensor:
        fw = self._fw
        copy = fw.copy(tensor)
        if written:
            if is_expanded(fw, tensor):
                raise ValueError(
                    f"cannot write to a tensor of shape {list(tensor.shape)} with strides "
                    f"{list(fw.strides(tensor))}: several of its elements are one memory location"
                )
            self.copies.append((tensor, copy))
        return copy


def is_expanded(fw: Framework, tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, fw.strides(tensor), strict=True)
    return not fw.is_contiguous(tensor) and any(size > 1 and stride == 0 for size, stride in pairs)
