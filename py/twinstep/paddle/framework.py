"""PaddlePaddle, as the shared logic sees it."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from twinstep.paddle import ops  # isort: skip  (first: it explains a missing Paddle)

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import _current_expected_place, _dygraph_place_guard, _dygraph_tracer
from paddle.nn.clip import merge_selected_rows

from twinstep._core import attributes
from twinstep.core.framework.base import Call, Framework
from twinstep.core.framework.ranks import Axes, Ranks
from twinstep.paddle import ranks

_NAMES = ("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
_DTYPE_NAMES = {getattr(paddle, name): name for name in (*_NAMES, "uint8", "bool", "complex64")}
_place = operator.attrgetter("place")
# Paddle 3.3 loses 56 bytes whenever Python constructs a Tensor.
_SLICE_LEAKS = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)


@functools.cache
def place_of(gpu: int | None) -> Any:
    place = core.Place()
    place.set_place(paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu))
    return place


def _one_object_for(place: Any) -> Any:
    """Before Paddle 3.2, a Place equals only itself. Pinned memory is the host's."""
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return place_of(None)
    return place_of(place.gpu_device_id()) if place.is_gpu_place() else place


def named_place(name: Any) -> Any:
    """From a string or any kind of place. None, as under LazyGuard, is the current place."""
    place = core.Place()
    if name is None or (isinstance(name, core.Place) and name._type() == place._type()):
        name = paddle.get_device()
    place.set_place(paddle.base.framework._get_paddle_place(name))
    return _one_object_for(place)


def _switch_cuda_to(gpu: int) -> None:
    paddle._C_ops.empty([0], paddle.int64, place_of(gpu))  # Paddle 2.6 has no call for only this


@contextmanager
def _on_gpu(gpu: int) -> Iterator[None]:
    """Makes a GPU both Paddle's current place and CUDA's current device.

    An operator runs on the current place, wherever its inputs are, and leaves CUDA there. In
    Paddle 2.6 a method such as `_copy_to` or `clear_gradient` runs wherever CUDA was left.
    """
    place = _current_expected_place()
    is_gpu = isinstance(place, paddle.CUDAPlace)
    before = place.get_device_id() if is_gpu else core.get_cuda_current_device_id()
    try:
        with _dygraph_place_guard(paddle.CUDAPlace(gpu)):
            _switch_cuda_to(gpu)
            yield
    finally:
        _switch_cuda_to(before)


def autocast_dtype() -> str | None:
    tracer = _dygraph_tracer()
    return None if tracer is None or tracer._amp_level == core.AmpLevel.O0 else tracer._amp_dtype


@contextmanager
def _without_autocast(inner: AbstractContextManager[Any]) -> Iterator[None]:
    """At level O2, `auto_cast` can narrow the input of any operator, even a copy's or a view's."""
    tracer = _dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        with inner:
            yield
    finally:
        tracer._amp_level = level


def _device_of(tensor: paddle.Tensor) -> Any:
    return _one_object_for(tensor.place)


class Paddle(Framework):
    name = "paddle"
    tensor = paddle.Tensor
    ops_see_strides = False

    def __init__(self) -> None:
        self.host = place_of(None)
        self.address = paddle.Tensor.data_ptr
        self.device = _device_of
        self.is_contiguous = paddle.Tensor.is_contiguous
        self.numel = paddle.Tensor._numel

    run = staticmethod(ops.call)
    stream = staticmethod(ops.stream_of)
    is_capturing = staticmethod(core.is_cuda_graph_capturing)

    def run_once(self, op: str, calls: Iterable[Call]) -> Callable[[], None]:
        return ops.call_once(op, [(*call[1:], self.stream(call[0])) for call in calls])

    def no_grad(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()

    def dtype_name(self, dtype: Any) -> str:
        return _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("paddle.")

    def is_gpu(self, device: Any) -> bool:
        if not (device.is_cpu_place() or device.is_gpu_place()):
            raise ValueError(f"twinstep runs on the CPU and on CUDA, but got device {device}")
        return bool(device.is_gpu_place())

    def gpu_number(self, device: Any) -> int | None:
        return device.gpu_device_id() if self.is_gpu(device) else None

    def devices(self, tensors: Sequence[Tensor]) -> list[Any]:
        if tensors and all(map(tensors[0].place._equals, map(_place, tensors))):
            return [self.device(tensors[0])] * len(tensors)
        return super().devices(tensors)

    def working_on(self, device: Any) -> AbstractContextManager[Any]:
        current = _current_expected_place()
        guard: AbstractContextManager[Any] = nullcontext()
        if device.is_gpu_place():
            guard = guard if device._equals(current) else _on_gpu(device.gpu_device_id())
        elif isinstance(current, paddle.CUDAPlace):
            guard = _dygraph_place_guard(paddle.CPUPlace())
        return _without_autocast(guard) if autocast_dtype() else guard

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Tensor:
        with self.working_on(device):
            return paddle._C_ops.empty(list(shape), getattr(paddle, dtype), device)

    def full(self, size: int, value: float, dtype: str, device: Any) -> Tensor:
        with self.working_on(device):
            return paddle._C_ops.full([size], value, getattr(paddle, dtype), device)

    def pinned_zero(self) -> Tensor:
        return core.eager.Tensor(value=np.zeros(1, np.int64), place=paddle.CUDAPinnedPlace())

    def from_numpy(self, array: np.ndarray) -> Tensor:
        shares = array.flags.c_contiguous and array.size > 0
        return core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=shares)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        # numpy() of a view copies all of the memory that it is a view of.
        return self.copy(tensor).numpy()

    def convert(self, tensor: Tensor, dtype: str | None, device: Any) -> Tensor:
        cast = dtype is not None and dtype != self.dtype(tensor)
        move = device is not None and not tensor.place._equals(device)
        if (cast or move) and not tensor.is_contiguous():
            tensor = self.copy(tensor)
        if move:
            gpus = [end.gpu_device_id() for end in (tensor.place, device) if end.is_gpu_place()]
            with _on_gpu(gpus[0]) if gpus else nullcontext():
                tensor = tensor._copy_to(device, True)
        if not cast:
            return tensor
        with self.working_on(tensor.place):
            return self._unpinned(tensor).astype(dtype)

    def _unpinned(self, tensor: Tensor) -> Tensor:
        """The same memory as a CPU tensor, for as long as `tensor` lives.

        An operator works on a copy of a pinned tensor, and moves one that it writes.
        """
        if not tensor.place.is_cuda_pinned_place() or self.numel(tensor) == 0:
            return tensor
        size = self.numel(tensor) * tensor.element_size()
        memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
        dtype = self.dtype(tensor).replace("bfloat16", "uint16")
        return self.from_numpy(np.ndarray(tensor.shape, dtype, memory))

    def copy(self, tensor: Tensor) -> Tensor:
        # Not contiguous(), which changes the tensor itself and cuts a view off from its base.
        with self.working_on(tensor.place):
            if self.numel(tensor) == 0:  # which Paddle 2.6 cannot clone
                return paddle._C_ops.empty(tensor.shape, tensor.dtype, tensor.place)
            return paddle._C_ops.assign(self._unpinned(tensor))

    def assign(self, target: Tensor, source: Tensor) -> None:
        target = self._unpinned(target)
        source = self.convert(source, self.dtype(target), target.place)
        with self.working_on(target.place):
            paddle.assign(source if source.is_contiguous() else self.copy(source), target)

    def clear(self, tensor: Tensor) -> None:
        size = self.numel(tensor)
        if size and tensor.is_contiguous():
            with self.working_on(tensor.place):
                self._unpinned(tensor).zero_()
        elif size:
            self.assign(
                tensor, self.full(size, 0, self.dtype(tensor), tensor.place).view(tensor.shape)
            )

    def drop_gradient(self, param: Tensor) -> None:
        try:
            param.grad = None
        except ValueError:  # Paddle 3.0 and 2.6
            param.clear_gradient(False)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        with self.working_on(a.place):
            return paddle.where(paddle.logical_or(a > b, paddle.isnan(a)), a, b)

    def view(self, flat: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        if size == 0:
            return self.empty(shape, self.dtype(flat), flat.place)
        if _SLICE_LEAKS and not autocast_dtype():
            view = flat.detach()[offset : offset + size]
            if view.data_ptr() == flat.data_ptr() + offset * flat.element_size():  # not a copy
                return view.view(list(shape))
        # Not Tensor._slice, which copies to the current place.
        view = core.eager.Tensor(flat.get_tensor()._slice(offset, offset + size), flat.place)
        view.get_tensor()._set_dims(list(shape))
        return view

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.strides

    def permute(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        with self.working_on(tensor.place):
            view = tensor.transpose(list(order))
        if view.data_ptr() != tensor.data_ptr():
            raise RuntimeError("strided tensors need FLAGS_use_stride_kernel=1")
        return view

    def contiguous_view(self, tensor: Tensor) -> Tensor | None:
        has_odd_axis = 1 in tensor.shape and self.numel(tensor) > 1
        with self.working_on(tensor.place):
            if has_odd_axis and (squeezed := tensor.squeeze()).is_contiguous():
                view = squeezed.view(tensor.shape)
                if view.is_contiguous() and view.data_ptr() == tensor.data_ptr():
                    return view
        return None

    def all_dense(self, tensors: Sequence[Tensor]) -> bool:
        return all(map(paddle.Tensor.is_dense, tensors))

    def ops_can_judge(self, tensors: Sequence[Tensor]) -> bool:
        return all(map(Tensor.is_dense, tensors)) and all(map(self.is_contiguous, tensors))

    def merge_sparse(self, grad: Tensor) -> Tensor:
        if not grad.is_selected_rows():
            kind = "distributed" if grad.is_dist() else "sparse COO or CSR"
            raise TypeError(f"twinstep takes dense and SelectedRows gradients, got a {kind} tensor")
        with self.working_on(grad.place):
            return merge_selected_rows(grad)

    def sparse_values(self, grad: Tensor) -> Tensor:
        return grad._get_tensor_from_selected_rows()

    def has_ranks(self) -> bool:
        return bool(paddle.distributed.is_initialized())

    def ranks(self, process_group: Any) -> Ranks:
        return ranks.of(self, process_group)

    def any_sharded(self, params: Sequence[Tensor]) -> bool:
        return any(attributes(list(params), "is_distributed", False))

    def shard_of(self, param: Tensor, apart: Axes) -> tuple[Tensor, Axes, bool]:
        return param, (), ranks.is_first_copy(param, apart)


FRAMEWORK = Paddle()
