"""Hugging Face Accelerate."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

from twinstep.core.optimizer import FusedOptimizer
from twinstep.torch import GradScaler, clip_grad_norm_
from twinstep.trainers import checks, torch_step, versions


class _PreparedOptimizer(AcceleratedOptimizer):
    @property
    def step_was_skipped(self) -> bool:
        """Schedulers ask this, and it waits for a GPU. Accelerate itself only sees whether `step`
        was called, and a fused step is always called."""
        return bool(self.optimizer.step_skipped.item())

    def __getattr__(self, name: str) -> Any:
        """The reports, such as `grad_norm`."""
        if name.startswith("_") or not hasattr(FusedOptimizer, name):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


def _prepare_optimizer(
    accelerator: Accelerator, optimizer: Any, device_placement: bool | None = None
) -> Any:
    if not isinstance(optimizer, _PreparedOptimizer):
        torch_step.measure_only(optimizer)
        if accelerator.is_fsdp2:
            layout = accelerator.state.fsdp_plugin.state_dict_type.name
            torch_step.refuse_ungatherable(optimizer, layout == "FULL_STATE_DICT")
    prepared = type(accelerator).prepare_optimizer(accelerator, optimizer, device_placement)
    prepared.__class__ = _PreparedOptimizer
    if prepared.scaler is not None:
        # Accelerate wraps `step` to see a skip. For any wrapper we would unscale in a pass apart.
        prepared._optimizer_patched_step_method = prepared._optimizer_original_step_method
    return prepared


def _clip_grad_norm(
    accelerator: Accelerator, parameters: Any, max_norm: float, norm_type: float = 2
) -> torch.Tensor:
    """The caller may read the norm at once, so this clip cannot wait for the step."""
    optimizers = [prepared.optimizer for prepared in accelerator._optimizers]
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    clipped = set(parameters)
    owners = [o for o in optimizers if any(clipped & set(g["params"]) for g in o.param_groups)]
    for optimizer in owners if max_norm != float("inf") else ():
        torch_step.refuse_second_clip(optimizer, "accelerator.clip_grad_norm_()")
    for optimizer in owners:
        torch_step.unscale_once(accelerator.scaler, optimizer)
    return clip_grad_norm_(parameters, max_norm, norm_type)


def _check_parallelism(accelerator: Accelerator) -> None:
    """The other kinds can split a weight into plain tensors, whose norm would be one rank's."""
    kind = accelerator.distributed_type.value
    is_served = kind in ("NO", "MULTI_CPU", "MULTI_GPU") or accelerator.is_fsdp2
    checks.parallelism(is_served, "FSDP1; set fsdp_version=2" if kind == "FSDP" else kind)
    if (config := accelerator.parallelism_config) is not None:
        splits_data_only = config.total_size == config.dp_replicate_size * config.dp_shard_size
        checks.parallelism(splits_data_only, "tensor, context or sequence parallelism")


def fuse(accelerator: Accelerator, scaler: GradScaler | None = None) -> GradScaler | None:
    """Call it before `accelerator.prepare`. Returns the scaler that is now in use, if any."""
    checks.instance(accelerator, Accelerator)
    needed = "_optimizers", "prepare_optimizer", "parallelism_config", "is_fsdp2", "native_amp"
    versions.require("accelerate", "1.10", (accelerator, needed))
    _check_parallelism(accelerator)
    if accelerator._optimizers:
        raise RuntimeError("call fuse() before an optimizer is prepared, and before training")
    in_fp16 = accelerator.mixed_precision == "fp16"
    scaler = torch_step.our_scaler(scaler, accelerator.scaler, in_fp16, "fp16 mixed precision")
    if scaler is not None:
        accelerator.scaler, accelerator.native_amp = scaler, True
    accelerator.prepare_optimizer = partial(_prepare_optimizer, accelerator)
    accelerator.clip_grad_norm_ = partial(_clip_grad_norm, accelerator)
    return scaler
