"""Moves `param_groups`, and what a program adds to `state`, to and from a checkpoint file."""

import contextlib
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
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
)
from twinstep.core.step.options import OPTION_NAMES
from twinstep.core.step.request import Request
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer.base import OWN_KEYS, TorchOptimizer
from twinstep.torch.optimizer.state import foreign
from twinstep.torch.optimizer.state_dict import beside

_NOT_SAVED = {"params", "param_names", "combined", *OWN_KEYS, *OPTION_NAMES} - {"seed"}
_OF_SCHEDULERS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")


def like(held: Any, value: Any) -> Any:
    """Returns a file's value as a tuple or a tensor, if the group holds one in its place."""
    if isinstance(held, torch.Tensor) and held.numel() == 1 and isinstance(value, int | float):
        with torch.inference_mode(False):
            return held if held.item() == value else torch.full_like(held, value)
    if isinstance(held, tuple) and isinstance(value, list):
        return tuple(map(like, held, value) if len(held) == len(value) else value)
    return value


def _spelled(values: Values) -> Plain:
    """Reverses `_read_group` for every rule. An optimizer takes the keys that it has."""
    decay = values["decay"] or values["penalty"]
    keys: Plain = {
        **values,
        **{flag: bool(values.get(flag)) for flag in ("amsgrad", "nesterov")},
        "betas": [values.get("beta1"), values.get("beta2")],
        "maximize": values["factor"] < 0,
        "weight_decay": decay,
    }
    return keys | {"decoupled_weight_decay": bool(values["decay"])} if decay else keys


class TorchSettings(Settings):
    """A group gets every key that it had, as from a state dict, unless that is no plain data."""

    def __init__(self) -> None:
        super().__init__(FRAMEWORK)
        self._rates: dict[int, float] = {}  # by id of the tensor that is to hold it

    @override
    def _own_of_groups(self, optimizer: TorchOptimizer, request: Request) -> list[Plain]:
        owns: list[Plain] = [{} for _ in optimizer.param_groups]
        for own, group in zip(owns, optimizer.param_groups, strict=True):
            for key in (key for key in group if isinstance(key, str) and key not in _NOT_SAVED):
                with contextlib.suppress(TypeError):
                    own[key] = plain(FRAMEWORK, group[key])
        return owns

    @override
    def _prepare(
        self,
        optimizer: TorchOptimizer,
        request: Request,
        saved: SavedSettings,
        at: Mapping[int, SavedGroup],
    ) -> Request:
        old, first = optimizer.param_groups, dict[int, int]()
        for position, source in at.items():
            other = first.setdefault(request.group_of[position], position)
            if source is not at[other] and FRAMEWORK.is_trained(request.params[position]):
                _refuse_difference(request, at, other, position)
        sources = {index: at[position] for index, position in first.items()}
        empty = (index for index, group in enumerate(old) if not group["params"])
        sources |= zip(empty, (g for g in saved.groups if g.own and not g.names), strict=False)

        new, rows = [dict(group) for group in old], list(request.groups)
        for index, (_, values, own) in sources.items():
            keys = own or {k: v for k, v in _spelled(values).items() if k in optimizer.defaults}
            if "lazy_mode" in values:  # A group that has never had it on lacks the key.
                keys = keys | {"lazy_mode": values["lazy_mode"]}
            group = new[index] | {k: like(new[index].get(k), v) for k, v in keys.items()}
            new[index] = optimizer._loaded_group(group, group)
            rows[index] = optimizer._full_group(new[index], rows[index].clip)
        rates = [FRAMEWORK.number("lr", group["lr"]) for group in new]
        self.actions.append(optimizer._rate_tensors.prepare_load(old, new))
        for before, after, rate in zip(old, new, rates, strict=True):
            is_kept = isinstance(after["lr"], torch.Tensor) and after["lr"] is before["lr"]
            if is_kept and self._rates.setdefault(id(after["lr"]), rate) != rate:
                raise ValueError(
                    f"members share an lr tensor, but not a rate in the file. {REMEDY}"
                )
            self.actions.append(partial(before.update, after))
        return request._replace(groups=rows)

    @override
    def foreign_groups(self, member: Any, groups: list[Plain], restores: bool) -> list[Plain]:
        """Some keep state in their groups. A setting is what a constructor or scheduler sets."""
        if restores:
            return groups
        constructors = (kind.__init__ for kind in type(member).__mro__)  # type: ignore[misc]
        kept = set(_OF_SCHEDULERS).union(*(inspect.signature(c).parameters for c in constructors))
        return [{k: v for k, v in group.items() if k not in kept} for group in groups]

    @override
    def added_state(self, optimizer: TorchOptimizer) -> dict[int, Plain]:
        by_param, params = {}, set(map(id, optimizer._request().params))
        for key, entry in optimizer.state.items():
            added = foreign(optimizer._update_rule, entry)
            if isinstance(added, Mapping) and id(key) in params:
                by_param[id(key)] = dict(added)
            elif not isinstance(added, Mapping) or added:
                raise unsavable(optimizer, f"state[{key!r:.40}]", "which is no parameter's dict")
        return by_param

    @override
    def prepare_added_state(
        self, optimizer: TorchOptimizer, by_param: Mapping[int, Plain]
    ) -> Action:
        params, own = optimizer._request().params, optimizer._update_rule.record_keys
        added = [(param, beside(param, by_param.get(id(param), {}))) for param in params]

        def replace() -> None:
            for param, new in added:
                old = optimizer.state.get(param, {})
                if isinstance(old, Mapping) and (new or old.keys() - own):
                    optimizer.state[param] = {k: old[k] for k in old if k in own} | new

        return replace


def _refuse_difference(request: Request, at: Mapping[int, SavedGroup], a: int, b: int) -> None:
    """Refuses two parameters of one group, for which a scheduler has other rates in store."""
    for key in _OF_SCHEDULERS:
        if (one := at[a].own.get(key)) != (other := at[b].own.get(key)):
            raise ValueError(
                f"{request.name(a)} and {request.name(b)} are in one group, but their {key} is "
                f"{one} and {other} in the file. {REMEDY}"
            )
