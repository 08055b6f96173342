"""Checkpoint files that Paddle reads too."""

from functools import partial
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from twinstep.core.atomic import Action
from twinstep.core.checkpoint.load import Target, load
from twinstep.core.checkpoint.match import Differences, Rename, Reshape, Transpose
from twinstep.core.checkpoint.model import LINEAR_WEIGHTS, FilePath, Named
from twinstep.core.checkpoint.routes import Parts
from twinstep.core.checkpoint.save import save
from twinstep.torch.fp8 import Quantizer
from twinstep.torch.framework import FRAMEWORK

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def _wrapped_child(module: torch.nn.Module | None) -> str | None:
    if isinstance(module, _PARALLEL):
        return "module"
    return "_orig_mod" if isinstance(module, OptimizedModule) else None


def _without_wrappers(model: torch.nn.Module, name: str) -> tuple[str, torch.nn.Module | None]:
    """The plain form of a state dict's key, and the module that has the tensor. That is None if a
    hook has chosen the key."""
    *path, leaf = name.split(".")
    module: torch.nn.Module | None = model
    kept = []
    for part in [*path, None]:
        while isinstance(module, ActivationWrapper):  # It keeps itself out of a state dict.
            module = module._checkpoint_wrapped_module
        if part is not None:
            kept += [part] * (part != _wrapped_child(module))
            children = {} if module is None else module._modules
            module = children[part] if part in children else None  # noqa: SIM401 (TorchScript's)
    return ".".join([*kept, leaf]), module


def _named_tensors(model: torch.nn.Module) -> list[Named]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    while isinstance(model, _PARALLEL):
        model = model.module
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    in_linears = {id(param) for module in linears for param in module.parameters(recurse=False)}
    named = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in live:
            raise TypeError(
                f"{name!r} is neither a parameter nor a buffer, so it cannot be restored"
            )
        plain, owner = _without_wrappers(model, name)
        leaf = name.rpartition(".")[2]
        linear = id(tensor) in in_linears if owner is None else isinstance(owner, torch.nn.Linear)
        linear = linear and leaf in LINEAR_WEIGHTS and tensor.ndim == 2
        old_name = name.replace("_orig_mod.", "")
        named.append(Named(plain, name, old_name, tensor, linear, leaf == "num_batches_tracked"))
    return named


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    if not target.is_inference():
        return FRAMEWORK.assign(target, source)
    with torch._C._InferenceMode(True):  # Unlike torch.inference_mode, it always gets to its exit.
        FRAMEWORK.assign(target, source)


def _after_load(model: torch.nn.Module) -> list[Action]:
    return [module._state_was_loaded for module in model.modules() if isinstance(module, Quantizer)]


def save_checkpoint(
    path: FilePath, model: torch.nn.Module, optimizer: Any, scaler: Any = None
) -> None:
    """Writes weights, buffers and the optimizer's and scaler's state to one safetensors file.

    An existing file is replaced only once the new one is whole. `optimizer` may be None.
    """
    save(FRAMEWORK, path, partial(_named_tensors, model), optimizer, scaler)


def load_checkpoint(
    path: FilePath,
    model: torch.nn.Module,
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
    target = Target(partial(_named_tensors, model), _assign, partial(_after_load, model))
    differences = Differences(rename, transpose, split, merge, reshape)
    load(FRAMEWORK, path, target, optimizer, scaler, differences)
