"""Our scaler with stock's protocol and state dict."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import paddle
from paddle.amp import grad_scaler
from typing_extensions import override

from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.attributes import StockMember
from twinstep.core.scaler.protocol import Optimizer, Visit
from twinstep.core.swap.stand_in import stands_in_for
from twinstep.core.swap.steppers import ScalerStandIn
from twinstep.paddle import scaler, stock
from twinstep.paddle.framework import FRAMEWORK

_RULE = (
    *("_incr_ratio", "_decr_ratio", "_incr_every_n_steps", "_decr_every_n_nan_or_inf"),
    "_use_dynamic_loss_scaling",
)
_PROGRESS = ("_init_loss_scaling", "_incr_count", "_decr_count")


@stands_in_for(stock.GradScaler, scaler.GradScaler)
class GradScaler(ScalerStandIn, scaler.GradScaler):
    @override
    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        if not stock["_enable"]:
            raise ValueError("it is turned off")
        if not paddle.in_dynamic_mode():
            raise NotImplementedError("it is for a static program")
        cls._ours.__init__(made, True, stock["_scale"].item(), *(stock[name] for name in _RULE))
        for name in _PROGRESS:
            setattr(made, name, stock[name])

    @override
    def scale(self, var: Any) -> Any:
        dtype = grad_scaler.amp_global_state().amp_dtype
        if dtype != "float16" and self._use_dynamic_loss_scaling:
            raise ValueError(f"it turns itself off for {dtype}")
        return super().scale(var)

    @override
    def _step(self, optimizer: Optimizer, visit: Visit, step: Callable[[], Any]) -> Any:
        """Stock leaves it to an optimizer to skip. Some, such as Adamax, then count the step."""
        if isinstance(optimizer, FusedOptimizer) or not hasattr(optimizer, "_set_auxiliary_var"):
            return super()._step(optimizer, visit, step)
        if not visit.unscaled:
            self._unscale_in_place(optimizer, visit)
        optimizer._set_auxiliary_var("found_inf", self._found_inf)
        result = step()
        visit.stepped = True
        return result

    def _refuse_wrapper(self, _: Any) -> NoReturn:
        raise NotImplementedError("fleet or a trainer has given it its own way to unscale")

    _unscale: Any = StockMember(lambda self: self._unscale_and_note, _refuse_wrapper)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "twinstep"}

    @override
    def _stock_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in (*_RULE, *_PROGRESS, "_cache_found_inf")}
        state |= {name: FRAMEWORK.copy(getattr(self, name)) for name in ("_scale", "_found_inf")}
        stages = {key: dict(view) for key, view in self._optimizer_states.items()}
        return state | {
            "_enable": self._enable,
            "_optimizer_states": defaultdict(grad_scaler._refresh_optimizer_state, stages),
        }
