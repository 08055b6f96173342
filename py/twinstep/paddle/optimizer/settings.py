"""Moves the rate, the schedule and the groups' settings to and from a checkpoint file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay
from typing_extensions import override

from twinstep.core.atomic import Action
from twinstep.core.checkpoint.foreign import unsavable
from twinstep.core.checkpoint.settings import (
    REMEDY,
    Plain,
    SavedGroup,
    SavedSettings,
    Settings,
    Values,
    plain,
    values_of,
)
from twinstep.core.matrices.settings import Iteration
from twinstep.core.step.options import Group
from twinstep.core.step.request import Request
from twinstep.paddle import stock
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.base import PaddleOptimizer
from twinstep.paddle.optimizer.groups import Kind, groups_of, kinds_of
from twinstep.paddle.optimizer.state.saving import copy_of
from twinstep.paddle.optimizer.state.state_dict import is_trained

# A file's name for a setting, and a group's. The optimizer's attribute starts with an underscore.
_KEYS = {"beta1": "beta1", "beta2": "beta2", "eps": "epsilon"}
_KEYS |= {"momentum": "momentum", "nesterov": "use_nesterov", "factor": "rescale_grad"}
_KEYS |= {"lazy_mode": "lazy_mode"}


def _kinds(optimizer: PaddleOptimizer, request: Request) -> list[Kind]:
    """Returns the kind of each of the request's groups."""
    functions = optimizer._lr_ratio, optimizer._apply_decay_param_fun
    return kinds_of(groups_of(optimizer), request.params, *functions)[0]


class _Draft:
    """A copy of an optimizer's settings. Each change adds an action that makes it real."""

    def __init__(self, optimizer: PaddleOptimizer, actions: list[Action]) -> None:
        self._optimizer, self._actions = optimizer, actions
        self._twin = object.__new__(type(optimizer))  # copy.copy would copy the state too
        vars(self._twin).update(vars(optimizer))
        self._groups = [dict(group) for group in groups_of(optimizer)]
        self._written: set[object] = set()

    def row(self, kind: Kind, rate: float) -> Group:
        lr = rate * kind.multiplier * kind.ratio
        settings = self._groups[kind.group]
        return self._twin._read_group(settings, kind, lr).with_format(FRAMEWORK, settings)

    def set_attribute(self, name: str, value: Any) -> None:
        setattr(self._twin, name, value)
        self._actions.append(partial(setattr, self._optimizer, name, value))

    def set(self, index: int, key: str, value: Any) -> None:
        """Sets a group's value, unless an earlier parameter has. A tensor is written in place."""
        if f"_{key}" not in self._optimizer._settings or (index, key) in self._written:
            return
        self._written.add((index, key))
        group, live = self._groups[index], groups_of(self._optimizer)
        held: Any = getattr(self._twin, f"_{key}", 0) if group.get(key) is None else group[key]
        if FRAMEWORK.number(key, held) == value:
            return
        if FRAMEWORK.is_tensor(held) and id(held) not in self._written:
            self._written.add(id(held))
            source = FRAMEWORK.full(1, value, FRAMEWORK.dtype(held), FRAMEWORK.device(held))
            self._actions.append(partial(FRAMEWORK.assign, held, source.reshape(held.shape)))
            self._replace(held, value)
        elif live is self._optimizer._param_groups:
            group[key] = value
            self._actions.append(partial(live[index].update, {key: value}))
        else:
            self.set_attribute(f"_{key}", value)

    def _replace(self, tensor: Any, value: float) -> None:
        for holder in (vars(self._twin), *self._groups):
            holder.update({key: value for key, held in holder.items() if held is tensor})


class PaddleSettings(Settings):
    """Code stays as it is: `lr_ratio`, `apply_decay_param_fun` and a schedule's formula."""

    def __init__(self) -> None:
        super().__init__(FRAMEWORK)
        self._schedules: dict[int, Plain] = {}  # what each is to load, since members share them

    @override
    def _own_of_groups(self, optimizer: PaddleOptimizer, request: Request) -> list[Plain | None]:
        """`lr_ratio` is not asked about frozen parameters, so their rates are unknown."""
        trained = {
            index
            for index, param in zip(request.group_of, request.params, strict=True)
            if optimizer._lr_ratio is None or is_trained(param)
        }
        return [
            {"learning_rate": float(kind.multiplier)} if index in trained else None
            for index, kind in enumerate(_kinds(optimizer, request))
        ]

    @override
    def own_of(self, optimizer: Any) -> Plain:
        own: Plain = {"learning_rate": float(optimizer.get_lr())}
        if isinstance(schedule := optimizer._learning_rate, LRScheduler):
            try:
                own["schedule"] = plain(FRAMEWORK, schedule.state_dict())
            except TypeError as error:
                raise unsavable(schedule, "the state", f"since {error}") from None
        return own

    def _prepare_rate(self, optimizer: Any, own: Plain) -> float:
        """Returns the rate after the load. A schedule for which the file has no state stays."""
        schedule, saved = optimizer._learning_rate, own.get("schedule")
        if not isinstance(schedule, LRScheduler):
            self.actions.append(partial(optimizer.set_lr, float(own["learning_rate"])))
            return float(own["learning_rate"])
        if saved is None:
            return float(schedule())
        if self._schedules.setdefault(id(schedule), saved) != saved:
            raise ValueError(f"members share a schedule, but each had its own. {REMEDY}")
        try:
            (twin := copy_of(schedule)).set_state_dict(saved)
        except (KeyError, RuntimeError) as error:
            kind = type(schedule).__name__
            raise ValueError(f"the file's schedule is no {kind}: {error}. {REMEDY}") from None
        self.actions.append(partial(schedule.set_state_dict, saved))
        return float(twin())

    @override
    def prepare_foreign(self, member: Any, own: Plain) -> None:
        if own and (rate := self._prepare_rate(member, own)) != own["learning_rate"]:
            raise ValueError(
                f"{type(member).__name__} has a learning rate of {own['learning_rate']:g} in the "
                f"file, but its schedule gives {rate:g}. {REMEDY}"
            )

    @override
    def _prepare(
        self,
        optimizer: PaddleOptimizer,
        request: Request,
        saved: SavedSettings,
        at: Mapping[int, SavedGroup],
    ) -> Request:
        draft, kinds = _Draft(optimizer, self.actions), _kinds(optimizer, request)
        kind_at = [kinds[index] for index in request.group_of]
        rate = self._prepare_rate(optimizer, saved.own or _rate_of(optimizer, kind_at, at))
        decay = "decay" if getattr(optimizer, "_adam_w_mode", True) else "penalty"
        for position, (_, values, own) in at.items():
            kind = kind_at[position]
            for name in values.keys() & {*_KEYS, *Iteration._fields}:
                value = bool(values[name]) if name == "nesterov" else values[name]
                for key in {name, _KEYS.get(name, name)}:  # Muon's are spelled as in a file.
                    draft.set(kind.group, key, value)
            if kind.is_decayed and (decay == "decay" or kind.regularizer is None):
                draft.set(kind.group, "weight_decay", values[decay])
            attribute = getattr(request.params[position], "optimize_attr", None)
            multiplier = own.get("learning_rate", kind.multiplier)
            if multiplier != kind.multiplier and attribute is not None:
                kind_at[position] = kind._replace(multiplier=multiplier)
                self.actions.append(partial(attribute.update, learning_rate=multiplier))
        if at and "_amsgrad" in optimizer._settings:
            draft.set_attribute("_amsgrad", bool(next(iter(at.values())).values["amsgrad"]))
        self._prepare_penalties(optimizer, request, draft, kind_at, at)

        clips = {kind.group: row.clip for kind, row in zip(kinds, request.groups, strict=True)}
        index_of = {kind: index for index, kind in enumerate(dict.fromkeys(kind_at))}
        rows = [draft.row(kind, rate)._replace(clip=clips[kind.group]) for kind in index_of]
        return request._replace(groups=rows, group_of=[index_of[kind] for kind in kind_at])

    def _prepare_penalties(
        self,
        optimizer: PaddleOptimizer,
        request: Request,
        draft: _Draft,
        kind_at: list[Kind],
        at: Mapping[int, SavedGroup],
    ) -> None:
        """Gives one penalty to the optimizer, and several to the parameters, as stock keeps them.

        An optimizer with decoupled decay takes none of its own.
        """
        rows = {kind: draft.row(kind, 0.0) for kind in set(kind_at)}
        found = {kind: _penalty(values_of(FRAMEWORK, request.rule, r)) for kind, r in rows.items()}
        wanted = {i: _penalty(group.values) for i, group in at.items()}
        is_coupled = isinstance(optimizer, stock.Adam | stock.SGD | stock.Momentum)
        shared = {wanted[i] for i in at if kind_at[i].regularizer is None}
        made: dict[object, Any] = {}
        for position in (i for i in at if wanted[i] != found[kind_at[i]]):
            kind, (coefficient, l1) = kind_at[position], wanted[position]
            if l1:  # which Momentum rescales with the gradient
                coefficient /= at[position].values["factor"] or 1.0
            new = made.setdefault((coefficient, l1), (L1Decay if l1 else L2Decay)(coefficient))
            if kind.regularizer is not None or (is_coupled and len(shared) > 1):
                kind_at[position] = kind._replace(regularizer=new)
                self.actions.append(partial(setattr, request.params[position], "regularizer", new))
            elif is_coupled:
                in_kernel = isinstance(optimizer, stock.Momentum) and not l1
                draft.set(kind.group, "regularization_method", "l2_decay" if in_kernel else "")
                draft.set(kind.group, "regularization_coeff", coefficient if in_kernel else 0.0)
                draft.set_attribute("regularization", None if in_kernel else new)


def _penalty(values: Values) -> tuple[float, bool]:
    return values["penalty"], bool(values["l1"])


def _rate_of(optimizer: Any, kind_at: list[Kind], at: Mapping[int, SavedGroup]) -> Plain:
    """Derives the optimizer's rate from torch's. It is exact if some multiplier is 1."""
    pairs = [(kind_at[i].multiplier * kind_at[i].ratio, g.values["lr"]) for i, g in at.items()]
    pairs = [*(pair for pair in pairs if pair[0]), (1.0, optimizer.get_lr())]
    multiplier, lr = min(pairs[:-1] or pairs, key=lambda pair: pair[0] != 1)
    return {"learning_rate": lr / multiplier}
