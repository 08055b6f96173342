"""What this rank holds of an auto-parallel tensor, and which part of a parameter it steps.

Those two differ under `ShardingStage1` and `ShardingStage2`. The ranks along the sharding axis then
have the same weights, but each steps one slice of them, and has the state of that slice alone.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from twinstep.core.framework.base import Framework

Placements = list[Any]
SHARDING_AXIS = "_twinstep_sharding_axis"  # of a parameter; `shard_optimizer` sets it


def refuse_old_paddle() -> None:
    """Paddle 2.6 cannot make an auto-parallel tensor of the ranks' parts."""
    if paddle.version.major == "2":
        raise NotImplementedError(
            f"twinstep needs Paddle 3.0 or later for auto-parallel tensors, and this is "
            f"{paddle.__version__}"
        )


def any_among(tensors: Sequence[Tensor]) -> bool:
    return any(map(Tensor.is_dist, tensors))


def is_elsewhere(tensor: Tensor) -> bool:
    """Whether it has no memory here: its mesh lacks this rank, or its shard is empty, or it is a
    gradient that has been freed."""
    return tensor.is_dist() and not tensor._is_initialized()


def local(fw: Framework, tensor: Tensor) -> Tensor:
    if not tensor.is_dist():
        return tensor
    if tensor._is_initialized():
        return tensor._local_value()
    return fw.empty([0], "float32", current_device(fw))


def current_device(fw: Framework) -> Any:
    return fw.device(paddle.empty([1]))


def layout_of(param: Tensor) -> str | None:
    """Changes whenever a `local` tensor that was taken earlier stops being the parameter's."""
    if not param.is_dist():
        return None
    address = param.data_ptr() if param._is_initialized() else None
    return f"{address} {param._local_shape} {getattr(param, SHARDING_AXIS, None)}"


def from_local(part: Tensor, shape: Sequence[int], mesh: Any, placements: Placements) -> Tensor:
    """Shares the part's memory. Unlike `dtensor_from_local`, it takes uneven shards."""
    refuse_old_paddle()
    layout = {"dims": list(shape), "process_mesh": mesh, "placements": placements}
    return Tensor(part, place=part.place, **layout)


def replicated(mesh: Any) -> Placements:
    return [dist.Replicate()] * mesh.ndim


def placements_of(tensor: Tensor) -> Placements:
    """Returns one for each axis of the mesh. Paddle keeps as many as it was given."""
    mesh = tensor.process_mesh
    return [*tensor.placements, *replicated(mesh)][: mesh.ndim]


def coordinates(mesh: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)))


def resharded(fw: Framework, tensor: Tensor, mesh: Any, placements: Placements) -> Tensor:
    """Returns the tensor itself if it is laid out so already. Otherwise it is a collective."""
    if is_elsewhere(tensor) or (
        placements_of(tensor) == placements and tensor.process_mesh == mesh
    ):
        return tensor
    with fw.no_grad(), fw.working_on(tensor.place):
        if tensor.place.is_gpu_place():
            return dist.reshard(tensor, mesh, placements)
        # On a CPU, Paddle has no reduce-scatter, no all-to-all and no collectives for 16 bits.
        dtype, own = fw.dtype(tensor), tensor.process_mesh
        wide = _cast(fw, tensor, "float32" if tensor.element_size() < 4 else dtype)
        whole = dist.reshard(wide, own, replicated(own))
        return _cast(fw, dist.reshard(whole, mesh, placements), dtype)


def _cast(fw: Framework, tensor: Tensor, dtype: str) -> Tensor:
    if is_elsewhere(tensor) or fw.dtype(tensor) == dtype:
        return tensor
    return mapped(tensor, lambda part: fw.convert(part, dtype, None))


def mapped(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies an elementwise function to this rank's part, and keeps the layout."""
    if not tensor.is_dist():
        return function(tensor)
    if is_elsewhere(tensor):
        return tensor
    part = function(tensor._local_value())
    return from_local(part, tensor.shape, tensor.process_mesh, placements_of(tensor))


def sliced_along(param: Tensor) -> tuple[int, int] | None:
    """Returns the sharding axis of the mesh, and the dimension that is sliced over it."""
    if (axis := getattr(param, SHARDING_AXIS, None)) is None or not param.is_dist():
        return None
    placements, sizes = placements_of(param), param.process_mesh.shape
    if axis >= len(sizes) or sizes[axis] == 1 or not placements[axis].is_replicated():
        return None
    taken = {placement.get_dim() for placement in placements if placement.is_shard()}
    free = (dim for dim, size in enumerate(param.shape) if dim not in taken and size >= sizes[axis])
    return next(((axis, dim) for dim in free), None)


def stepped_placements(param: Tensor) -> Placements:
    """Returns how the parameter's state is laid out, and its gradient once that is reduced."""
    placements = placements_of(param)
    if (along := sliced_along(param)) is not None:
        placements[along[0]] = dist.Shard(along[1])
    return placements


def stepped_part(fw: Framework, param: Tensor) -> Tensor:
    """Returns a view of the weights that this rank steps."""
    held = local(fw, param)
    if (along := sliced_along(param)) is None or is_elsewhere(param):
        return held
    (axis, dim), mesh = along, param.process_mesh
    index, (size, longer) = coordinates(mesh)[axis], divmod(held.shape[dim], mesh.shape[axis])
    begin, end = (i * size + min(i, longer) for i in (index, index + 1))
    with fw.working_on(held.place):
        part = paddle.slice(held, [dim], [begin], [end])
    if not part._is_shared_buffer_with(held):
        raise RuntimeError("ShardingStage1 and ShardingStage2 need FLAGS_use_stride_kernel=1")
    return part


def gather_slices(fw: Framework, param: Tensor) -> None:
    """Gives the parameter the slices that other ranks have stepped. Collective."""
    if sliced_along(param) is not None and not is_elsewhere(param):
        part = stepped_part(fw, param)
        slices = like_state(param, part if part.is_contiguous() else fw.copy(part))
        whole = resharded(fw, slices, param.process_mesh, placements_of(param))
        fw.assign(param._local_value(), whole._local_value())


def like_state(param: Tensor, part: Tensor) -> Tensor:
    """Returns a tensor of this rank's state as Paddle's distributed checkpoint needs it."""
    if not param.is_dist():
        return part
    return from_local(part, param.shape, param.process_mesh, stepped_placements(param))


def own_part(fw: Framework, param: Tensor, value: Any, placements: Placements | None = None) -> Any:
    """Returns this rank's part of a saved tensor, whether that is whole or laid out in any way.

    The placements are by default those of the parameter's state. What fits none is left as it is.
    """
    if not fw.is_tensor(value):
        if not (isinstance(value, np.ndarray) and param.is_dist()):
            return value
        value = fw.from_numpy(value.copy())
    if not param.is_dist():
        return whole_of(fw, value)
    if _has_lost_its_placements(value):
        value = value._local_value()
    mesh, shape = param.process_mesh, list(value.shape)
    if not value.is_dist() and shape in (list(param.shape), param._local_shape):
        given = replicated(mesh) if shape == list(param.shape) else placements_of(param)
        value = from_local(fw.convert(value, None, fw.device(param)), param.shape, mesh, given)
    if not value.is_dist() or list(value.shape) != list(param.shape):
        return value
    return local(fw, resharded(fw, value, mesh, placements or stepped_placements(param)))


def _has_lost_its_placements(tensor: Tensor) -> bool:
    """`copy.deepcopy` of a sharded tensor holds this rank's shard, but claims to be a replica."""
    if not tensor.is_dist() or is_elsewhere(tensor):
        return False
    is_sharded = any(placement.is_shard() for placement in tensor.placements)
    return not is_sharded and tensor._local_shape != list(tensor.shape)


def whole_of(fw: Framework, tensor: Tensor) -> Tensor:
    """Returns a dense tensor with all the values. It is a collective unless they are replicated."""
    if not tensor.is_dist():
        return tensor
    return local(fw, resharded(fw, tensor, tensor.process_mesh, replicated(tensor.process_mesh)))


def reduced(fw: Framework, param: Tensor, grad: Tensor) -> Tensor:
    """Returns a gradient that is laid out as the parameter's state is. `grad` stays as it is."""
    if not grad.is_dist():
        if param.is_dist() and stepped_placements(param) != replicated(param.process_mesh):
            raise TypeError(f"{param.name} is sharded, but its gradient is a plain tensor")
        return grad
    if not param.is_dist():
        return resharded(fw, grad, grad.process_mesh, replicated(grad.process_mesh))
    return resharded(fw, grad, param.process_mesh, stepped_placements(param))


def reduce_in_place(fw: Framework, param: Tensor, grad: Tensor) -> None:
    """The same for an auto-parallel gradient that is about to be clipped or unscaled."""
    if (better := reduced(fw, param, grad)) is grad:
        return
    if (
        not param.stop_gradient
        and param.grad is not None
        and layout_of(param.grad) == layout_of(grad)
    ):
        hook = getattr(param, "_twinstep_restorer", None)
        if hook is None or hook.param() is not param:  # A copy of a parameter has no hooks.
            param.register_hook(hook := _Restorer(fw, param))
            param._twinstep_restorer = hook
        hook.placements = copy.deepcopy(placements_of(grad))  # Paddle frees them with the layout.
    _rebind(grad, better)


class _Restorer:
    """Gives `param.grad` its old placements back, just before a backward pass adds to it.

    Paddle adds the two local parts whatever their placements are, so a Partial gradient would be
    added to a reduced one. The hook stays, since one that removes itself ends the process.
    """

    def __init__(self, fw: Framework, param: Tensor) -> None:
        self._fw, self.param = fw, weakref.ref(param)
        self.placements: Placements | None = None

    def __call__(self, _: Tensor) -> None:
        placements, self.placements = self.placements, None
        grad: Any = getattr(self.param(), "grad", None)
        if placements is not None and grad is not None and grad.is_dist():
            _rebind(grad, resharded(self._fw, grad, grad.process_mesh, placements))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _rebind(tensor: Tensor, source: Tensor) -> None:
    if source is not tensor:
        tensor.get_tensor()._share_data_with(source.get_tensor())
