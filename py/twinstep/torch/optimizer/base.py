"""All that our torch optimizers do, whatever their update rule."""

import dataclasses
import operator
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any, ClassVar, TypeAlias

import torch
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.atomic import Action, commit, settle
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import Grads, first_positions, gradients_of, placed
from twinstep.core.optimizer import FusedOptimizer, Keywords, refuse_overrides
from twinstep.core.step.engine import Engine, OtherClip
from twinstep.core.step.options import FORMAT_KEYS, Group
from twinstep.core.step.request import NO_SCALING, Request, Scaling
from twinstep.core.step.watch import Watch
from twinstep.torch import stock
from twinstep.torch.clip import CLIPS, ClipGradByGlobalNorm, is_fusable
from twinstep.torch.eager import runs_eagerly
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer import sharded, wrappers
from twinstep.torch.optimizer import state_dict as stock_format
from twinstep.torch.optimizer.engines import OuterEngine
from twinstep.torch.optimizer.rates import Rates
from twinstep.torch.optimizer.state import TorchState, foreign, is_record, own_part

Number: TypeAlias = float | torch.Tensor
Clip: TypeAlias = Callable[..., Any] | float | None

# How this optimizer runs, as against what it computes: a loaded state dict does not change them.
OWN_KEYS = ("grad_clip", "capturable", "foreach", "fused", "differentiable", *FORMAT_KEYS)
_SETTINGS = ("lr", "weight_decay", "maximize", "foreach", "fused", "differentiable", "grad_clip")
_STOCK = (*stock.AdamW.__mro__, stock.SGD)
_PLAIN_CLIPS = {NoneType, float, int, *CLIPS}
_given_clip = operator.methodcaller("get", "grad_clip", {})
_rate = operator.itemgetter("lr")


def labels_in(groups: list[dict[str, Any]]) -> dict[int, str] | None:
    """Returns the parameters' names by position, if the optimizer was given named parameters."""
    if not all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
        return None
    return dict(enumerate(chain.from_iterable(group.get("param_names", ()) for group in groups)))


def watch_groups(watch: Watch, groups: list[dict[str, Any]], free_key: str | None) -> None:
    watch.contents(groups, free_key)
    for group in groups:
        watch.contents(group["params"])
        watch.results(list(group["params"]), type)


class TorchOptimizer(FusedOptimizer, stock.Optimizer):
    """Replaces the update and the state of a stock optimizer, and keeps its groups and hooks."""

    _fw = FRAMEWORK
    _sharding_hooks = sharded.TorchHooks()
    _group_keys: ClassVar[tuple[str, ...]]  # the keys of a group, beside those that every rule has
    _takes_sparse_gradients: ClassVar[bool] = False  # without lazy_mode, as stock's does

    @abstractmethod
    def _read_group(self, settings: Mapping[str, Any], lr: Any) -> Group:
        """Reads the rule's settings and the weight decay from one of torch's groups."""

    @abstractmethod
    def _loaded_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the group that a load leaves. It raises if the saved one is another rule's."""

    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Checks the constructor's arguments, beyond the ranges of the rule's settings."""

    # Set-up.

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Does a constructor's work. The stock class's would check for stock's needs."""
        defaults = {name: arguments[name] for name in (*_SETTINGS, *self._group_keys)}
        with self._constructor(Keywords.among(arguments)):
            remedy = "Override step(), or register a step hook."
            refuse_overrides(type(self), _STOCK, ["_init_group"], remedy)
            checks.flag("maximize", defaults["maximize"])
            if checks.flag("lazy_mode", arguments.get("lazy_mode", False)):
                defaults["lazy_mode"] = True  # Stock's groups have no such key.
            self._check_defaults(defaults)
            self._start_engine()
            self._constructing = True
            stock.Optimizer.__init__(self, arguments["params"], defaults)
            self._constructing = False
        if self._shards or self._in_backward:
            self._is_accelerate_prepared = sharded.RefusesAccelerate(self)

    @override
    def _start_engine(self) -> None:
        self._engine = Engine(TorchState(self, self._update_rule))
        self._rate_tensors, self._outer_engine = Rates(), OuterEngine()
        self._limit_clips = LimitClips(ClipGradByGlobalNorm)
        self._known_clips: dict[int, Any] = {}  # by id of a group's first parameter
        self._constructing = False
        self._rates_are_numbers = False  # and so may change without the watch noticing
        self._takes_stock_scale: bool | None = None
        self._trainer_clip = vars(self).get("_trainer_clip")  # for the groups that have none

    @override
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if sharded.is_lightning_wrapper(cls):
            cls.step = sharded.unless_sharded(cls.step)  # type: ignore[method-assign]

    @staticmethod
    @override
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        return wrappers.with_hooks(func)

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With sharding it is a collective, and broadcasts rank 0's new parameters."""
        if self._shards is None:
            return self._add_group(param_group)
        self._shards.add_group(self.param_groups, partial(self._add_group, param_group))

    def _add_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if stock_format.is_placeholder(param_group.get("grad_clip")):
                del param_group["grad_clip"]
            group = self._checked_group(self.defaults | param_group)
            if self._constructing:
                group.check_new(FRAMEWORK, self._update_rule)
        super().add_param_group(param_group)
        try:
            for position, param in enumerate(param_group["params"]):
                if param.requires_grad:
                    FRAMEWORK.check_float(f"parameter {position} of the group", param)
                group.pieces(FRAMEWORK, f"parameter {position} of the group", param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._clip_of(param_group)
        self._outer_engine.note_group(param_group["params"])
        if self._options.capturable:
            self._rate_tensors.pin([param_group])

    def _checked_group(self, settings: Mapping[str, Any]) -> Group:
        if bool(settings.get("capturable", self._options.capturable)) != self._options.capturable:
            raise ValueError("capturable belongs to the whole optimizer, not to one group")
        self._options.refuse_in_group(FRAMEWORK, settings)
        (clip,) = LimitClips(ClipGradByGlobalNorm).resolve([settings["grad_clip"]])
        self._options.measures(clip is not None)
        group = self._full_group(settings, clip)
        group.row(FRAMEWORK, self._update_rule)
        return group

    # Reading the groups, which programs may change at any time.

    def _clip_of(self, group: dict[str, Any]) -> Any:
        """A group that a program has rebuilt from a saved one gets its clip back."""
        clip, key = group.get("grad_clip", {}), id(group["params"][0]) if group["params"] else 0
        if stock_format.is_placeholder(clip):
            clip = group["grad_clip"] = self._known_clips.get(key, self.defaults["grad_clip"])
        self._known_clips[key] = clip
        return self._trainer_clip if clip is None else clip

    def _full_group(self, settings: Mapping[str, Any], clip: Any) -> Group:
        if settings.get("differentiable"):
            raise ValueError(
                "differentiable=True is refused: autograd cannot see into a fused step"
            )
        lr = settings["lr"]
        rate: torch.Tensor | None = None
        if isinstance(lr, torch.Tensor) and (lr.is_cuda or self._options.capturable):
            lr, rate = 1.0, lr
        fused_clip = clip if clip is not None and is_fusable(clip) else None
        factor = -1.0 if settings["maximize"] else 1.0
        group = self._read_group(settings, lr).with_format(FRAMEWORK, settings)
        sparse = "all rows" if self._takes_sparse_gradients else "refused"
        group = group._replace(factor=factor, clip=fused_clip, rate=rate, sparse=sparse)
        return group.with_lazy_mode(settings.get("lazy_mode"))

    @override
    def _request(self) -> Request:
        params: list[torch.Tensor] = []
        group_of: list[int] = []
        capturable = self._options.capturable and "capturable" not in self.defaults
        for index, group in enumerate(self.param_groups):
            params += group["params"]
            group_of += [index] * len(group["params"])
            capturable |= bool(group.get("capturable"))
        if capturable != self._options.capturable and self.param_groups:
            self._options = dataclasses.replace(self._options, capturable=capturable)
        if capturable:
            self._rate_tensors.pin(self.param_groups)
            self._rates_are_numbers = False
        self._clips = self._limit_clips.resolve(list(map(self._clip_of, self.param_groups)))
        groups = list(map(self._full_group, self.param_groups, self._clips))
        request = Request(self._update_rule, params, group_of, groups, self._options)
        return request._replace(mp_groups=self._mp_groups, labels=labels_in(self.param_groups))

    @override
    def _step_request(self) -> Request:
        return self._outer_engine.adapted(self._request(), self._has_other_clip())

    # The step.

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells the stock scaler to hand over its scale. That costs Lightning its clip and
        Accelerate its skip flag, so it is claimed only where the stock way cannot work."""
        if self._takes_stock_scale is not None:
            return self._takes_stock_scale
        if self._shards is not None:  # so that the step can refuse the stock scaler
            return True
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        return self._options.capturable or any(p.dtype == torch.float16 for p in params)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._takes_stock_scale = value

    @override
    def _step_with_flag(self, found_inf: torch.Tensor, step: Callable[[], Any]) -> Any:
        try:
            self.found_inf = found_inf
            return step()
        finally:
            vars(self).pop("found_inf", None)

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        params_of: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        for settings, clip, group in zip(
            self.param_groups, self._clips, request.groups, strict=True
        ):
            if clip is not group.clip:
                params_of.setdefault(id(clip), (clip, []))[1].extend(settings["params"])

        def clip_all(grads: Grads) -> Grads:
            for clip, params in params_of.values():
                clip(params)
            return gradients_of(request.params)

        return clip_all if params_of else None

    @override
    def _watch(self) -> Watch:
        watch, groups = Watch(), self.param_groups
        names = "param_groups", "_options", "_mp_groups", "_trainer_clip"
        watch.attributes(weakref.proxy(self), names)
        self._rates_are_numbers = all(isinstance(group["lr"], float) for group in groups)
        watch_groups(watch, groups, "lr" if self._rates_are_numbers else None)
        for group in groups:
            for value in map(group.get, self.defaults):
                if isinstance(value, Iterable) and not isinstance(value, str | torch.Tensor):
                    watch.contents(value)
        return watch

    @override
    def _learning_rates(self) -> list[float] | None:
        return list(map(_rate, self.param_groups)) if self._rates_are_numbers else None

    @override
    def _gradients(self, request: Request, given: Any = None) -> Grads:
        return gradients_of(request.params) if given is None else placed(request.params, given)

    @override
    @runs_eagerly
    def step(
        self, closure: Callable[[], Any] | None = None, *, _scaling: Scaling = NO_SCALING
    ) -> Any:
        """Runs the closure, if any, then one update. Returns what the closure returned.

        `_scaling` is how our GradScaler hands over its scale.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if _scaling is NO_SCALING and (scale is not None or found_inf is not None):
            scale = scale if scale is None else torch.as_tensor(scale, dtype=torch.float32)
            _scaling = Scaling(scale, found_inf if isinstance(found_inf, torch.Tensor) else None)
        FRAMEWORK.without_grad(self._update, _scaling)
        if self._options.capturable and FRAMEWORK.is_capturing():
            self._note_capture()
        return loss

    _fused_step = step

    def _note_capture(self) -> None:
        self._rate_tensors.note_capture(self.param_groups)

    @override
    def _runs_other_code(self) -> bool:
        has_own_scale = getattr(self, "grad_scale", None) is not None
        return has_own_scale or wrappers.runs_other_code(self, TorchOptimizer._fused_step)

    @override
    def _has_other_clip(self) -> bool:
        if _PLAIN_CLIPS.issuperset(map(type, map(_given_clip, self.param_groups))):
            return False
        return any(callable(c) and not is_fusable(c) for c in map(self._clip_of, self.param_groups))

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears as stock does. With sharding it also discards the reduced gradients."""
        if self._shards is not None:
            self._shards.forget_gradients()
            set_to_none = True  # Zeros would be gradients, and too late for their buckets.
        super().zero_grad(set_to_none)

    @override
    def sync_hyperparameters(self) -> None:
        """Makes replays of a captured step use the current settings. It does not wait."""
        super().sync_hyperparameters()
        self._rate_tensors.refuse_stale(self.param_groups)

    # State.

    @override
    @runs_eagerly
    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with masters beside the rule's arrays and the rest under "twinstep".

        With sharding it holds this rank's shard, or on rank 0 after `consolidate_state_dict` all.
        """
        FRAMEWORK.refuse_capture("saving state")
        settle()
        if self._shards is not None:
            self._shards.state.create()
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = self._written()
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = saved if (result := hook(self, saved)) is None else result
        return saved

    def _written(self) -> dict[str, Any]:
        for group in self.param_groups:
            self._clip_of(group)
        state, shards = self.state, self._shards
        if shards is not None and shards.state.consolidated is not None:
            state = sharded.as_state(self._request(), shards.state.consolidated)
        saved = stock_format.write(state, self.param_groups, self._extras())
        if shards is not None and shards.state.consolidated is None:
            sharded.place_fragments(shards, self._request(), saved)
        return saved

    @override
    @runs_eagerly
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or stock's: exactly, into new tensors, and all of it or nothing.

        With sharding it takes whole state or this rank's shard, and is a collective.
        """
        FRAMEWORK.refuse_capture("loading state")
        with self._checkpoint_ranks().jointly():
            commit(*self._prepare_state_dict(state_dict))
            self._after_load()

    def _prepare_state_dict(self, state_dict: dict[str, Any]) -> list[Action]:
        """Checks and allocates all, and returns the actions that load."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = saved if (result := hook(self, saved)) is None else result
        return self._prepare_saved(saved)

    def _after_load(self) -> None:
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _prepare_saved(self, saved: dict[str, Any]) -> list[Action]:
        request, saved_groups = self._request(), stock_format.read_groups(saved, self.param_groups)
        rule, extras = self._update_rule, stock_format.read_extras(saved)
        self._check_extras(extras)
        position_of = first_positions(chain.from_iterable(g["params"] for g in saved_groups))
        groups = []
        for ours, theirs in zip(self.param_groups, saved_groups, strict=True):
            own = {key: ours[key] for key in (*OWN_KEYS, "params") if key in ours}
            kept = {k: ours[k] for k in (*self.defaults, "param_names", "lazy_mode") if k in ours}
            taken = {key: value for key, value in theirs.items() if key not in FORMAT_KEYS}
            groups.append(self._loaded_group(self.defaults | kept | taken | own, theirs))
        request = request._replace(groups=list(map(self._checked_group, groups)))

        records, state = {}, defaultdict[Any, Any](dict)
        for key, entry in saved["state"].items():
            if key not in position_of:
                if is_record(rule, entry) and (isinstance(key, int) or entry.keys() & rule.arrays):
                    raise ValueError(f"the state dict has state for {key!r}, which is in no group")
                state[key] = entry
                continue
            param = request.params[position_of[key]]
            if is_record(rule, entry):
                values = [own_part(param, value) for value in entry.values()]
                if self._takes_sparse_gradients:  # Stock's momentum buffer is then sparse too.
                    values = [v.to_dense() if getattr(v, "is_sparse", 0) else v for v in values]
                record = dict(zip(entry, values, strict=True))
                records[position_of[key]] = (
                    sharded.with_fragments(record) if self._shards else record
                )
            if not isinstance(others := foreign(rule, entry), Mapping) or others:
                state[param] = stock_format.beside(param, deepcopy(others))

        actions: list[Action] = [
            lambda: self.__setstate__({"state": state, "param_groups": groups}),
            self._prepare_load(request, records, extras),
        ]
        if self._options.capturable:
            actions.insert(0, self._rate_tensors.prepare_load(self.param_groups, groups))
        return actions

    @override
    def __repr__(self) -> str:
        sharding = "" if self._shards is None else f"{self._shards.options}\n"
        return f"{super().__repr__().removesuffix(')')}{self._options}\n{sharding})"

    @override
    def __getstate__(self) -> dict[str, Any]:
        own = self._pickled({}) | {"_trainer_clip": self._trainer_clip}
        return stock.Optimizer.__getstate__(self) | own

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_engine" in vars(self):  # load_state_dict comes here too, as stock's does
            return stock.Optimizer.__setstate__(self, state)
        self._unpickle(state, partial(stock.Optimizer.__setstate__, self))
