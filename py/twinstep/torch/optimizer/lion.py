"""Lion."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from typing_extensions import override

from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import LION
from twinstep.core.zero.options import Sharding
from twinstep.torch.optimizer.adam import betas_of
from twinstep.torch.optimizer.base import Clip, Number, TorchOptimizer


class FusedLion(TorchOptimizer):
    """Lion, which moves each weight by the learning rate, against the sign of its momentum.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FusedLion([weight], lr=0.25)
    >>> weight.grad = torch.tensor([3.0, -0.001])
    >>> optimizer.step()
    >>> weight.tolist()
    [-0.25, 0.25]

    It has FusedAdamW's arguments but for `eps` and `amsgrad`, and its decay is decoupled too.
    """

    _update_rule = LION
    _group_keys = ("betas", "capturable")

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        offload_state: bool = False,
        step_in_backward: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        seed: int = 0,
        process_group: Any = None,
        sharding: Sharding | None = None,
    ) -> None:
        self._start(locals())

    @override
    def _read_group(self, settings: Mapping[str, Any], lr: Any) -> Group:
        for key in ("caution", "corrected_weight_decay", "decoupled_weight_decay"):
            if settings.get(key):
                raise ValueError(f"{key}=True is refused: it belongs to another variant of Lion")
        decay = settings["weight_decay"]
        return Group(lr, betas_of(settings), arrays=1, decay=decay, counts_steps=True)

    @override
    def _loaded_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        if "betas" not in saved or "eps" in saved:
            raise ValueError(
                "the state dict's groups must have 'betas' and no 'eps'; is it Lion's?"
            )
        return group
