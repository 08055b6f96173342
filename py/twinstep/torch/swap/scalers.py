"""Our scaler with stock's protocol and state dict."""

from collections import defaultdict
from typing import Any

import torch
from torch.amp.grad_scaler import _refresh_per_optimizer_state
from typing_extensions import override

from twinstep.core.scaler.protocol import Optimizer
from twinstep.core.swap.stand_in import stands_in_for
from twinstep.core.swap.steppers import ScalerStandIn
from twinstep.torch import scaler, stock

_SETTINGS = (
    *("_init_scale", "_init_growth_tracker"),
    *("_growth_factor", "_backoff_factor", "_growth_interval"),
)


class _StandIn(ScalerStandIn, scaler.GradScaler):
    @override
    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        if not stock["_enabled"]:
            raise ValueError("it is turned off")
        scale, count, *rule = (stock[name] for name in _SETTINGS)
        cls._ours.__init__(made, stock["_device"], scale, *rule)
        made._init_growth_tracker = count

    @override
    def _calls_a_skipped_step(self, optimizer: Optimizer) -> bool:
        return bool(getattr(optimizer, "_step_supports_amp_scaling", False))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "twinstep"}

    @override
    def _stock_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SETTINGS}
        for name in ("_scale", "_growth_tracker"):
            state[name] = None if (tensor := getattr(self, name)) is None else tensor.clone()
        stages = {key: dict(view) for key, view in self._per_optimizer_states.items()}
        return state | {"_per_optimizer_states": defaultdict(_refresh_per_optimizer_state, stages)}


# Ours takes a replaced one of these for the program's, and then steps in stock's way.
_KEPT = ("_unscale_grads_", "_maybe_opt_step")


@stands_in_for(stock.GradScaler, scaler.GradScaler, _KEPT)
class GradScaler(_StandIn):
    pass


@stands_in_for(torch.cuda.amp.GradScaler, scaler.GradScaler, _KEPT)
class CudaGradScaler(_StandIn, torch.cuda.amp.GradScaler):
    pass
