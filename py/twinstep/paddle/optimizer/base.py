"""All that our Paddle optimizers do, whatever their update rule."""

import dataclasses
import operator
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType, NoneType
from typing import Any, ClassVar, TypeAlias

import numpy as np
import paddle
from paddle.base.framework import global_var
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep._core import attributes
from twinstep.core import checks
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import Grads, gradients_of
from twinstep.core.in_backward import refuse
from twinstep.core.memory.deferred import with_tensors
from twinstep.core.optimizer import Keywords, refuse_overrides
from twinstep.core.step.engine import Engine, OtherClip
from twinstep.core.step.options import Group
from twinstep.core.step.request import NO_SCALING, Request, Scaling
from twinstep.core.step.watch import Watch
from twinstep.paddle import stock
from twinstep.paddle.clip import CLIPS, ClipGradByGlobalNorm, Pairs
from twinstep.paddle.fp8 import steps as fp8
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import gradients, sharded, stock_hooks
from twinstep.paddle.optimizer.groups import (
    Groups,
    IsDecayed,
    Kind,
    RateOf,
    check_new,
    groups_of,
    is_fusable,
    kinds_of,
    parameters_of,
    watch_groups,
    watch_kinds,
)
from twinstep.paddle.optimizer.state.accumulators import Accumulators
from twinstep.paddle.optimizer.state.saving import SavesLikeStock
from twinstep.paddle.ranks import fleet_axes
from twinstep.paddle.to_static import runs_eagerly

Number: TypeAlias = float | paddle.Tensor

_STOCK = (stock.Optimizer, stock.Adam, stock.AdamW, stock.SGD, stock.Momentum)
_PLAIN_CLIPS = {NoneType, float, int, *CLIPS}
_given_clip = operator.methodcaller("get", "grad_clip")
# What a step reads of every optimizer. `_settings` names the rest.
_READ = (
    *("_param_groups", "_parameter_list", "_grad_clip", "regularization", "_options", "_mp_groups"),
    *("_lr_ratio", "_apply_decay_param_fun", "_default_dict", "_by_fleet", "_exposed_tags"),
)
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


class PaddleOptimizer(SavesLikeStock):
    """Replaces the update of a stock optimizer, whose constructor has sorted out the groups."""

    _fw = FRAMEWORK
    _sharding_hooks = sharded.PaddleHooks()
    _settings: ClassVar[tuple[str, ...]]  # the attributes that `_read_group` reads
    _own_methods: ClassVar[dict[str, Any]]  # as they are before a program patches the class
    _lr_ratio: RateOf | None = None
    _apply_decay_param_fun: IsDecayed | None = None
    _lazy_mode = False
    _has_minimized = False
    _by_fleet = False  # whether the last step came through fleet's way in
    _exposed_rate: np.ndarray | None = None  # what `_global_learning_rate` shows, and our copy

    @abstractmethod
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        """Reads the rule's settings and the weight decay from a group, or else from `self`."""

    # Set-up.

    @contextmanager
    def _around_stock_constructor(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{type(self).__name__} runs in dynamic mode only")
        keywords, multi_precision = Keywords.among(arguments), arguments["multi_precision"]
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
            known = (*_STOCK, PaddleOptimizer, SavesLikeStock)
            refuse_overrides(type(self), known, stock_hooks.NEVER_CALLED, stock_hooks.REMEDY)
            yield
            # Stock's bound method is a cycle, and would keep a discarded optimizer's hooks alive.
            vars(self).pop("clear_gradients", None)
            self._found_inf: Any = None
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

    # Reading the groups, which programs may change at any time.

    def _clips(self, groups: Groups) -> list[Any]:
        return self._limit_clips.resolve([g.get("grad_clip", self._grad_clip) for g in groups])

    @override
    def _request(self) -> Request:
        """Splits Paddle's groups further, by the settings that single parameters can have."""
        self._adopt_loaded_seed()
        self._adopt_loaded_extras()
        self._adopt_written_defaults()
        groups, params = groups_of(self), parameters_of(self)
        kinds, kind_of = kinds_of(groups, params, self._lr_ratio, self._apply_decay_param_fun)
        lr, clips = self._current_rate(), self._clips(groups)
        fused = [clip if clip is not None and is_fusable(clip) else None for clip in clips]
        rows = [
            self._read_group(groups[kind.group], kind, lr * kind.multiplier * kind.ratio)
            .with_format(FRAMEWORK, groups[kind.group])
            ._replace(clip=fused[kind.group])
            for kind in kinds
        ]
        self._multipliers = [kind.multiplier for kind in kinds], [kind.ratio for kind in kinds]
        return Request(
            self._update_rule, params, kind_of, rows, self._options, mp_groups=self._mp_groups
        )

    def _adopt_written_defaults(self) -> None:
        """With groups, stock copies `_default_dict` into `_beta1` and the like in every step."""
        for key, value in self._default_dict.items():
            if value is not self._defaults_seen.get(key):
                if f"_{key}" in self._settings and groups_of(self) is self._param_groups:
                    setattr(self, f"_{key}", value)
                self._defaults_seen[key] = value

    def _current_rate(self) -> float:
        """Stock steps by what a program writes into `_global_learning_rate()`, if no schedule."""
        if (exposed := self._exposed_rate) is None:
            return float(self.get_lr())
        if exposed[0] != exposed[1] and not isinstance(self._learning_rate, LRScheduler):
            self.set_lr(float(exposed[0]))
        exposed[:] = rate = float(self.get_lr())
        return rate

    @override
    def _watch(self) -> Watch:
        watch, params = Watch(), parameters_of(self)
        watch.attributes(weakref.proxy(self), (*_READ, *self._settings))
        watch.attribute([self.regularization], "_coeff")
        watch.contents(self._default_dict)
        watch_groups(watch, self)
        watch_kinds(watch, params, self._lr_ratio, self._apply_decay_param_fun)
        return watch

    @override
    def _learning_rates(self) -> list[float] | None:
        multipliers, ratios = self._multipliers
        rate = float(self.get_lr()) if self._exposed_rate is None else self._current_rate()
        return list(map(operator.mul, map(rate.__mul__, multipliers), ratios))

    @override
    def _step_request(self) -> Request:
        request = self._request()
        self._state.refuse_other_kinds()
        if not FRAMEWORK.has_ranks() or request.mp_groups:
            return request
        clips = self._clips(groups_of(self))
        return request._replace(
            mp_groups=fleet_axes(FRAMEWORK, request.params, clips, self._by_fleet)
        )

    # The step.

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        """As stock does, it calls such a clip once for each group."""
        calls: list[tuple[Any, range]] = []
        end, groups, params = 0, groups_of(self), request.params
        for group, clip in zip(groups, self._clips(groups), strict=True):
            begin, end = end, end + len(group["params"])
            if clip is not None and not is_fusable(clip):
                calls.append((clip, range(begin, end)))

        def clip_all(grads: Grads) -> Grads:
            clipped = list(grads)
            for clip, positions in calls:
                pairs = {id(params[i]): (params[i], grads[i]) for i in positions}.values()
                result = {id(p): g for p, g in clip([(p, g) for p, g in pairs if g is not None])}
                for i in positions:
                    clipped[i] = result.get(id(params[i]))
            return clipped

        return gradients.on_dense(request, clip_all) if calls else None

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
            raise NotImplementedError(
                f"{type(self).__name__} steps in dynamic mode only; keep the step outside to_static"
            )
        members = vars(self)
        found_inf, members["_found_inf"], members["_by_fleet"] = self._found_inf, None, by_fleet
        if found_inf is not None and scaling is NO_SCALING:
            if not FRAMEWORK.is_tensor(found_inf):
                found_inf = FRAMEWORK.full(1, bool(found_inf), "bool", FRAMEWORK.host)
            scaling = Scaling(None, found_inf)
        update = self._update if given is None else partial(self._update_with, given)
        FRAMEWORK.without_grad(update, scaling)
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
    def _has_other_clip(self) -> bool:
        groups, clips = self._param_groups, [self._grad_clip]
        clips += map(_given_clip, groups) if groups and isinstance(groups[0], dict) else ()
        is_plain = _PLAIN_CLIPS.issuperset(map(type, clips))
        if is_plain and not any(attributes(clips, "should_comm_on_shard_dim", False)):
            return False
        return not all(clip is None or is_fusable(clip) for clip in self._clips(groups_of(self)))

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
    def _global_learning_rate(self, program: Any = None) -> paddle.Tensor:
        """Returns a host tensor that follows the rate, and that a program may write."""
        if self._exposed_rate is None:
            self._exposed_rate = np.zeros(2, np.float32)
        self._current_rate()
        return FRAMEWORK.view(FRAMEWORK.from_numpy(self._exposed_rate), 0, [])

    @override
    def set_lr(self, value: float) -> None:
        """Sets the rate as stock does, but fills no tensor on the GPU."""
        if not isinstance(value, int | float):
            raise TypeError(f"set_lr takes a number, got {type(value).__name__}")
        if isinstance(self._learning_rate, LRScheduler):
            raise RuntimeError("set_lr would conflict with this optimizer's LRScheduler")
        self._learning_rate = float(value)
        if self._exposed_rate is not None:
            self._exposed_rate[:] = value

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
    ) -> None:
        """Steps for fleet, which comes in here."""
        pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
        self._step(NO_SCALING, pairs, by_fleet=True)

    @override
    def apply_gradients(self, params_grads: Pairs) -> None:
        self._step(NO_SCALING, list(params_grads))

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
    ) -> tuple[None, Pairs]:
        """`step`, for `parameters` or all. As with stock, call `loss.backward()` first."""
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
        records = {position: with_tensors(record) for position, record in self._records().items()}
        own = self._pickled(records)
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED} | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._unpickle(state, vars(self).update)


PaddleOptimizer._own_methods = dict(vars(PaddleOptimizer))
for _name in stock_hooks.REFUSED:
    setattr(PaddleOptimizer, _name, stock_hooks.refusal(_name))
