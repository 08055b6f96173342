"""Stochastic gradient descent, with or without momentum."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.optimizer import Keywords
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import SGD
from twinstep.core.zero.options import Sharding
from twinstep.torch import stock
from twinstep.torch.optimizer.base import Clip, Number, TorchOptimizer


class FusedSGD(TorchOptimizer, stock.SGD):
    """`torch.optim.SGD`, with unscaling, the overflow check and clipping folded in.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FusedSGD([weight], lr=0.5, grad_clip=2.5)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.tolist(), optimizer.grad_norm.item()
    ([-0.75, -1.0], 5.0)

    `foreach` and `fused` are accepted and have no effect. docs/api.md describes the
    arguments from `capturable` on.
    """

    _update_rule = SGD
    _takes_sparse_gradients = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        grad_clip: Clip = None,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        offload_state: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        seed: int = 0,
        process_group: Any = None,
        sharding: Sharding | None = None,
    ) -> None:
        # As stock's groups have no "capturable", a distributed checkpoint could not hold one.
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "grad_clip": grad_clip,
        }
        keywords = Keywords.among(locals())
        self._start(params, defaults, keywords)

    @override
    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        checks.flag("maximize", defaults["maximize"])
        nesterov = checks.flag("nesterov", defaults["nesterov"])
        if nesterov and (not defaults["momentum"] or defaults["dampening"]):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    @override
    def _read_group(self, settings: Mapping[str, Any], lr: Any) -> Group:
        momentum = self._fw.number("momentum", settings["momentum"])
        own = settings["momentum"], settings["dampening"], float(bool(settings["nesterov"]))
        return Group(lr, own, arrays=int(momentum != 0), penalty=settings["weight_decay"])

    @override
    def _loaded_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        if "dampening" not in saved:
            raise ValueError("the state dict's groups have no 'dampening'; is it from an SGD?")
        return group


class FusedMomentum(FusedSGD):
    """FusedSGD with a default momentum of 0.9, under the name that it has in Paddle.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = FusedMomentum([weight], lr=1.0, momentum=0.5)
    >>> weight.grad = torch.ones(1)
    >>> optimizer.step()
    >>> optimizer.step()
    >>> weight.item()
    -2.5
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        grad_clip: Clip = None,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        offload_state: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        seed: int = 0,
        process_group: Any = None,
        sharding: Sharding | None = None,
    ) -> None:
        super().__init__(
            *(params, lr, momentum, dampening, weight_decay, nesterov),
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            capturable=capturable,
            grad_clip=grad_clip,
            master_weights=master_weights,
            moment_dtype=moment_dtype,
            offload_state=offload_state,
            skip_nonfinite=skip_nonfinite,
            skip_spikes=skip_spikes,
            seed=seed,
            process_group=process_group,
            sharding=sharding,
        )
