"""The state, groups and defaults of a CombinedOptimizer's members, seen as one optimizer's."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from itertools import chain
from typing import Any

import torch

from twinstep.core.combined import Member


class States(MutableMapping[Any, Any]):
    """The members' `state` as one. An entry is in that of the member which has its parameter."""

    def __init__(self, members: Iterable[Member]) -> None:
        self._members = list(members)
        self._owners: dict[int, Member] = {}

    def _of(self, key: Any) -> Any:
        if id(key) not in self._owners:
            self._owners = {
                id(p): member for member in self._members for p in parameters_of(member)
            }
        holder = next((member for member in self._members if key in member.state), None)
        return (holder or self._owners.get(id(key), self._members[0])).state

    def __getitem__(self, key: Any) -> Any:
        return self._of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._of(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (a lookup would add an entry)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(member.state for member in self._members)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


def parameters_of(member: Member) -> list[torch.Tensor]:
    return list(chain.from_iterable(group["params"] for group in member.param_groups))


def common_defaults(members: Sequence[Member]) -> dict[str, Any]:
    """A cyclic scheduler looks here for "betas" or "momentum", and then sets that in all groups."""
    every = [member.defaults for member in members]
    common = {key: value for key, value in every[0].items() if all(key in d for d in every)}
    if "betas" not in common and all("betas" in d or "momentum" in d for d in every):
        common["momentum"] = next(d["momentum"] for d in every if "momentum" in d)
    return common


def follow_cyclic_momentum(member: Member) -> None:
    """A member with betas takes the momentum that such a scheduler has set as its first beta."""
    for group in member.param_groups if "momentum" not in member.defaults else ():
        if "max_momentum" in group and "momentum" in group:
            group["betas"] = (group.pop("momentum"), *group["betas"][1:])
