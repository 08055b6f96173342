"""Checkpoint files that torch reads too."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from twinstep.core.checkpoint.load import Target, load
from twinstep.core.checkpoint.match import Differences, Rename, Reshape, Transpose
from twinstep.core.checkpoint.model import LINEAR_WEIGHTS, FilePath, Named
from twinstep.core.checkpoint.routes import Parts
from twinstep.core.checkpoint.save import save
from twinstep.paddle.framework import FRAMEWORK

_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var", "_weight": "weight"}
_INSTANCE_NORMS = (paddle.nn.InstanceNorm1D, paddle.nn.InstanceNorm2D, paddle.nn.InstanceNorm3D)
_WRAPPERS = (paddle.DataParallel, MetaParallelBase, MixPrecisionLayer, GroupShardedStage2)


def _wrapped(layer: paddle.nn.Layer) -> paddle.nn.Layer | None:
    if not isinstance(layer, _WRAPPERS):
        return None
    return layer._layer if isinstance(layer, GroupShardedStage2) else layer._layers


def _walk(layer: paddle.nn.Layer, own: str, plain: str) -> Iterator[tuple[str, str, paddle.Tensor]]:
    """Each tensor of a state dict, with its name there and its name without wrappers.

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
            yield from _walk(child, f"{own}{name}.", inside)


def _entries(model: paddle.nn.Layer) -> list[tuple[str, str, paddle.Tensor]]:
    """As `_walk`, but the outermost layer that is no wrapper may have names of its own."""
    while isinstance(model, paddle.DataParallel):
        model = model._layers
    inner, prefix = model, ""
    while (wrapped := _wrapped(inner)) is not None:
        prefix += next(f"{name}." for name, child in inner._sub_layers.items() if child is wrapped)
        inner = wrapped
    walked = list(_walk(model, "", ""))
    if type(inner).state_dict is paddle.nn.Layer.state_dict and "state_dict" not in vars(inner):
        return walked
    plain_names = {own: plain for own, plain, _ in walked}
    live, entries = {id(tensor) for tensor in (*inner.parameters(), *inner.buffers())}, []
    # Hooks, such as amp.decorate's save_dtype, would return copies.
    for name, tensor in inner.state_dict(use_hook=False).items():
        if id(tensor) not in live:
            raise TypeError(
                f"{name!r} is neither a parameter nor a buffer, so it cannot be restored"
            )
        entries.append((prefix + name, plain_names.get(prefix + name, name), tensor))
    return entries


def _named_tensors(model: paddle.nn.Layer) -> list[Named]:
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
        return owner + dot + ("weight" if id(tensor) in scales else _TORCH_NAMES.get(leaf, leaf))

    named = []
    for own, plain, tensor in _entries(model):
        if FRAMEWORK.is_tensor(tensor) and 0 not in tensor.shape and not tensor._is_initialized():
            raise ValueError(f"{plain!r} has no memory yet, so a checkpoint cannot hold it")
        names = as_in_torch(plain, tensor), plain, as_in_torch(own, tensor)
        named.append(Named(*names, tensor, id(tensor) in linear))
    return named


def save_checkpoint(
    path: FilePath, model: paddle.nn.Layer, optimizer: Any, scaler: Any = None
) -> None:
    """Writes weights, buffers and the optimizer's and scaler's state to one safetensors file.

    An existing file is replaced only once the new one is whole. `optimizer` may be None.
    """
    save(FRAMEWORK, path, partial(_named_tensors, model), optimizer, scaler)


def load_checkpoint(
    path: FilePath,
    model: paddle.nn.Layer,
    optimizer: Any,
    scaler: Any = None,
    *,
    rename: Rename = None,
    transpose: Transpose = None,
    split: Parts = None,
    merge: Parts = None,
    reshape: Reshape = None,
) -> None:
    """Loads a file from either framework, in place. If anything does not fit, nothing changes.

    `rename` maps the file's names to the model's. `transpose` names the model's matrices that the
    file holds transposed; Linear weights need no mention. `split` maps a name in the file to the
    model's tensors that it is cut into, and `merge` one in the model to the file's that are joined
    for it. `reshape` names tensors whose shapes differ. State goes the way of its weight.
    """
    target = Target(partial(_named_tensors, model), FRAMEWORK.assign)
    differences = Differences(rename, transpose, split, merge, reshape)
    load(FRAMEWORK, path, target, optimizer, scaler, differences)
