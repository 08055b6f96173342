"""Checkpoint files that torch reads too."""

from typing import Any

import paddle

from twinstep.core import checkpoint
from twinstep.core.checkpoint import LINEAR_WEIGHTS, FilePath, Named, Rename, Transpose
from twinstep.paddle.framework import FRAMEWORK

_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var", "_weight": "weight"}
_INSTANCE_NORMS = (paddle.nn.InstanceNorm1D, paddle.nn.InstanceNorm2D, paddle.nn.InstanceNorm3D)


def _named_tensors(model: paddle.nn.Layer) -> list[Named]:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    while isinstance(model, paddle.DataParallel):
        model = model._layers
    layers = model.sublayers(include_self=True)
    linear = {
        id(param)
        for layer in layers
        if isinstance(layer, paddle.nn.Linear)
        for name, param in layer.named_parameters()
        if name in LINEAR_WEIGHTS and param.ndim == 2
    }
    scales = {id(layer.scale) for layer in layers if isinstance(layer, _INSTANCE_NORMS)}
    named = []
    # Hooks, such as amp.decorate's save_dtype, would return copies.
    for name, tensor in model.state_dict(use_hook=False).items():
        owner, dot, leaf = name.rpartition(".")
        leaf = "weight" if id(tensor) in scales else _TORCH_NAMES.get(leaf, leaf)
        named.append(Named(owner + dot + leaf, tensor, id(tensor) in linear))
    return named


def save_checkpoint(
    path: FilePath, model: paddle.nn.Layer, optimizer: Any, scaler: Any = None
) -> None:
    """Writes weights, buffers and the optimizer's and scaler's state to one safetensors file.

    An existing file is replaced only once the new one is whole. `optimizer` may be None.
    """
    checkpoint.save(FRAMEWORK, path, _named_tensors(model), optimizer, scaler)


def load_checkpoint(
    path: FilePath,
    model: paddle.nn.Layer,
    optimizer: Any,
    scaler: Any = None,
    *,
    rename: Rename = None,
    transpose: Transpose = None,
) -> None:
    """Loads a file from either framework, in place. If anything does not fit, nothing changes.

    `rename` maps the file's names to the model's. `transpose` names the model's matrices that the
    file holds transposed; Linear weights need no mention.
    """
    checkpoint.load(FRAMEWORK, path, _named_tensors(model), optimizer, scaler, rename, transpose)
