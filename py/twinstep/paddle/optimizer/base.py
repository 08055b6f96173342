"""All that our Paddle optimizers do, whatever their update rule."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, ClassVar, TypeAlias

import paddle
from paddle.base.framework import global_var
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import gradients_of
from twinstep.core.in_backward import refuse
from twinstep.core.memory.deferred import with_tensors
from twinstep.core.optimizer import Keywords, refuse_overrides
from twinstep.core.step.engine import Engine
from twinstep.core.step.request import NO_SCALING, Scaling
from twinstep.paddle import stock
from twinstep.paddle.auto_parallel import steps as auto_parallel
from twinstep.paddle.clip import ClipGradByGlobalNorm, Pairs
from twinstep.paddle.fp8 import steps as fp8
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import gradients, sharded, static, stock_hooks
from twinstep.paddle.optimizer.groups import (
    check_new,
    parameters_of,
)
from twinstep.paddle.optimizer.reading import ReadsGroups
from twinstep.paddle.optimizer.state.accumulators import Accumulators
from twinstep.paddle.to_static import runs_eagerly

Number: TypeAlias = float | paddle.Tensor

_STOCK = (stock.Optimizer, stock.Adam, stock.AdamW, stock.SGD, stock.Momentum)
_NOT_PICKLED = (
    *("_accumulators", "_master_weights", "_state", "_engine", "_reading", "_options"),
    *("_limit_clips", "_exposed_tags", "_exposed_rate", "_direct", "_provided", "_in_backward"),
)


def checked_rate(learning_rate: Any) -> Any:
    if isinstance(learning_rate, LRScheduler):
        return learning_rate
    return checks.real("learning_rate", learning_rate)


def as_clip(grad_clip: Any) -> Any:
    """A number is a limit."""
    return LimitClips(ClipGradByGlobalNorm).resolve([grad_clip])[0]


class PaddleOptimizer(ReadsGroups):
    """Replaces the update of a stock optimizer, whose constructor has sorted out the groups."""

    _fw = FRAMEWORK
    _sharding_hooks = sharded.PaddleHooks()
    _own_methods: ClassVar[dict[str, Any]]  # as they are before a program patches the class
    _has_minimized = False
    _is_spread = False  # whether some parameter was auto-parallel when they were last read

    # Set-up.

    @contextmanager
    def _around_stock_constructor(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        keywords, multi_precision = Keywords.among(arguments), arguments["multi_precision"]
        if not paddle.in_dynamic_mode():
            static.refuse_unsupported(self, keywords._asdict())
        masters = keywords.master_weights
        keywords = keywords._replace(master_weights=multi_precision if masters is None else masters)
        if multi_precision is not None:
            multi_precision = checks.flag("multi_precision", multi_precision)
        with self._constructor(keywords):
            if multi_precision not in (None, self._multi_precision):
                raise ValueError(
                    f"multi_precision={multi_precision} contradicts master_weights={masters!r}"
                )
            if arguments.get("use_lowprecision_moment"):
                raise ValueError(
                    "use_lowprecision_moment is refused: rounded to nearest, a 16-bit moment stops "
                    "decaying. moment_dtype='bfloat16' rounds stochastically."
                )
            known = (*_STOCK, *PaddleOptimizer.__mro__)
            refuse_overrides(type(self), known, stock_hooks.NEVER_CALLED, stock_hooks.REMEDY)
            yield
            # Stock's bound method is a cycle, and would keep a discarded optimizer's hooks alive.
            vars(self).pop("clear_gradients", None)
            self._found_inf: Any = None
            with static.dynamic_mode():
                self._start_engine()
            check_new(self)

    @override
    def _start_engine(self) -> None:
        vars(self).update(_accumulators=defaultdict(dict), _master_weights={})
        self._state = Accumulators(self, self._update_rule, self._names())
        self._engine = Engine(self._state)
        self._limit_clips = LimitClips(ClipGradByGlobalNorm)
        self._defaults_seen = dict(getattr(self, "_default_dict", {}))

    @override
    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        """With sharding it is a collective, and broadcasts rank 0's new parameters."""
        add = partial(super()._add_param_group, param_group)
        if self._shards is None:
            return add()
        self._shards.add_group(self._param_groups, add)

    @property
    def _multi_precision(self) -> bool:
        """`paddle.amp.decorate` sets it after construction."""
        return self._options.master_weights is not False

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        if bool(value) != self._multi_precision:
            self._options = dataclasses.replace(self._options, master_weights=bool(value))

    # The step.

    @override
    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        """The stock scaler's way in. Its flag holds for one step, not for ever as with stock."""
        super()._set_auxiliary_var(key, val)
        if key == "found_inf":
            self._found_inf = val

    @override
    def _step_with_flag(self, found_inf: paddle.Tensor, step: Callable[[], Any]) -> Any:
        try:
            self._found_inf = found_inf
            return step()
        finally:
            self._found_inf = None

    def _step(self, scaling: Scaling, given: Pairs | None = None, by_fleet: bool = False) -> None:
        """Steps on the `given` gradients, or else on the parameters' own."""
        if global_var._dygraph_tracer_ is None:
            raise NotImplementedError(static.NO_STEP)
        members = vars(self)
        found_inf, members["_found_inf"], members["_by_fleet"] = self._found_inf, None, by_fleet
        if found_inf is not None and scaling is NO_SCALING:
            if not FRAMEWORK.is_tensor(found_inf):
                found_inf = FRAMEWORK.full(1, bool(found_inf), "bool", FRAMEWORK.host)
            scaling = Scaling(None, auto_parallel.flag_of(found_inf))
        update = self._update if given is None else partial(self._update_with, given)
        FRAMEWORK.without_grad(update, scaling)
        if self._is_spread:
            FRAMEWORK.without_grad(auto_parallel.finish, self, parameters_of(self))
        members["_exposed_tags"] = None
        if fp8.STEPS.layers and not by_fleet:  # which gives each rank other parameters
            fp8.after_step(self)

    def _update_with(self, given: Pairs, scaling: Scaling) -> None:
        if self._shards is not None:
            sharded.refuse_given(given)
        if self._in_backward is not None:
            refuse("apply_gradients() or fleet's optimizer", "Call step().")
        request, other_clip, _ = self._read()
        grads = self._gradients(request, given)
        self._engine.step(request, grads, scaling, self._learning_rates(), other_clip)

    _gradients = gradients.for_step

    @override
    @runs_eagerly
    def step(self, *, _scaling: Scaling | None = None) -> None:
        """One update of every parameter that has a gradient.

        `_scaling` is how our GradScaler hands over its scale.
        """
        self._step(_scaling or NO_SCALING)

    @override
    def _runs_other_code(self) -> bool:
        for name in ("step", "minimize", "backward"):
            method = getattr(self, name)
            if not (isinstance(method, MethodType) and method.__func__ is self._own_methods[name]):
                return True
        return False

    @override
    @runs_eagerly
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears as stock does. With sharding it also discards the reduced gradients."""
        if self._shards is not None:
            self._shards.forget_gradients()
            set_to_zero = False  # Zeros would be gradients, and too late for their buckets.
        if set_to_zero and paddle.is_compiled_with_cuda():
            gradients.zero_on_own_places(parameters_of(self))
        else:
            super().clear_grad(set_to_zero)

    # Stock's other ways in.

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        self.clear_grad(set_to_zero)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name in stock_hooks.NEVER_CALLED:
            raise TypeError(
                f"{name} cannot be replaced: the fused step never calls it. {stock_hooks.REMEDY}"
            )
        super().__setattr__(name, value)

    @override
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any] | None:
        """Steps for fleet, which comes in here."""
        pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
        if not paddle.in_dynamic_mode():
            return self._append_step(pairs, startup_program)
        self._step(NO_SCALING, pairs, by_fleet=True)
        return None

    @override
    def apply_gradients(self, params_grads: Pairs) -> list[Any] | None:
        if not paddle.in_dynamic_mode():
            return self._append_step(list(params_grads))
        self._step(NO_SCALING, list(params_grads))
        return None

    @override
    def backward(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        """As with stock in dynamic mode, this only collects the gradients that exist."""
        if not paddle.in_dynamic_mode():
            return self._append_backward(loss, startup_program, parameters, no_grad_set, callbacks)
        if no_grad_set or callbacks:
            raise ValueError("no_grad_set and callbacks are for static programs")
        params = list(parameters) if parameters else parameters_of(self)
        pairs = zip(params, gradients_of(params), strict=True)
        return [(p, g) for p, g in pairs if g is not None and not p.stop_gradient]

    @override
    @runs_eagerly
    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
        *,
        _scaling: Scaling | None = None,
    ) -> tuple[list[Any] | None, Pairs]:
        """`step`, for `parameters` or all. As with stock, call `loss.backward()` first.

        In a static program it appends the backward pass and the step.
        """
        if not paddle.in_dynamic_mode():
            pairs = self.backward(loss, startup_program, parameters, no_grad_set)
            return self._append_step(pairs, startup_program), pairs
        if self._shards is not None:
            sharded.check_minimize(self, not self._has_minimized, bool(parameters or no_grad_set))
            self._has_minimized = True
        if self._in_backward is not None and (parameters or no_grad_set):
            refuse("minimize() for some of the parameters")
        if self._shards or self._in_backward:
            self._step(_scaling or NO_SCALING)
            return None, []
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        self._step(_scaling or NO_SCALING, pairs)
        return None, pairs

    @override
    def __repr__(self) -> str:
        shown = [f"learning_rate={self._learning_rate!r}", f"grad_clip={self._grad_clip}"]
        shown += map(str, filter(None, [self._options, self._shards and self._shards.options]))
        return f"{type(self).__name__}({', '.join(shown)})"

    __str__ = __repr__

    def __getstate__(self) -> dict[str, Any]:
        """State goes by position, since a copy of a parameter has another name."""
        with static.dynamic_mode():
            own = self._pickled({i: with_tensors(record) for i, record in self._records().items()})
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED} | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        with static.dynamic_mode():
            self._unpickle(state, vars(self).update)


PaddleOptimizer._own_methods = dict(vars(PaddleOptimizer))
for _name in stock_hooks.REFUSED:
    setattr(PaddleOptimizer, _name, stock_hooks.refusal(_name))
