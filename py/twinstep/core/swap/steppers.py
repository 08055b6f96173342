"""What the stand-ins for both frameworks' optimizers share, and those for their scalers."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.protocol import LossScaler, Optimizer, Visit
from twinstep.core.swap.stand_in import StandIn, refuse_main_grads, refuse_repeats


def _skip(*_: Any, **__: Any) -> None:
    """In place of a step whose gradients have overflowed."""


class OptimizerStandIn(StandIn, FusedOptimizer):
    shards = None  # which Lightning's wrappers read, also after a hand-back

    @override
    def _shows_gradients(self) -> bool:
        """Stock leaves them unscaled, and a program may read them after the step."""
        return True

    @override
    def _in_stocks_place(self, name: str) -> Callable[..., Any]:
        """Our scaler has unscaled the gradients, but has left it to this step to skip."""
        scaling = self._engine.scaling
        found = None if scaling is None else scaling.found_inf
        return _skip if found is not None and found.item() > 0 else self._stock_method(name)


class ScalerStandIn(StandIn, LossScaler):
    def __setattr__(self, name: str, value: Any) -> None:
        """Is here so that stock takes an assignment that we refuse."""
        super().__setattr__(name, value)

    @override
    def _as_stock(self) -> dict[str, Any]:
        return {k: v for k, v in super()._as_stock().items() if k not in self._on_device}

    def _calls_a_skipped_step(self, optimizer: Optimizer) -> bool:
        """Whether stock does. Accelerate holds its schedule if the step was not called."""
        return True

    @override
    def _unscale_in_place(self, optimizer: Optimizer, visit: Visit) -> None:
        if visit.fused is None or isinstance(visit.fused, StandIn):
            refuse_repeats(params := self._parameters_of(optimizer))
            refuse_main_grads(params)
        super()._unscale_in_place(optimizer, visit)

    @override
    def _step(self, optimizer: Optimizer, visit: Visit, step: Callable[[], Any]) -> Any:
        if not isinstance(optimizer, OptimizerStandIn):
            return super()._step(optimizer, visit, step)
        if not visit.unscaled:
            self._unscale_in_place(optimizer, visit)
        if not self._calls_a_skipped_step(optimizer):
            overflow = self._overflow(visit)
            if overflow is not None and overflow.item() > 0:
                visit.stepped = True
                return None
        result = super()._step(optimizer, visit, step)
        visit.fused_step &= visit.fused is not None  # It may have gone back to stock.
        return result
