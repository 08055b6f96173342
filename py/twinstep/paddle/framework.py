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
from paddle.base.framework import _current_expected_place, _dygraph_place_guard, global_var

from twinstep._core import attributes, hash_of_list
from twinstep.core.framework.base import Framework, OperatorCall, Parts, Refused
from twinstep.core.framework.ranks import Axes, Ranks
from twinstep.core.gradients.find import without_missing
from twinstep.paddle import ranks
from twinstep.paddle.auto_parallel import meshes
from twinstep.paddle.auto_parallel import tensors as spread

_NAMES = ("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
_DTYPE_NAMES = {getattr(paddle, name): name for name in (*_NAMES, "uint8", "bool", "complex64")}
_place = operator.attrgetter("place")
_MOST_HELD = 32  # lists of parameters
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
    tracer = global_var._dygraph_tracer_
    return None if tracer is None or tracer._amp_level == core.AmpLevel.O0 else tracer._amp_dtype


@contextmanager
def _without_autocast(inner: AbstractContextManager[Any]) -> Iterator[None]:
    """At level O2, `auto_cast` can narrow the input of any operator, even a copy's or a view's."""
    tracer = global_var._dygraph_tracer_
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        with inner:
            yield
    finally:
        tracer._amp_level = level


def _device_of(tensor: paddle.Tensor) -> Any:
    """A parameter that lies on another mesh may never have had a place here."""
    return (
        named_place(None)
        if tensor.is_dist() and spread.is_elsewhere(tensor)
        else _one_object_for(tensor.place)
    )


class Paddle(Framework):
    name = "paddle"
    tensor = paddle.Tensor
    ops_see_strides = False
    plain_types = (paddle.base.framework.EagerParamBase, paddle.Tensor)
    placement_attributes = ("is_distributed", "is_firstly_shared")
    linear_output_axis = 1

    def __init__(self) -> None:
        self.host = place_of(None)
        self.address = paddle.Tensor.data_ptr
        self.device = _device_of
        self.is_contiguous = paddle.Tensor.is_contiguous
        self.numel = paddle.Tensor._numel
        self._held: dict[int, list[Tensor]] = {}

    run = staticmethod(ops.call)
    stream = staticmethod(ops.stream_of)
    is_capturing = staticmethod(core.is_cuda_graph_capturing)

    def run_once(self, op: str, calls: Iterable[OperatorCall]) -> Callable[[], None]:
        return ops.call_once(op, [(*call[1:], self.stream(call[0])) for call in calls])

    def hold(self, tensors: list[Tensor]) -> Tensor:
        return self._hold("hold", tensors)

    def _hold(self, op: str, tensors: list[Tensor]) -> Tensor:
        with self.no_grad():
            ops.call(op, self.host, (key := self.empty([1], "int64", self.host), tensors), ())
        return key

    def no_grad(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()

    def without_grad(self, function: Callable[..., Any], *arguments: Any) -> Any:
        tracer = global_var._dygraph_tracer_
        had_grad = tracer._has_grad
        try:
            tracer._has_grad = False
            return function(*arguments)
        finally:
            tracer._has_grad = had_grad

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

    def elements(self, tensors: list[Tensor]) -> int:
        return sum(map(math.prod, attributes(tensors, "shape", ())))  # `_numel` is Python code

    def working_on(self, device: Any) -> AbstractContextManager[Any]:
        current = _current_expected_place()
        guard: AbstractContextManager[Any] = nullcontext()
        if device.is_gpu_place():
            guard = guard if device._equals(current) else _on_gpu(device.gpu_device_id())
        elif isinstance(current, paddle.CUDAPlace):
            guard = _dygraph_place_guard(paddle.CPUPlace())
        return _without_autocast(guard) if autocast_dtype() else guard

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Tensor:
        arguments, tracer = (
            (list(shape), getattr(paddle, dtype), device),
            global_var._dygraph_tracer_,
        )
        if tracer is not None and device._equals(tracer._expected_place):
            return paddle._C_ops.empty(*arguments)
        with self.working_on(device):
            return paddle._C_ops.empty(*arguments)

    def filled(
        self, shape: Sequence[int], value: float, dtype: str, device: Any, order: Sequence[int] = ()
    ) -> Tensor:
        with self.working_on(device):
            return paddle._C_ops.full(list(shape), value, getattr(paddle, dtype), device)

    def tensor_from(self, array: np.ndarray, device: Any) -> Tensor:
        """Returns a copy on the device."""
        return self.convert(core.eager.Tensor(value=array, place=paddle.CPUPlace()), None, device)

    def alias(self, tensor: Tensor) -> Tensor:
        """Paddle 2.6's `detach` would follow the other tensor to new memory."""
        if not self.numel(tensor):
            return self.copy(tensor)
        alias = self.empty([0], self.dtype(tensor), self.device(tensor))
        self.rebind(alias, tensor)
        return alias

    def rebind(self, tensor: Tensor, source: Tensor) -> None:
        dense = (tensor.get_selected_rows() if tensor.is_selected_rows() else tensor).get_tensor()
        getattr(dense, "_share_data_nocheck_with", dense._share_data_with)(source.get_tensor())

    def can_rebind(self, tensor: Tensor) -> bool:
        return tensor.is_dense() and tensor._is_initialized() and not tensor._offset()

    def pinned_zeros(self, size: int) -> Tensor:
        return core.eager.Tensor(value=np.zeros(size, np.int64), place=paddle.CUDAPinnedPlace())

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
            self.assign(tensor, self.filled(tensor.shape, 0, self.dtype(tensor), tensor.place))

    def drop_gradient(self, param: Tensor) -> None:
        try:
            param.grad = None
        except ValueError:  # Paddle 3.0 and 2.6
            param.clear_gradient(False)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        with self.working_on(a.place):
            return paddle.where(paddle.logical_or(a > b, paddle.isnan(a)), a, b)

    def operand_dtype(self, device: Any, is_exact: bool) -> str:
        """Paddle's product of bfloat16 operands is rounded to bfloat16."""
        gpu = None if is_exact else self.gpu_number(device)
        has_bfloat16 = gpu is not None and paddle.device.cuda.get_device_capability(gpu) >= (8, 0)
        return "bfloat16" if has_bfloat16 else "float32"

    def matmul(self, left: Tensor, right: Tensor, transposes_right: bool) -> Tensor:
        return paddle.matmul(left, right, transpose_y=transposes_right)

    def view(self, flat: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        if size == 0:
            return self.empty(shape, self.dtype(flat), flat.place)
        if _SLICE_LEAKS and not autocast_dtype():
            view = flat.detach()._getitem_dygraph(slice(offset, offset + size))
            if view.data_ptr() == flat.data_ptr() + offset * flat.element_size():  # not a copy
                return paddle._C_ops.view_shape(view, list(shape))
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

    def held(self, params: list[Tensor]) -> list[Tensor]:
        """Weak handles. They are cached by the identity of the parameters and of their contents."""
        if (keys := self._held.get(identity := hash_of_list(params, Tensor))) is None:
            if not self.ops_can_judge(params):
                raise Refused("a parameter is not dense and contiguous")
            keys = [self._hold("hold_parameters", params)] if params else []
            self._held = dict([*self._held.items(), (identity, keys)][-_MOST_HELD:])
        return keys

    def is_trained(self, param: Tensor) -> bool:
        return not param.stop_gradient

    def any_frozen(self, params: list[Tensor]) -> bool:
        return any(attributes(params, "stop_gradient", False))

    def is_sparse(self, grad: Tensor) -> bool:
        return bool(grad.is_selected_rows())

    def sparse_values(self, grad: Tensor) -> Tensor:
        if not grad.is_selected_rows():
            kind = "distributed" if grad.is_dist() else "sparse COO or CSR"
            raise TypeError(f"twinstep takes dense and SelectedRows gradients, got a {kind} tensor")
        if not grad.shape[0]:  # Paddle shares no memory of a gradient without rows.
            return self.empty(grad.shape, self.dtype(grad), self.device(grad))
        return grad._get_tensor_from_selected_rows()

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        if self.numel(values):
            self.rebind(grad, values)
        return grad

    def has_ranks(self) -> bool:
        return bool(paddle.distributed.is_initialized())

    def ranks(self, process_group: Any) -> Ranks:
        return ranks.of(self, process_group)

    def any_sharded(self, params: Sequence[Tensor]) -> bool:
        return any(attributes(list(params), "is_distributed", False)) or spread.any_among(params)

    def any_spread(self, params: Sequence[Tensor]) -> bool:
        """An auto-parallel program need not initialize `paddle.distributed`."""
        return self.any_sharded(params) if self.has_ranks() else any(map(Tensor.is_dist, params))

    def stages_of(self, params: Sequence[Tensor]) -> Axes:
        return meshes.stages_of(self, params) if spread.any_among(params) else ()

    def layout_reader(self, params: Sequence[Tensor]) -> Callable[[Tensor], object] | None:
        """A plain parameter turns into an auto-parallel one when an operator gets it with one."""
        if spread.any_among(params):
            return spread.layout_of
        return Tensor.is_dist if paddle.distributed.get_world_size() > 1 else None

    def shards_of(self, params: Sequence[Tensor], mp_groups: Axes) -> Parts:
        if spread.any_among(params):
            return meshes.shards_of(self, params)
        return [*params], [()] * len(params), [ranks.is_first_copy(p, mp_groups) for p in params]

    def cut_of(self, name: str, param: Tensor) -> None:
        if param.is_dist():
            axes = zip(spread.stepped_placements(param), param.process_mesh.shape, strict=True)
            if any(placement.is_shard() and size > 1 for placement, size in axes):
                raise ValueError(
                    f"{name} has the placements {spread.stepped_placements(param)}, and Muon "
                    "needs all of a matrix: it takes only Replicate()"
                )
        elif self.any_sharded([param]):
            raise ValueError(f"{name} is one part of a matrix, and Muon needs all of it")

    def local_gradients(self, params: Sequence[Tensor], grads: list[Any]) -> list[Any]:
        if not (spread.any_among(params) or spread.any_among(without_missing(grads))):
            return grads
        pairs = zip(params, grads, strict=True)
        return [None if g is None else self.local(spread.reduced(self, p, g)) for p, g in pairs]

    def reduced(self, param: Tensor, grad: Tensor) -> Tensor:
        """It works in place, since `param.grad = other` would keep the old placements."""
        if grad.is_dist():
            spread.reduce_in_place(self, param, grad)
        return grad

    def local(self, tensor: Tensor) -> Tensor:
        return spread.local(self, tensor)


FRAMEWORK = Paddle()
