"""CombinedOptimizer."""

import math
import re
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar, NoReturn

import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau
from typing_extensions import override

from twinstep.core.atomic import Action
from twinstep.core.checkpoint.foreign import unsavable
from twinstep.core.combined import Combination, ForeignState, Member
from twinstep.core.gradients.find import Grads, own_gradients
from twinstep.core.optimizer import Reading
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.engine import OtherClip
from twinstep.core.step.request import Request, Scaling
from twinstep.core.step.watch import Watch
from twinstep.paddle import stock
from twinstep.paddle.clip import Pairs
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import static
from twinstep.paddle.optimizer.base import PaddleOptimizer, as_clip
from twinstep.paddle.optimizer.groups import groups_of, is_fusable, parameters_of, watch_groups
from twinstep.paddle.optimizer.state.names import StockNames
from twinstep.paddle.to_static import runs_eagerly

_OF_MEMBER = re.compile(r"(.*) \(optimizer (\d+)\)", re.DOTALL)
_MASTER = "master"  # in a file, beside the endings of a foreign member's keys
_THEIRS = "each optimizer.optimizers[i]._learning_rate"


class _Schedules(LRScheduler):
    """The members' schedules as one, for trainers that step `optimizer._learning_rate`.

    It has the attributes of the first, and is an instance of each class that all of them are.
    """

    _schedules: list[LRScheduler]

    def __init__(self, schedules: list[LRScheduler]) -> None:
        object.__setattr__(self, "_schedules", schedules)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kinds = type(self._schedules[0]).__mro__
        return next(k for k in kinds if all(isinstance(each, k) for each in self._schedules))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _Schedules, (self._schedules,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._schedules[0], name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"the members have a schedule each; set {name} on {_THEIRS}")

    def get_lr(self) -> float:
        return self._schedules[0]()

    def step(self, *arguments: Any, **keywords: Any) -> None:
        if len({isinstance(each, ReduceOnPlateau) for each in self._schedules}) > 1:
            raise TypeError(f"only some of the members' schedules take a metric; step {_THEIRS}")
        for schedule in self._schedules:
            schedule.step(*arguments, **keywords)

    def state_dict(self) -> dict[str, Any]:
        first, *others = (schedule.state_dict() for schedule in self._schedules)
        return {**first, "others": others}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        first = dict(state_dict)
        saved = [first, *first.pop("others", ())]
        if len(saved) != len(self._schedules):
            raise ValueError(f"the members have {len(self._schedules)} schedules, got {len(saved)}")
        for schedule, own in zip(self._schedules, saved, strict=True):
            schedule.set_state_dict(own)

    set_dict = set_state_dict


def _schedules_in(rate: Any) -> list[Any]:
    return getattr(rate, "_schedules", [rate])


class CombinedOptimizer(Combination, PaddleOptimizer):
    """One optimizer made of several, ours or anyone's, with one norm, one clip and one verdict.

    >>> from twinstep.paddle import FusedAdamW
    >>> first, second = (paddle.create_parameter([1], "float32", is_bias=True) for _ in range(2))
    >>> members = [paddle.optimizer.SGD(1.0, [first]), FusedAdamW(parameters=[second])]
    >>> optimizer = CombinedOptimizer(members, grad_clip=2.5)
    >>> first.grad, second.grad = paddle.to_tensor([3.0]), paddle.to_tensor([4.0])
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), first.item()
    (5.0, -1.5)

    Each member keeps its own learning rate or schedule. See docs/stability.md.
    """

    _member_type = stock.Optimizer
    _stock_names = StockNames({})
    _settings = ()
    _name = regularization = None
    _default_dict: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(
        self,
        optimizers: Iterable[paddle.optimizer.Optimizer],
        *,
        grad_clip: Any = None,
        skip_spikes: SpikeRule | None = None,
        process_group: Any = None,
    ) -> None:
        if not paddle.in_dynamic_mode():
            static.refuse_unsupported(self, {})
        self._take_members(optimizers, skip_spikes, process_group)
        self._grad_clip, self._found_inf = as_clip(grad_clip), None
        self._auxiliary_vars: dict[str, Any] = {}
        self._ratios = [1.0] * len(self.optimizers)
        self._present_ratios()
        self._start_engine()
        self._request()

    # The members, seen as one.

    @property
    def _parameter_list(self) -> list[paddle.Tensor]:
        return list(chain.from_iterable(map(parameters_of, self.optimizers)))

    @_parameter_list.setter
    def _parameter_list(self, _: Any) -> NoReturn:
        raise TypeError(
            "the parameters of a CombinedOptimizer are its members', so a wrapper that shards or "
            "replaces them cannot take it"
        )

    _param_groups = _parameter_list

    @override
    def _add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise TypeError(
            "a CombinedOptimizer cannot tell which member a new group is for; call "
            "optimizer.optimizers[i]._add_param_group"
        )

    @property
    def _learning_rate(self) -> float | LRScheduler:
        rates = {id(m._learning_rate): m._learning_rate for m in self.optimizers}.values()
        schedules = [rate for rate in rates if isinstance(rate, LRScheduler)]
        return _Schedules(schedules) if len(schedules) > 1 else next(iter(schedules or rates))

    @_learning_rate.setter
    def _learning_rate(self, rate: float | LRScheduler) -> None:
        if not isinstance(rate, LRScheduler):
            self.set_lr(rate)
        elif _schedules_in(rate) != _schedules_in(self._learning_rate):
            self.set_lr_scheduler(rate)

    @override
    def get_lr(self) -> float:
        """The first member's."""
        return self.optimizers[0].get_lr()

    @override
    def set_lr(self, value: float) -> None:
        """Sets the first member's rate. The others keep their ratios to it, also through 0."""
        if isinstance(self._learning_rate, LRScheduler):
            raise RuntimeError("set_lr would conflict with a member's LRScheduler")
        for member, ratio in zip(self.optimizers, self._present_ratios(), strict=True):
            member.set_lr(value * ratio)
        if self._exposed_rate is not None:
            self._exposed_rate[:] = value

    def _present_ratios(self) -> list[float]:
        """Takes a ratio anew only if a program has changed it, so that it does not drift."""
        first, *_ = rates = [member.get_lr() for member in self.optimizers]
        self._ratios = [
            rate / first if first and not math.isclose(rate, first * ratio) else ratio
            for rate, ratio in zip(rates, self._ratios, strict=True)
        ]
        return self._ratios

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        if set(self._present_ratios()) != {1.0}:
            raise ValueError("the members have different rates; give each its own scheduler")
        for member in self.optimizers:
            member.set_lr_scheduler(scheduler)

    @property
    def _multi_precision(self) -> bool:
        return any(getattr(member, "_multi_precision", False) for member in self.optimizers)

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        for member in self.optimizers:
            if hasattr(member, "_multi_precision"):
                member._multi_precision = value

    @override
    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        params = parameters["params"] if isinstance(parameters, dict) else parameters
        super()._create_accumulators(block, params)
        for member in self.optimizers:
            own = set(map(id, parameters_of(member)))
            if getattr(member, "helper", True) is None:  # which stock makes in its first step
                member.helper = paddle.base.layer_helper.LayerHelper(type(member).__name__)
            target = block or paddle.base.default_main_program().global_block()
            member._create_accumulators(target, [p for p in params if id(p) in own])

    @override
    def _parameters_of(self, member: Member) -> list[paddle.Tensor]:
        return parameters_of(member)

    @override
    def _has_clip(self, member: Member) -> bool:
        return any(g.get("grad_clip", member._grad_clip) is not None for g in groups_of(member))

    @override
    @runs_eagerly
    def clear_grad(self, set_to_zero: bool = True) -> None:
        for member in self.optimizers:
            member.clear_grad(set_to_zero)

    # The step.

    @override
    def _request(self) -> Request:
        self._adopt_loaded_extras()
        if self._exposed_rate is not None:
            self._current_rate()
        (clip,) = self._clips([{}])
        return self._request_with(clip if clip is not None and is_fusable(clip) else None)

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        """The members take their gradients from the parameters, so the clip's results go there."""
        clip = super()._other_clip(request)

        def clip_in_place(grads: Grads) -> Grads:
            assert clip is not None
            for grad, clipped in zip(grads, clip(grads), strict=True):
                if grad is not None and clipped is not None and clipped is not grad:
                    FRAMEWORK.assign(grad, clipped)
            return grads

        return clip and clip_in_place

    @override
    def _watch(self) -> Watch:
        watch = Watch()
        watch.attributes(weakref.proxy(self), ("_grad_clip", "_by_fleet", "_exposed_tags"))
        watch.attributes(weakref.proxy(self), ["_exposed_rate"])
        if self._exposed_rate is not None:  # `_request` passes on what a program writes there.
            watch.results([self._exposed_rate], bytes)
        return self._watch_members(watch)

    @override
    def _watch_member(self, watch: Watch, member: Member) -> None:
        watch.attributes(member, ("_param_groups", "_parameter_list", "_grad_clip"))
        watch_groups(watch, member)

    @override
    def _prepare_gradients(self, reading: Reading, scaling: Scaling) -> None:
        request, other_clip, _ = reading
        params = request.params
        written = range(len(params)) if other_clip else self._written_positions(request)
        own = own_gradients(FRAMEWORK, [params[i] for i in written]) if written else []
        if own:
            self._warn_if_lossy(own, scaling)
        self._engine.step(request, self._gradients(request), scaling, None, other_clip)

    @override
    def _update_with(self, given: Pairs, scaling: Scaling) -> None:
        pairs = self.backward(None)
        if [(id(p), g.data_ptr()) for p, g in given] != [(id(p), g.data_ptr()) for p, g in pairs]:
            raise NotImplementedError(
                "a CombinedOptimizer steps all parameters by their own gradients; call step()"
            )
        self._update(scaling)

    @override
    def _has_other_clip(self) -> bool:
        (clip,) = self._clips([{}])
        return clip is not None and not is_fusable(clip)

    # State.

    @override
    def state_dict(self) -> dict[str, Any]:
        """Its own tags, and each member's entries under keys that end in " (optimizer N)"."""
        state = super().state_dict()
        state.pop("LR_Scheduler", None)
        for index, member in enumerate(self.optimizers):
            state |= {f"{key} (optimizer {index})": v for key, v in member.state_dict().items()}
        return state

    @override
    def _prepare_schedule(self, state_dict: Mapping[str, Any]) -> Action:
        """Loads no schedule, because each member loads its own."""
        return lambda: None

    @override
    def _prepare_state_dict(self, state_dict: Mapping[str, Any]) -> list[Action]:
        own, of_members = {}, [dict[str, Any]() for _ in self.optimizers]
        for key, value in state_dict.items():
            if not (match := _OF_MEMBER.fullmatch(str(key))):
                own[key] = value
            elif int(match[2]) < len(of_members):
                of_members[int(match[2])][match[1]] = value
            else:
                raise ValueError(f"the state dict has {key!r}, but there is no such member")
        # paddle.Model.load adds each entry once more, under a key without the member's number.
        theirs = {id(value) for saved in of_members for value in saved.values()}
        own = {key: value for key, value in own.items() if id(value) not in theirs}
        actions, foreign = super()._prepare_state_dict(own), []
        for member, saved in zip(self.optimizers, of_members, strict=True):
            if isinstance(member, PaddleOptimizer):
                actions += member._prepare_state_dict(saved)
            else:
                foreign.append((member, saved))
        self._load_foreign(foreign)
        return actions

    @override
    def _foreign_state(self, member: Member) -> ForeignState:
        """Each key of a stock state dict starts with its parameter's name."""
        state, key_of = dict(member.state_dict()), {p.name: id(p) for p in parameters_of(member)}
        for inner in vars(member).values():
            if isinstance(inner, self._member_type) and inner.state_dict().keys() - state.keys():
                raise TypeError(
                    f"the state_dict() of {type(member).__name__} leaves out the state of the "
                    f"{type(inner).__name__} inside it, so a checkpoint file would lose that"
                )
        state.pop("LR_Scheduler", None)
        masters = state.pop("master_weights", {})
        by_param = {key_of[name]: {_MASTER: master} for name, master in masters.items()}
        for key, value in state.items():
            name = key
            while name and name not in key_of:
                name = name.rpartition("_")[0]
            if not name:
                raise unsavable(member, repr(key), "which belongs to no parameter")
            by_param.setdefault(key_of[name], {})[key.removeprefix(name)] = value
        return by_param, []

    @override
    def _foreign_state_dict(self, member: Member, state: ForeignState) -> dict[str, Any]:
        saved, masters = dict[str, Any](), dict[str, Any]()
        for param in parameters_of(member):
            own = dict(state[0].get(id(param), {}))
            masters |= {param.name: own.pop(_MASTER)} if _MASTER in own else {}
            saved |= {param.name + ending: value for ending, value in own.items()}
        if isinstance(member._learning_rate, LRScheduler):
            saved["LR_Scheduler"] = member._learning_rate.state_dict()
        return saved | {"master_weights": masters} if masters else saved

    @override
    def _load_member(self, member: Member, saved: Any) -> None:
        member.set_state_dict(saved)

    @override
    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError(
            "a CombinedOptimizer has no sharded_state_dict; use state_dict() or save_checkpoint"
        )

    @override
    def __repr__(self) -> str:
        return self._describe(self._grad_clip)

    __str__ = __repr__
