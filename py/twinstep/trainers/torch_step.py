"""Moves a PyTorch trainer's clip and scaler into the fused step."""

import math
from types import ModuleType
from typing import Any

import torch

from twinstep.core.checks import real
from twinstep.core.gradients.clip import CLIP_GRAD_NORM_EPS
from twinstep.torch import ClipGradByGlobalNorm, CombinedOptimizer, GradScaler
from twinstep.trainers import checks

OLDEST_LIGHTNING = "2.2"


class _TrainerClip(ClipGradByGlobalNorm):
    """The type tells it from a clip that the user gave to the optimizer."""


def check_strategy(strategy: Any, known: ModuleType) -> None:
    """For Lightning's Trainer and for Fabric, each of which has its own module of strategies."""
    fsdp2 = getattr(known, "ModelParallelStrategy", ())  # since 2.3
    served = known.SingleDeviceStrategy, known.DDPStrategy, fsdp2
    found = type(strategy).__name__
    if isinstance(strategy, known.FSDPStrategy):
        found += ", which is FSDP1; use ModelParallelStrategy with fully_shard"
    is_deepspeed = isinstance(strategy, known.DeepSpeedStrategy)  # which is a DDPStrategy too
    checks.parallelism(isinstance(strategy, served) and not is_deepspeed, found)


def saves_in_full(strategy: Any) -> bool:
    """Whether a strategy of Lightning or Fabric gathers sharded state into one file."""
    return not getattr(strategy, "_save_distributed_checkpoint", True)


def refuse_ungatherable(optimizer: Any, is_gathered: bool) -> None:
    """Says at set-up what the first checkpoint would fail at."""
    ours = optimizer._ours() if isinstance(optimizer, CombinedOptimizer) else [optimizer]
    if is_gathered and any(each._options.master_weights == "remainder" for each in ours):
        raise NotImplementedError(
            "FSDP2 cannot gather the state of master_weights='remainder' for a full checkpoint, "
            "since torch's collectives take no int16; save sharded checkpoints"
        )


def _has_own_clip(optimizer: Any) -> bool:
    if isinstance(optimizer, CombinedOptimizer):
        return optimizer.grad_clip is not None
    clips = (group.get("grad_clip") for group in optimizer.param_groups)
    return any(not isinstance(clip, _TrainerClip | None) for clip in clips)


def refuse_second_clip(optimizer: Any, setting: str) -> None:
    if _has_own_clip(optimizer):
        raise ValueError(
            f"the gradients would be clipped twice, by {setting} and by the optimizer's "
            "grad_clip; turn one of them off"
        )


def _shared_clip(optimizer: Any) -> _TrainerClip:
    """The same object in every step, so that the plan is kept. It is not put into the groups,
    which callbacks copy into checkpoints."""
    if optimizer._trainer_clip is None:
        optimizer._trainer_clip = _TrainerClip(math.inf, eps=CLIP_GRAD_NORM_EPS)
        for group in optimizer.param_groups:
            if isinstance(group.get("grad_clip"), _TrainerClip):  # as in a version 1 pickle
                group["grad_clip"] = None
    return optimizer._trainer_clip


def measure_only(optimizer: Any) -> None:
    """Steps will take the norm, and skip if it is not finite. The trainer's limit is lifted."""
    checks.optimizer(optimizer)
    if not _has_own_clip(optimizer) and optimizer._options.skip_nonfinite is not False:
        _shared_clip(optimizer).clip_norm = math.inf


def clip_in_step(optimizer: Any, limit: float, setting: str) -> None:
    """Steps will clip as `torch.nn.utils.clip_grad_norm_` does, until the next `measure_only`."""
    refuse_second_clip(optimizer, setting)
    _shared_clip(optimizer).clip_norm = real(setting, limit, "[]")


def our_scaler(given: Any, stock: Any, scales_loss: bool, setting: str) -> GradScaler | None:
    """The user's scaler, or else one with the settings of the trainer's, if that has one."""
    checks.scaler(given, GradScaler, scales_loss, setting)
    if given is not None:
        return given
    if stock is None or isinstance(stock, GradScaler):
        return stock
    if type(stock) not in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        raise TypeError(f"cannot take over a {type(stock).__name__}; pass scaler= to replace it")
    scaler = GradScaler(enabled=stock.is_enabled())
    scaler.load_state_dict(stock.state_dict())
    return scaler


def unscale_once(scaler: GradScaler | None, optimizer: Any) -> None:
    """For code that is about to read the gradients themselves."""
    if not scaler or not scaler.is_enabled() or scaler._visit(optimizer, "unscale_").unscaled:
        return
    if any(not visit.stepped for visit in scaler._visits):
        raise RuntimeError(
            "another optimizer's gradients are unscaled and await their step. The trainer updates "
            "the scaler after each optimizer's step, so these would be unscaled twice; clip and "
            "step one optimizer at a time, or use grad_clip="
        )
    scaler.unscale_(optimizer)
