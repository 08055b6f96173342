"""Adam and AdamW."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import ADAM
from twinstep.core.zero.options import Sharding
from twinstep.torch import stock
from twinstep.torch.optimizer.base import Clip, Number, TorchOptimizer


def betas_of(settings: Mapping[str, Any]) -> tuple[Number, Number]:
    try:
        beta1, beta2 = settings["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, got {settings['betas']!r}") from None
    return beta1, beta2


def adam_group(settings: Mapping[str, Any], lr: Any) -> Group:
    """Reads one group of an Adam or an AdamW, ours or stock."""
    decay, decoupled = settings["weight_decay"], settings["decoupled_weight_decay"]
    return Group(
        lr,
        own=(*betas_of(settings), settings["eps"]),
        arrays=3 if settings["amsgrad"] else 2,
        decay=decay if decoupled else 0.0,
        penalty=0.0 if decoupled else decay,
    )


class FusedAdam(TorchOptimizer, stock.Adam):
    """`torch.optim.Adam`, with unscaling, the overflow check and clipping folded in.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FusedAdam([weight], lr=0.5, grad_clip=1.0)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), optimizer.step_skipped.item()
    (5.0, False)
    """

    _update_rule = ADAM
    _group_keys = ("betas", "eps", "amsgrad", "capturable", "decoupled_weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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
    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        for name in ("amsgrad", "decoupled_weight_decay"):
            checks.flag(name, defaults[name])

    @override
    def _read_group(self, settings: Mapping[str, Any], lr: Any) -> Group:
        return adam_group(settings, lr)

    @override
    def _loaded_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        if "betas" not in saved:
            raise ValueError("the state dict's groups have no 'betas'; is it from an Adam?")
        return group


class FusedAdamW(FusedAdam, stock.AdamW):
    """`torch.optim.AdamW`: FusedAdam with decoupled weight decay.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = FusedAdamW([weight], lr=0.5, weight_decay=0.5)
    >>> weight.grad = torch.zeros(1)
    >>> optimizer.step()
    >>> weight.item()
    0.75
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
        self._start(locals() | {"decoupled_weight_decay": True})

    @override
    def _loaded_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """As with stock AdamW, state from Adam does not turn the decay into L2."""
        return super()._loaded_group(group, saved) | {"decoupled_weight_decay": True}
