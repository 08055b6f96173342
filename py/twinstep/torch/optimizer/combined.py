"""CombinedOptimizer."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain, pairwise
from typing import Any, NoReturn

import torch
from typing_extensions import override

from twinstep._core import same_objects
from twinstep.core.atomic import Action
from twinstep.core.checkpoint.foreign import unsavable
from twinstep.core.checkpoint.settings import plain
from twinstep.core.combined import Combination, ForeignState, Member
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import Grads, gradients_of, own_gradients
from twinstep.core.optimizer import Reading
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.engine import Engine, OtherClip
from twinstep.core.step.request import Request, Scaling
from twinstep.core.step.rules import PREPARE
from twinstep.core.step.state import NoState
from twinstep.core.step.watch import Watch
from twinstep.torch import stock
from twinstep.torch.clip import ClipGradByGlobalNorm, is_fusable
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer import state_dict as stock_format
from twinstep.torch.optimizer.base import Clip, TorchOptimizer, labels_in, watch_groups
from twinstep.torch.optimizer.engines import OuterEngine
from twinstep.torch.optimizer.members import (
    States,
    common_defaults,
    follow_cyclic_momentum,
    parameters_of,
)
from twinstep.torch.optimizer.settings import like

# The first group's key for our extras, as text. torch.distributed.checkpoint keeps only the state
# and the groups, and of those only the keys that the live groups have.
_NOTE = "combined"
_NOT_STATE = ("params", "param_names", "grad_clip", _NOTE)


class CombinedOptimizer(Combination, TorchOptimizer):
    """One optimizer made of several, ours or anyone's, with one norm, one clip and one verdict.

    >>> from twinstep.torch import FusedAdamW
    >>> matrix, bias = torch.zeros(1, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
    >>> members = [torch.optim.SGD([matrix], lr=1.0), FusedAdamW([bias])]
    >>> optimizer = CombinedOptimizer(members, grad_clip=2.5)
    >>> matrix.grad, bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), matrix.item()
    (5.0, -1.5)

    Its `param_groups` and `state` are its members', in their order. See docs/stability.md.
    """

    _member_type = stock.Optimizer

    def __init__(
        self,
        optimizers: Iterable[torch.optim.Optimizer],
        *,
        grad_clip: Clip = None,
        skip_spikes: SpikeRule | None = None,
        process_group: Any = None,
    ) -> None:
        self._take_members(optimizers, skip_spikes, process_group)
        self.grad_clip = grad_clip
        defaults = common_defaults(self.optimizers)
        stock.Optimizer.__setstate__(self, {"defaults": defaults})  # which adds the hooks
        self._start_engine()
        self._request()

    @override
    def _start_engine(self) -> None:
        self._engine = Engine(NoState(FRAMEWORK, PREPARE))
        self._limit_clips = LimitClips(ClipGradByGlobalNorm)
        self._takes_stock_scale = None
        self._trainer_clip = vars(self).get("_trainer_clip")
        self._groups: list[dict[str, Any]] = []  # the list that programs get, and may edit
        self._groups_shown: list[dict[str, Any]] = []
        self._states, self._outer_engine = States(self.optimizers), OuterEngine()
        for member in self.optimizers:
            self._outer_engine.note_group(parameters_of(member))

    # The members, seen as one.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        self._follow_groups()
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups, self._groups_shown = [], []
        for member, own in zip(self.optimizers, self._split(groups), strict=True):
            member.param_groups = own

    def _follow_groups(self) -> None:
        """Takes a program's edits of the list to the members, and their own edits into the list."""
        if not same_objects(self._groups, self._groups_shown):
            self.param_groups = self._groups
        for member in self.optimizers:
            follow_cyclic_momentum(member)
        groups = list(chain.from_iterable(member.param_groups for member in self.optimizers))
        if not same_objects(groups, self._groups):
            self._groups, self._groups_shown = groups, groups.copy()
        if groups:
            groups[0].setdefault(_NOTE, None)

    def _split(self, groups: list[Any]) -> list[list[Any]]:
        ends = [0, *accumulate(len(member.param_groups) for member in self.optimizers)]
        if len(groups) != ends[-1]:
            raise ValueError(
                f"the members have {ends[-1]} parameter groups, got {len(groups)}; add or remove "
                "a group in one of optimizer.optimizers"
            )
        return [groups[begin:end] for begin, end in pairwise(ends)]

    @property  # type: ignore[override]
    def state(self) -> States:
        return self._states

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        entries = list(state.items())
        for member in self.optimizers:
            member.state.clear()
        self._states.update(entries)

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise TypeError(
            "a CombinedOptimizer cannot tell which member a new group is for; call "
            "optimizer.optimizers[i].add_param_group"
        )

    @override
    def _parameters_of(self, member: Member) -> list[torch.Tensor]:
        return parameters_of(member)

    @override
    def _has_clip(self, member: Member) -> bool:
        if not isinstance(member, TorchOptimizer):
            return False
        return any(member._clip_of(group) is not None for group in member.param_groups)

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def train(self) -> None:
        """Trainers call this and `eval` for schedule-free optimizers, which then swap weights."""
        for member in self.optimizers:
            getattr(member, "train", lambda: None)()

    def eval(self) -> None:
        for member in self.optimizers:
            getattr(member, "eval", lambda: None)()

    # The step.

    def _clip(self) -> Any:
        (clip,) = self._limit_clips.resolve([self.grad_clip])
        return self._trainer_clip if clip is None else clip

    @override
    def _request(self) -> Request:
        self._follow_groups()
        clip = self._clip()
        request = self._request_with(clip if clip is not None and is_fusable(clip) else None)
        return request._replace(labels=labels_in(self._groups))

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        def clip_all(_: Grads) -> Grads:
            clip(request.params)
            return gradients_of(request.params)

        clip = self._clip()
        return None if clip is request.groups[0].clip else clip_all

    @override
    def _watch(self) -> Watch:
        watch = Watch()
        watch.attributes(weakref.proxy(self), ("grad_clip", "_trainer_clip", "_groups"))
        watch.contents(self._groups, "lr")
        return self._watch_members(watch)

    @override
    def _watch_member(self, watch: Watch, member: Member) -> None:
        watch.attributes(member, ("param_groups", "_trainer_clip"))
        watch_groups(watch, member.param_groups, "lr")

    @override
    def _prepare_gradients(self, reading: Reading, scaling: Scaling) -> None:
        params, written = reading.request.params, self._written_positions(reading.request)
        if written:
            self._warn_if_lossy(own_gradients(FRAMEWORK, [params[i] for i in written]), scaling)
        self._engine.step(reading.request, gradients_of(params), scaling, None, reading.other_clip)

    @override
    def _note_capture(self) -> None:
        for member in self.optimizers:
            member._note_capture()

    @override
    def _has_other_clip(self) -> bool:
        return (clip := self._clip()) is not None and not is_fusable(clip)

    # State.

    def _create_missing_state(self) -> None:
        """torch.distributed.checkpoint loads only into the entries that a state dict has. It steps
        once to create them, unless some member has state from the start, as Adagrad does."""
        for member in self.optimizers:
            if isinstance(member, TorchOptimizer) and not member.state:
                trained = [i for i, p in enumerate(parameters_of(member)) if p.requires_grad]
                member._engine.state.create(member._state_request(member._request()), trained)

    @override
    def _written(self) -> dict[str, Any]:
        """The members' state dicts in one, with their parameters numbered through."""
        self._follow_groups()
        if self.state:
            self._create_missing_state()
        state, groups, rests, first, stateful = dict[int, Any](), [], [], 0, []
        for member in self.optimizers:
            saved = dict(member.state_dict())
            own_state, own_groups = dict(saved.pop("state")), saved.pop("param_groups")
            stateful.append(any(own_state.values()))
            if not own_state and self.state:  # A distributed checkpoint wants an entry for each.
                own_state = {n: {} for group in own_groups for n in group["params"]}
            for group in own_groups:
                groups.append(group | {"params": [first + number for number in group["params"]]})
                state |= {first + n: own_state.pop(n) for n in group["params"] if n in own_state}
            rests.append(saved | {"state": own_state} if own_state else saved)
            first += len(parameters_of(member))
        groups = [{k: v for k, v in group.items() if k != _NOTE} for group in groups]
        groups[0][_NOTE] = json.dumps(self._extras() | {"stateful": stateful})
        return {"state": state, "param_groups": groups, "members": rests}

    def _of_members(self, saved: Mapping[str, Any]) -> Iterator[tuple[Member, dict[str, Any]]]:
        """The reverse of `_written`. A member takes whatever numbers its groups have."""
        groups = self._split(saved["param_groups"])
        rests = saved.get("members") or [{}] * len(groups)
        numbers = set(chain.from_iterable(group["params"] for group in saved["param_groups"]))
        if strangers := saved["state"].keys() - numbers:
            raise ValueError(
                f"the state dict has state for {next(iter(strangers))!r}, which is in no group"
            )
        for member, own, rest in zip(self.optimizers, groups, rests, strict=True):
            keys = [key for group in own for key in group["params"] if saved["state"].get(key)]
            state = rest.get("state", {}) | {key: saved["state"][key] for key in keys}
            own = [{k: v for k, v in group.items() if k != _NOTE} for group in own]
            yield member, {**rest, "state": state, "param_groups": own}

    @override
    def _prepare_saved(self, saved: dict[str, Any]) -> list[Action]:
        note = stock_format.read_groups(saved, self.param_groups)[0].get(_NOTE)
        extras = json.loads(note) if note else None
        stateful = extras.pop("stateful", []) if extras else []
        actions, foreign = [self._prepare_load(self._request(), {}, extras)], []
        for index, (member, own) in enumerate(self._of_members(saved)):
            if any(stateful[index : index + 1]) and saved["state"] and not own["state"]:
                raise ValueError(
                    f"optimizer {index} had state when it was saved, and the state dict has none "
                    "for it. Take one step before a load with torch.distributed.checkpoint."
                )
            if isinstance(member, TorchOptimizer):
                actions += member._prepare_state_dict(own)
            else:
                foreign.append((member, own))
        self._load_foreign(foreign)
        return actions

    @override
    def _foreign_state(self, member: Member) -> ForeignState:
        """The groups hold the settings, and some optimizers keep state there too."""
        self._follow_groups()
        saved = dict(member.state_dict())
        state, groups = dict(saved.pop("state")), saved.pop("param_groups")
        numbers = chain.from_iterable(group["params"] for group in groups)
        pairs = zip(numbers, map(id, parameters_of(member)), strict=True)
        by_param = {key: state.pop(n) for n, key in pairs if n in state}
        if others := [*saved, *state]:
            raise unsavable(member, repr(others[0]), "which belongs to no parameter")
        groups = [{k: v for k, v in group.items() if k not in _NOT_STATE} for group in groups]
        try:
            return by_param, plain(FRAMEWORK, groups)
        except TypeError as error:
            raise unsavable(member, "the groups", f"since {error}") from None

    @override
    def _foreign_state_dict(self, member: Member, state: ForeignState) -> dict[str, Any]:
        (by_param, groups), saved = state, member.state_dict()
        if len(groups) != len(saved["param_groups"]):
            raise ValueError(f"the file's {type(member).__name__} has {len(groups)} groups")
        for own, values in zip(saved["param_groups"], groups, strict=True):
            own |= {k: like(own.get(k), v) for k, v in values.items()}
        numbers = chain.from_iterable(group["params"] for group in saved["param_groups"])
        pairs = zip(numbers, map(id, parameters_of(member)), strict=True)
        return saved | {"state": {n: by_param[key] for n, key in pairs if by_param.get(key)}}

    @override
    def _after_load(self) -> None:
        for member in self.optimizers:
            if isinstance(member, TorchOptimizer):
                member._after_load()
        super()._after_load()

    @override
    def __repr__(self) -> str:
        return self._describe(self.grad_clip)

    @override
    def __getstate__(self) -> dict[str, Any]:
        names = "optimizers", "defaults", "grad_clip", "_trainer_clip"
        return {name: vars(self)[name] for name in names} | self._pickled({})

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        of_members = state.keys() & {"state", "param_groups"}
        super().__setstate__({key: state[key] for key in state.keys() - of_members})
        for key in of_members:
            setattr(self, key, state[key])
