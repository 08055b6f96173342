"""Checkpoint files that torch reads too."""

from collections.abc import Iterator

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from typing_extensions import override

from twinstep.core.checkpoint.checkpointer import Checkpointer
from twinstep.core.checkpoint.model import LINEAR_WEIGHTS, Named, check_restorable
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.settings import PaddleSettings

_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var", "_weight": "weight"}
_INSTANCE_NORMS = (paddle.nn.InstanceNorm1D, paddle.nn.InstanceNorm2D, paddle.nn.InstanceNorm3D)
_WRAPPERS = (paddle.DataParallel, MetaParallelBase, MixPrecisionLayer, GroupShardedStage2)


def _wrapped(layer: paddle.nn.Layer) -> paddle.nn.Layer | None:
    if not isinstance(layer, _WRAPPERS):
        return None
    return layer._layer if isinstance(layer, GroupShardedStage2) else layer._layers


def walk(layer: paddle.nn.Layer, own: str, plain: str) -> Iterator[tuple[str, str, paddle.Tensor]]:
    """Yields each tensor of a state dict, with its name there and its name without wrappers.

    A state dict itself can lack one, since a name with a dot in it can equal another.
    """
    left_out = layer._non_persistable_buffer_names_set
    buffers = [(name, buffer) for name, buffer in layer._buffers.items() if name not in left_out]
    for name, tensor in (*layer._parameters.items(), *buffers):
        if tensor is not None:
            yield own + name, plain + name, tensor
    for name, child in layer._sub_layers.items():
        if child is not None:
            inside = plain if child is _wrapped(layer) else f"{plain}{name}."
            yield from walk(child, f"{own}{name}.", inside)


def _entries(model: paddle.nn.Layer) -> list[tuple[str, str, paddle.Tensor]]:
    """Returns what `walk` yields, or the names of the unwrapped model's own `state_dict`."""
    while isinstance(model, paddle.DataParallel):
        model = model._layers
    inner, prefix = model, ""
    while (wrapped := _wrapped(inner)) is not None:
        prefix += next(f"{name}." for name, child in inner._sub_layers.items() if child is wrapped)
        inner = wrapped
    walked = list(walk(model, "", ""))
    if type(inner).state_dict is paddle.nn.Layer.state_dict and "state_dict" not in vars(inner):
        return walked
    plain_names = {own: plain for own, plain, _ in walked}
    # Hooks, such as amp.decorate's save_dtype, would return copies.
    check_restorable(inner, state_dict := inner.state_dict(use_hook=False))
    return [(prefix + n, plain_names.get(prefix + n, n), t) for n, t in state_dict.items()]


class PaddleCheckpointer(Checkpointer[paddle.nn.Layer]):
    @override
    def _named_tensors(self, model: paddle.nn.Layer) -> list[Named]:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
        layers = model.sublayers(include_self=True)
        linear = {
            id(param)
            for layer in layers
            if isinstance(layer, paddle.nn.Linear)
            for name, param in layer.named_parameters()
            if name in LINEAR_WEIGHTS and param.ndim == 2
        }
        scales = {id(layer.scale) for layer in layers if isinstance(layer, _INSTANCE_NORMS)}

        def as_in_torch(name: str, tensor: paddle.Tensor) -> str:
            owner, dot, leaf = name.rpartition(".")
            leaf = "weight" if id(tensor) in scales else _TORCH_NAMES.get(leaf, leaf)
            return owner + dot + leaf

        named = []
        for own, plain, tensor in _entries(model):
            if FRAMEWORK.is_tensor(tensor) and tensor.is_dist():
                raise TypeError(
                    f"{plain!r} is an auto-parallel tensor, so a checkpoint file cannot hold it. "
                    "Give the state dicts to paddle.distributed.save_state_dict."
                )
            has_elements = FRAMEWORK.is_tensor(tensor) and 0 not in tensor.shape
            if has_elements and not tensor._is_initialized():
                raise ValueError(f"{plain!r} has no memory yet, so a checkpoint cannot hold it")
            names = as_in_torch(plain, tensor), plain, as_in_torch(own, tensor)
            named.append(Named(*names, tensor, id(tensor) in linear))
        return named


_CHECKPOINTER = PaddleCheckpointer(FRAMEWORK, PaddleSettings)
save_checkpoint = _CHECKPOINTER.save_checkpoint
load_checkpoint = _CHECKPOINTER.load_checkpoint
