"""Stochastic gradient descent, with or without momentum."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import SGD
from twinstep.core.zero.options import Sharding
from twinstep.torch import stock
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer.base import Clip, Number, TorchOptimizer


def sgd_group(settings: Mapping[str, Any], lr: Any) -> Group:
    """Reads one group of an SGD, ours or stock."""
    momentum = FRAMEWORK.number("momentum", settings["momentum"])
    own = settings["momentum"], settings["dampening"], float(bool(settings["nesterov"]))
    # Dampening spares the first step, and only the device knows whether that was skipped.
    counts = momentum != 0 and FRAMEWORK.number("dampening", settings["dampening"]) != 0
    decay = settings["weight_decay"]
    return Group(lr, own, arrays=int(momentum != 0), penalty=decay, counts_steps=counts)


class FusedSGD(TorchOptimizer, stock.SGD):
    """`torch.optim.SGD`, with unscaling, the overflow check and clipping folded in.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FusedSGD([weight], lr=0.5, grad_clip=2.5)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.tolist(), optimizer.grad_norm.item()
    ([-0.75, -1.0], 5.0)
    """

    _update_rule = SGD
    # As stock's groups have no "capturable", a distributed checkpoint could not hold one.
    _group_keys = ("momentum", "dampening", "nesterov")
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
        nesterov = checks.flag("nesterov", defaults["nesterov"])
        if nesterov and (not defaults["momentum"] or defaults["dampening"]):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    @override
    def _read_group(self, settings: Mapping[str, Any], lr: Any) -> Group:
        return sgd_group(settings, lr)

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
