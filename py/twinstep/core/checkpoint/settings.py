"""An optimizer's rates and other settings in a file, by the names of the tensors that have them.

Each framework writes the file's values into its own groups, as far as those can express them. What
a step would then read is compared with the file, so no difference passes unnoticed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinstep.core.atomic import Action
from twinstep.core.framework.base import Framework
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.step.options import Group
from twinstep.core.step.request import Request
from twinstep.core.step.rules import UpdateRule

Values = dict[str, Any]  # what a step reads of a group, in no framework's terms
Plain = dict[str, Any]  # what JSON can hold

REMEDY = "Build the optimizer as the saved one was, or pass settings=False to keep its own."
_TOLERANCE = 1e-6  # for a value that one side has rounded to float32, or computed another way
_LABELS = {
    "lr": "a learning rate",
    "decay": "a decoupled weight decay",
    "penalty": "an L2 or L1 weight decay",
    "l1": "a flag for L1Decay",
    "factor": "a gradient factor (from maximize or rescale_grad)",
}


class SavedGroup(NamedTuple):
    names: list[str]
    values: Values
    own: Plain  # what only its framework knows of, such as torch's "initial_lr"


class SavedSettings(NamedTuple):
    groups: list[SavedGroup]
    own: Plain  # the same for the whole optimizer, such as Paddle's schedule

    def for_other_framework(self) -> "SavedSettings":
        return SavedSettings([group._replace(own={}) for group in self.groups], {})


def number_names(rule: UpdateRule) -> list[str]:
    """Returns the names of the numbers, which are all of a group's values but Muon's iteration."""
    return list(dict.fromkeys([*_LABELS, *rule.ranges, *filter(None, [rule.option])]))


def values_of(fw: Framework, rule: UpdateRule, group: Group) -> Values:
    group.row(fw, rule)  # which checks them
    numbers = {rule.option: group.arrays > len(rule.required_arrays), **group._asdict()}
    own = dict(zip(rule.settings, group.own, strict=True))
    numbers |= {name: own[setting] for name, setting in rule.ranges.items()}
    values: Values = {name: float(fw.number(name, numbers[name])) for name in number_names(rule)}
    values["lr"] *= 1.0 if group.rate is None else fw.number("lr", group.rate)
    values["l1"] *= values["penalty"] != 0
    values["lazy_mode"] = group.is_lazy
    return values | (plain(fw, group.matrices.iteration._asdict()) if group.matrices else {})


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else repr(value)


def plain(fw: Framework, value: Any) -> Any:
    """Returns the value as JSON holds it, with a number for a tensor, or raises TypeError."""
    if fw.is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        value = value.item() if math.prod(value.shape) == 1 else value
    if isinstance(value, list | tuple):
        return [plain(fw, each) for each in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(fw, each) for key, each in value.items()}
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"it has a {type(value).__name__}, which is not plain data")
    return value


class Settings(ABC):
    """Reads and writes one framework's settings, for the length of one save or load."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.actions: list[Action] = []  # which write all that has been prepared

    @abstractmethod
    def _own_of_groups(self, optimizer: Any, request: Request) -> Sequence[Plain | None]:
        """Returns the `own` of each of the request's groups, or None to leave the group out."""

    def own_of(self, optimizer: Any) -> Plain:
        """Returns `SavedSettings.own`, for one of ours or a foreign member."""
        return {}

    @abstractmethod
    def _prepare(
        self, optimizer: Any, request: Request, saved: SavedSettings, at: Mapping[int, SavedGroup]
    ) -> Request:
        """Adds to `actions`, and returns the request that the optimizer will make after them.

        `at` has the file's groups by position, and lists the trained parameters first.
        """

    def prepare_foreign(self, member: Any, own: Plain) -> None:
        """Adds the actions that restore what `own_of` has returned."""
        assert not own

    def foreign_groups(self, member: Any, groups: list[Plain], restores: bool) -> list[Plain]:
        """Returns the entries that a foreign member is to take from its saved groups."""
        return groups

    def added_state(self, optimizer: Any) -> dict[int, Plain]:
        """Returns what a program keeps beside the rule's state, by id of the parameter."""
        return {}

    def prepare_added_state(self, optimizer: Any, by_param: Mapping[int, Plain]) -> Action:
        """Returns the action that replaces it."""
        return lambda: None

    def describe(self, optimizer: FusedOptimizer, names: Mapping[int, str]) -> Plain:
        """Returns the header's entry. `names` are by position."""
        request, groups = optimizer._request(), []
        members: list[list[str]] = [[] for _ in request.groups]
        for position, name in names.items():
            members[request.group_of[position]].append(name)
        owns = self._own_of_groups(optimizer, request)
        any_lazy = any(group.is_lazy for group in request.groups)
        for group, held, own in zip(request.groups, members, owns, strict=True):
            if own is not None:
                values = values_of(self._fw, request.rule, group)
                if not any_lazy:  # A run can then take up lazy_mode at this checkpoint.
                    del values["lazy_mode"]
                groups.append(SavedGroup(held, values, own)._asdict())
        return {"groups": groups, "own": self.own_of(optimizer)}

    def prepare(
        self,
        optimizer: FusedOptimizer,
        request: Request,
        saved: SavedSettings,
        sources: Mapping[int, Sequence[str]],
    ) -> Request:
        """Returns the request with the file's settings, or refuses those that cannot be restored.

        `sources` has, by position, the names of the file's tensors that a parameter is made of.
        """
        group_of = {name: group for group in saved.groups for name in group.names}
        pairs = [(i, group_of[n]) for i, names in sources.items() for n in names if n in group_of]
        is_trained = self._fw.is_trained
        trained = [(i, group) for i, group in pairs if is_trained(request.params[i])]
        request = self._prepare(optimizer, request, saved, dict([*trained, *pairs]))
        found = [values_of(self._fw, request.rule, group) for group in request.groups]
        for position, group in trained:
            for name, value in found[request.group_of[position]].items():
                wanted: Any = group.values.get(name, value)  # A file may lack lazy_mode.
                if value != wanted and not (
                    isinstance(value, float) and math.isclose(value, wanted, rel_tol=_TOLERANCE)
                ):
                    raise ValueError(
                        f"{request.name(position)} has {_LABELS.get(name, f'a {name}')} of "
                        f"{_shown(wanted)} in the file. This optimizer's class, groups or "
                        f"schedule cannot express that, and would give it {_shown(value)}. {REMEDY}"
                    )
        return request
