"""All that our Paddle optimizers do, whatever their update rule."""

import dataclasses
import operator
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType, NoneType
from typing import Any, ClassVar, TypeAlias

import paddle
from paddle.base.framework import global_var
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep._core import all_hold, attributes
from twinstep.core import checks
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import Grads, gradients_of
from twinstep.core.notices import warn
from twinstep.core.optimizer import Keywords, refuse_overrides
from twinstep.core.step.engine import Engine, OtherClip
from twinstep.core.step.guard import Guard
from twinstep.core.step.options import Group
from twinstep.core.step.request import Request, Scaling
from twinstep.paddle import stock
from twinstep.paddle.clip import CLIPS, ClipGradByGlobalNorm, Pairs
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import gradients, sharded, stock_hooks
from twinstep.paddle.optimizer.groups import (
    Groups,
    IsDecayed,
    Kind,
    Penalty,
    RateOf,
    groups_of,
    is_fusable,
    kinds_of,
    parameters_of,
    watch_kinds,
)
from twinstep.paddle.optimizer.state.accumulators import Accumulators
from twinstep.paddle.optimizer.state.saving import SavesLikeStock
from twinstep.paddle.optimizer.state.state_dict import is_trained
from twinstep.paddle.ranks import fleet_axes
from twinstep.paddle.to_static import runs_eagerly

Number: TypeAlias = float | paddle.Tensor

_STOCK = (stock.Optimizer, stock.Adam, stock.AdamW, stock.SGD, stock.Momentum)
_TORCH_KEYS = {"lr": "learning_rate (a multiplier)", "betas": "beta1 and beta2", "eps": "epsilon"}
_PLAIN_CLIPS = {NoneType, float, int, *CLIPS}
_given_clip = operator.methodcaller("get", "grad_clip")
# What a step reads of every optimizer. `_settings` names the rest.
_READ = (
    *("_param_groups", "_parameter_list", "_grad_clip", "regularization", "_options", "_apart"),
    *("_lr_ratio", "_apply_decay_param_fun", "_found_inf"),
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

    @abstractmethod
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        """Reads the rule's settings and the weight decay from a group, or else from `self`."""

    def _penalty(self, kind: Kind) -> Penalty:
        return Penalty.of(self.regularization if kind.regularizer is None else kind.regularizer)

    # Set-up.

    @contextmanager
    def _around_stock_constructor(self, multi_precision: Any, keywords: Keywords) -> Iterator[None]:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{type(self).__name__} runs in dynamic mode only")
        masters = keywords.master_weights
        keywords = keywords._replace(master_weights=multi_precision if masters is None else masters)
        if multi_precision is not None:
            multi_precision = checks.flag("multi_precision", multi_precision)
        with self._constructor(keywords):
            if multi_precision not in (None, self._multi_precision):
                raise ValueError(
                    f"multi_precision={multi_precision} contradicts master_weights={masters!r}"
                )
            known = (*_STOCK, PaddleOptimizer, SavesLikeStock)
            refuse_overrides(type(self), known, stock_hooks.NEVER_CALLED, stock_hooks.REMEDY)
            yield
            # Stock's bound method is a cycle, and would keep a discarded optimizer's hooks alive.
            vars(self).pop("clear_gradients", None)
            self._found_inf: Any = None
            self._start_engine()
            self._check_groups()

    @override
    def _start_engine(self) -> None:
        self._engine = Engine(FRAMEWORK, self._update_rule)
        self._shown = Accumulators(self._names())
        self._limit_clips = LimitClips(ClipGradByGlobalNorm)
        self._kinds: list[Kind] = []  # as the last request had them
        self._last_names: dict[int, str] = {}  # by id of the parameter, in a run over ranks

    def _check_groups(self) -> None:
        request = self._request()
        if not request.params:
            raise ValueError("the optimizer got an empty parameter list")
        for position, param in enumerate(request.params):
            if not FRAMEWORK.is_tensor(param):
                raise TypeError(
                    f"parameter {position} must be a tensor, got {type(param).__name__}"
                )
            if is_trained(param):
                FRAMEWORK.check_float(request.name(position), param)
        for row in request.groups:
            row.check_new(FRAMEWORK, request.rule)
        for group in groups_of(self):
            self._options.refuse_in_group(FRAMEWORK, group)
            self._options.measures(group.get("grad_clip", self._grad_clip) is not None)
            for key in _TORCH_KEYS.keys() & group.keys():
                warn(f"Paddle ignores a group's {key!r}; it reads {_TORCH_KEYS[key]}")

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
        self._adopt_loaded_counts()
        groups, params = groups_of(self), parameters_of(self)
        kinds, kind_of = kinds_of(groups, params, self._lr_ratio, self._apply_decay_param_fun)
        lr, clips = float(self.get_lr()), self._clips(groups)
        fused = [clip if clip is not None and is_fusable(clip) else None for clip in clips]
        rows = [
            self._read_group(groups[kind.group], kind, lr * kind.multiplier * kind.ratio)._replace(
                clip=fused[kind.group]
            )
            for kind in kinds
        ]
        self._kinds = kinds
        return Request(self._update_rule, params, kind_of, rows, self._options, apart=self._apart)

    def _guard(self) -> Guard:
        """Watches all that `_update` reads, but for the learning rate and the gradients."""
        guard, params = Guard(), parameters_of(self)
        guard.attributes(weakref.proxy(self), (*_READ, *self._settings))
        guard.attribute([self.regularization], "_coeff")
        guard.contents(self._param_groups)
        for group in groups_of(self):
            guard.contents(group["params"])
        watch_kinds(guard, params, self._lr_ratio, self._apply_decay_param_fun)
        if FRAMEWORK.has_ranks():
            guard.attribute(params, "is_distributed")
        return guard

    # The step.

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        positions_of: dict[int, tuple[Any, list[int]]] = {}
        end, groups, params = 0, groups_of(self), request.params
        for group, clip in zip(groups, self._clips(groups), strict=True):
            begin, end = end, end + len(group["params"])
            if clip is not None and not is_fusable(clip):
                positions_of.setdefault(id(clip), (clip, []))[1].extend(range(begin, end))

        def clip_all(grads: Grads) -> Grads:
            clipped = list(grads)
            for clip, positions in positions_of.values():
                pairs = {id(params[i]): (params[i], grads[i]) for i in positions}.values()
                result = {
                    id(p): g for p, g in clip([pair for pair in pairs if pair[1] is not None])
                }
                for i in positions:
                    clipped[i] = result.get(id(params[i]))
            return clipped

        return clip_all if positions_of else None

    @override
    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        """The stock scaler's way in. Its flag holds for one step, not for ever as with stock."""
        super()._set_auxiliary_var(key, val)
        if key == "found_inf":
            self._found_inf = val

    def _update(self, given: Pairs | None = None, by_fleet: bool = False) -> None:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(
                f"{type(self).__name__} steps in dynamic mode only; keep the step outside to_static"
            )
        engine, found_inf, self._found_inf = self._engine, self._found_inf, None
        with paddle.no_grad():
            guard = self._guard() if engine.wants_guard and given is None else None
            request = self._request()
            params, kinds = request.params, self._kinds
            if FRAMEWORK.has_ranks():
                self._follow_names(params)
            self._before_step(request)
            if self._shards is not None:
                sharded.refuse_given(given)
                return self._shards.step(request, found_inf is not None)
            if FRAMEWORK.has_ranks():
                apart = fleet_axes(FRAMEWORK, params, self._clips(groups_of(self)), by_fleet)
                request = request._replace(apart=request.apart or apart)
            grads, scaling = self._gradients(request, given), self._scaling(request, found_inf)
            self._multipliers = [kind.multiplier for kind in kinds], [kind.ratio for kind in kinds]
            engine.step(request, grads, scaling, self._other_clip(request), guard)

    @override
    def _gradients(self, request: Request, given: Pairs | None = None) -> Grads:
        is_lazy = any(group.get("lazy_mode", self._lazy_mode) for group in groups_of(self))
        return gradients.for_step(request.params, given, is_lazy)

    def _scaling(self, request: Request, found_inf: Any) -> Scaling | None:
        """What our scaler says, or else the stock scaler's flag."""
        if found_inf is not None and not FRAMEWORK.is_tensor(found_inf):
            device = FRAMEWORK.device(request.params[0])
            found_inf = FRAMEWORK.full(1, bool(found_inf), "bool", device)
        return self._engine.scaling or (None if found_inf is None else Scaling(None, found_inf))

    def _follow_names(self, params: list[paddle.Tensor]) -> None:
        """As with stock, state passes to a parameter that takes the place and name of another.

        `group_sharded_parallel` at level "p_g_os" makes new ones for its slices in every step.
        It erases the old ones' names, so those are noted here.
        """
        store, noted = self._engine.store, self._last_names
        names = dict(zip(map(id, params), attributes(params, "name", None), strict=True))
        left = {noted[key]: key for key in store.by_param.keys() - names.keys() if key in noted}
        self._last_names = names | {key: name for name, key in left.items()}
        if left:
            heirs = [p for p in params if id(p) not in store.by_param and p.name in left]
            store.hand_over({left[param.name]: param for param in heirs})

    @override
    @runs_eagerly
    def step(self) -> None:
        """One update of every parameter that has a gradient."""
        engine, tracer = self._engine, global_var._dygraph_tracer_
        steady = engine.steady if tracer and not self._shown.is_in_use() else None
        is_done = False
        if steady and all_hold(steady.checks):
            multipliers, ratios = self._multipliers
            rates = map(float(self.get_lr()).__mul__, multipliers)
            self._shown.is_current, had_grad = False, tracer._has_grad
            try:
                tracer._has_grad = False
                is_done = engine.repeat(list(map(operator.mul, rates, ratios)), engine.scaling)
            finally:
                tracer._has_grad = had_grad
        if not is_done:
            self._update()

    @override
    def _shows_gradients(self) -> bool:
        for name in ("step", "minimize", "backward"):
            method = getattr(self, name)
            if not (isinstance(method, MethodType) and method.__func__ is self._own_methods[name]):
                return True
        groups, clips = self._param_groups, [self._grad_clip]
        clips += map(_given_clip, groups) if groups and isinstance(groups[0], dict) else ()
        is_plain = _PLAIN_CLIPS.issuperset(map(type, clips))
        if is_plain and not any(attributes(clips, "should_comm_on_shard_dim", False)):
            return False
        return not all(clip is None or is_fusable(clip) for clip in self._clips(groups_of(self)))

    @override
    @runs_eagerly
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """As stock's. What a stand-alone clip found in these gradients no longer counts.

        With sharding it also discards the gradients that have been reduced.
        """
        self._engine.clips_before.notes = {}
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
        """A copy, for programs that log it."""
        return FRAMEWORK.view(FRAMEWORK.full(1, self.get_lr(), "float32", FRAMEWORK.host), 0, [])

    @override
    def set_lr(self, value: float) -> None:
        """As stock's, without the tensor that it would fill on the GPU."""
        if not isinstance(value, int | float):
            raise TypeError(f"set_lr takes a number, got {type(value).__name__}")
        if isinstance(self._learning_rate, LRScheduler):
            raise RuntimeError("set_lr would conflict with this optimizer's LRScheduler")
        self._learning_rate = float(value)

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
        """Where fleet enters."""
        pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
        self._update(pairs, by_fleet=True)

    @override
    def apply_gradients(self, params_grads: Pairs) -> None:
        self._update(list(params_grads))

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
    ) -> tuple[None, Pairs]:
        """`step`, for `parameters` or all. As with stock, call `loss.backward()` first."""
        if self._shards is not None:
            sharded.check_minimize(self, not self._has_minimized, bool(parameters or no_grad_set))
            self._has_minimized = True
            self._update()
            return None, []
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        self._update(pairs)
        return None, pairs

    @override
    def __repr__(self) -> str:
        shown = [f"learning_rate={self._learning_rate!r}", f"grad_clip={self._grad_clip}"]
        shown += [
            str(self._options),
            *([] if self._shards is None else [str(self._shards.options)]),
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    __str__ = __repr__

    def __getstate__(self) -> dict[str, Any]:
        return self._without_engine(
            vars(self)
            | dict.fromkeys(("_shown", "_limit_clips", "_kinds", "_last_names"))
            | {"_lent_counts": ()}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in ("_accumulators", "_master_weights"):  # which a version 1 pickle has
            vars(self).pop(name, None)
        self._revive_engine()


PaddleOptimizer._own_methods = dict(vars(PaddleOptimizer))
for _name in stock_hooks.REFUSED:
    setattr(PaddleOptimizer, _name, stock_hooks.refusal(_name))
