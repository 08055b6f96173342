"""DistributedFusedAdam: FusedAdam with `sharding=`, under apex's name and arguments."""

from collections.abc import Iterable
from typing import Any

import torch
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.zero.forwards import ForwardsToShards
from twinstep.core.zero.options import Sharding
from twinstep.core.zero.shards import refuse_trainer
from twinstep.torch.clip import ClipGradByGlobalNorm
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer.adam import FusedAdam
from twinstep.torch.optimizer.base import Number
from twinstep.torch.optimizer.sharded import is_lightning_wrapper


class DistributedFusedAdam(ForwardsToShards, FusedAdam):
    """FusedAdamW with gradients averaged over the ranks, and state and gradients sharded.

    It takes the place of DistributedDataParallel, and works in a single process too:

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = DistributedFusedAdam([weight], grad_clip=ClipGradByGlobalNorm(1.0))
    >>> (weight * torch.tensor([3.0, 4.0])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.grad_norm.item()
    5.0
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        grad_clip: ClipGradByGlobalNorm | None = None,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        offload_state: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        seed: int = 0,
        adam_w_mode: bool = True,
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        bucket_cap_mb: float = 25,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        average_grad_sync: bool = True,
        grad_sync_dtype: str | torch.dtype | None = None,
        param_sync_dtype: str | torch.dtype | None = None,
        model: torch.nn.Module | None = None,
    ) -> None:
        given = dict(locals())
        with FRAMEWORK.ranks(process_group).jointly():
            given["decoupled_weight_decay"] = checks.flag("adam_w_mode", adam_w_mode)
            self._start(given | {"sharding": Sharding.among(given), "process_group": None})

    @override
    def __init_subclass__(cls) -> None:
        if is_lightning_wrapper(cls):
            refuse_trainer("Lightning")
        super().__init_subclass__()
