"""Our optimizers with stock's masters, norms and state dicts."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any

import paddle
from paddle.nn.clip import ClipGradBase
from typing_extensions import override

from twinstep.core.step.guard import Guard
from twinstep.core.swap.stand_in import (
    narrow_dtypes,
    refuse_main_grads,
    refuse_repeats,
    stands_in_for,
)
from twinstep.core.swap.steppers import OptimizerStandIn
from twinstep.paddle import stock
from twinstep.paddle.clip import Pairs
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import FusedAdam, FusedAdamW, FusedMomentum, FusedSGD
from twinstep.paddle.optimizer.base import PaddleOptimizer
from twinstep.paddle.optimizer.groups import Groups, groups_of, parameters_of
from twinstep.paddle.optimizer.state.state_dict import is_trained, parameter_name, without_tags

_NOT_KEPT = ("_accumulators", "_master_weights", "_multi_precision", "clear_gradients")
# Stock's set of the parameters that have state, in Paddle 3 and in Paddle 2.
_HAVE_STATE = ("_already_create_accumulator", "_already_create_accumulater")


def _copy(tensor: paddle.Tensor) -> paddle.Tensor:
    copy = FRAMEWORK.copy(tensor).detach()
    copy.name, copy.persistable = tensor.name, True
    return copy


def _powers(state: Mapping[str, Any]) -> list[float]:
    return [tensor.item() for key, tensor in state.items() if key.endswith("_pow_acc_0")]


class _StandIn(OptimizerStandIn, PaddleOptimizer):
    # The last state dict, and its beta powers.
    _lent_powers: tuple[dict[str, Any], list[float]] | None

    @override
    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError("it is for a static program")
        if stock.get("_use_lowprecision_moment"):
            raise ValueError("twinstep has no use_lowprecision_moment")
        if any(stock.get(name) for name in (*_NOT_KEPT[:2], "_accumulators_holder")):
            raise ValueError("it is a copy, and has state under its original's names")
        params = parameters_of(made)
        cls._ours.__init__(made, parameters=params[:1], multi_precision=stock["_multi_precision"])
        vars(made).update(stock, _lent_powers=None)
        for name in _NOT_KEPT:
            vars(made).pop(name, None)

    @override
    def _started(self) -> None:
        refuse_repeats(parameters_of(self))
        self._check_groups()

    def _check_parameters(self) -> None:
        """Raises where these parameters would be stepped or saved otherwise than by stock."""

    @override
    def _clips(self, groups: Groups) -> list[Any]:
        """Stock takes one norm for each group, and leaves the gradients clipped. So each group
        gets a function of its own, which the step calls and does not fold in."""
        return [partial(c) if isinstance(c, ClipGradBase) else c for c in super()._clips(groups)]

    @override
    def _guard(self) -> Guard:
        guard = super()._guard()
        guard.attribute(parameters_of(self), "main_grad")
        return guard

    @override
    def _update(self, given: Pairs | None = None, by_fleet: bool = False) -> None:
        self._take_back_powers()
        refuse_repeats(params := parameters_of(self))
        if given is None:
            refuse_main_grads(params)
        self._check_parameters()
        super()._update(given, by_fleet)

    @override
    def state_dict(self) -> dict[str, Any]:
        """Tools that load in place need exactly stock's keys."""
        self._take_back_powers()
        state = without_tags(super().state_dict())
        self._lent_powers, self._engine.steady = (dict(state), _powers(state)), None
        return state

    def _take_back_powers(self) -> None:
        """Stock's state dict holds the live powers, and tools load into it. Ours holds copies."""
        if self._lent_powers is not None:
            (state, as_lent), self._lent_powers = self._lent_powers, None
            if _powers(state) != as_lent:
                now = super().state_dict()
                self.set_state_dict(state | {"LR_Scheduler": now.get("LR_Scheduler")})

    @override
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._check_parameters()
        super().set_state_dict(state_dict)
        self._lent_powers = None

    load_state_dict = set_state_dict

    @override
    def _stock_state(self) -> dict[str, Any]:
        moments: dict[str, dict[str, Any]] = defaultdict(dict)
        masters = {}
        if self._engine.store.by_param or self._shown.is_in_use():
            with paddle.base.dygraph.guard():
                for kind, by_owner in self._accumulators.items():
                    moments[kind] = {owner: _copy(tensor) for owner, tensor in by_owner.items()}
                masters = {name: _copy(tensor) for name, tensor in self._master_weights.items()}
        owners = {parameter_name(owner) for by_owner in moments.values() for owner in by_owner}
        state = {name: owners | masters.keys() for name in _HAVE_STATE if name in vars(self)}
        clear = MethodType(stock.Optimizer.clear_grad, self)
        values = moments, masters, self._multi_precision, clear
        return state | dict(zip(_NOT_KEPT, values, strict=True))


@stands_in_for(stock.Adam, FusedAdam)
class Adam(_StandIn, FusedAdam):
    pass


@stands_in_for(stock.AdamW, FusedAdamW)
class AdamW(_StandIn, FusedAdamW):
    pass


@stands_in_for(stock.SGD, FusedSGD)
class SGD(_StandIn, FusedSGD):
    pass


@stands_in_for(stock.Momentum, FusedMomentum)
class Momentum(_StandIn, FusedMomentum):
    @override
    def _check_parameters(self) -> None:
        params = list(filter(is_trained, parameters_of(self)))
        if not self._multi_precision and (narrow := narrow_dtypes(FRAMEWORK, params)):
            raise TypeError(f"without multi_precision only stock keeps a {min(narrow)} velocity")
        factors = {group.get("rescale_grad", self._rescale_grad) for group in groups_of(self)}
        if factors != {1} and any(param.place.is_cpu_place() for param in params):
            raise ValueError("on a CPU stock ignores rescale_grad, and twinstep would apply it")
