"""twinstep for PyTorch."""

from twinstep.torch import ops  # noqa: F401  # isort: skip  (first: it explains a missing framework)
from twinstep.core import keywords
from twinstep.core.patch import patch
from twinstep.core.spikes import SpikeRule
from twinstep.core.zero.options import Sharding
from twinstep.torch import fp8
from twinstep.torch.checkpoint import load_checkpoint, save_checkpoint
from twinstep.torch.clip import (
    ClipGradByAdaptiveNorm,
    ClipGradByGlobalNorm,
    ClipGradByNorm,
    clip_grad_norm_,
    grad_norm,
)
from twinstep.torch.distributed import DistributedFusedAdam
from twinstep.torch.ema import WeightEMA
from twinstep.torch.optimizer import (
    CombinedOptimizer,
    FusedAdam,
    FusedAdamW,
    FusedLion,
    FusedMomentum,
    FusedMuon,
    FusedSGD,
)
from twinstep.torch.scaler import GradScaler

__all__ = [
    "ClipGradByAdaptiveNorm",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "CombinedOptimizer",
    "DistributedFusedAdam",
    "FusedAdam",
    "FusedAdamW",
    "FusedLion",
    "FusedMomentum",
    "FusedMuon",
    "FusedSGD",
    "GradScaler",
    "Sharding",
    "SpikeRule",
    "WeightEMA",
    "clip_grad_norm_",
    "fp8",
    "grad_norm",
    "load_checkpoint",
    "patch",
    "save_checkpoint",
]

keywords.explain(globals())
keywords.explain(vars(fp8))
