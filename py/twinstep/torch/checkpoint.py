"""Checkpoint files that Paddle reads too."""

from typing import Any

import torch

from twinstep.core import checkpoint
from twinstep.core.checkpoint import LINEAR_WEIGHTS, FilePath, Named, Rename, Transpose
from twinstep.torch.fp8 import Quantizer
from twinstep.torch.framework import FRAMEWORK


def _named_tensors(model: torch.nn.Module) -> list[Named]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    modules = dict(model.named_modules(remove_duplicate=False))
    named = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in live:
            raise TypeError(
                f"{name!r} is neither a parameter nor a buffer, so it cannot be restored"
            )
        owner, _, leaf = name.rpartition(".")
        linear = (
            leaf in LINEAR_WEIGHTS
            and tensor.ndim == 2
            and isinstance(modules.get(owner), torch.nn.Linear)
        )
        plain_name = name.replace("_orig_mod.", "")  # what torch.compile adds
        named.append(Named(plain_name, tensor, linear, optional=leaf == "num_batches_tracked"))
    return named


def save_checkpoint(
    path: FilePath, model: torch.nn.Module, optimizer: Any, scaler: Any = None
) -> None:
    """Writes weights, buffers and the optimizer's and scaler's state to one safetensors file.

    An existing file is replaced only once the new one is whole. `optimizer` may be None.
    """
    checkpoint.save(FRAMEWORK, path, _named_tensors(model), optimizer, scaler)


def load_checkpoint(
    path: FilePath,
    model: torch.nn.Module,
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
    for module in model.modules():
        if isinstance(module, Quantizer):
            module._state_was_loaded()
