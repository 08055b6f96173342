"""Turns what a file has for a model's tensors into the state of an optimizer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from twinstep.core.atomic import Action
from twinstep.core.checkpoint import foreign, masters
from twinstep.core.checkpoint.contents import FOREIGN, TALLY, Contents
from twinstep.core.checkpoint.match import Match
from twinstep.core.checkpoint.model import Model, positions_in
from twinstep.core.combined import Combination
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.step.rules import UpdateRule, check_rule
from twinstep.core.step.state import StateSpec

Arrays = dict[str, np.ndarray]  # of one parameter, by part


def _with_narrow_weight(arrays: Arrays, spec: StateSpec) -> Arrays:
    """For a float32 weight that travels between ranks in `spec.dtype`, and so needs a master."""
    weight = arrays["model"]
    if (master := arrays.get("master")) is not None:
        current = masters.is_current(weight, master)
        return arrays | {"model": np.where(current, masters.rounded(master, spec.dtype), weight)}
    if "step" not in arrays:
        zeros = np.zeros(weight.shape, np.float32)
        arrays = {"step": np.zeros((), np.int64)} | dict.fromkeys(spec.arrays, zeros)
    return arrays | {"model": masters.rounded(weight, spec.dtype), "master": weight}


def _arrays_for_optimizer(match: Match, rule: UpdateRule, spec: StateSpec) -> Arrays:
    """The weight and its state, with the master in the form that this optimizer keeps."""
    parts = match.saved.parts
    arrays = {part: stored.array for part, stored in parts.items() if part not in TALLY}
    if strangers := arrays.keys() - {"model", *rule.record_keys}:
        raise ValueError(
            f"{match.item.name!r} has {min(strangers)!r} in the file, which {rule.title} lacks"
        )
    if spec.arrays and not arrays.keys().isdisjoint(rule.arrays[len(spec.arrays) :]):
        raise ValueError(
            f"{match.item.name!r} was trained with {rule.option}, and this optimizer has it off"
        )
    saved_mode = "remainder" if match.saved.has_remainder else "full"
    if parts["model"].dtype == "float32":
        if spec.dtype != "float32":
            return _with_narrow_weight(arrays, spec)
        if (master := arrays.pop("master", None)) is not None:
            weight = arrays["model"]
            arrays["model"] = np.where(masters.is_current(weight, master), master, weight)
    elif "master" in arrays and {saved_mode, spec.master} in ({"remainder"}, {"full", "remainder"}):
        weight, kept = masters.convert(
            arrays["model"], arrays.pop("master"), saved_mode, spec.master
        )
        arrays |= {"model": weight, **kept}
    return arrays


def tensor_of(fw: Framework, array: np.ndarray, flipped: bool) -> Tensor:
    """It shares the array's memory."""
    by_strides = flipped and array.ndim == 2 and array.size > 0
    tensor = fw.from_numpy(np.asarray(array.T if flipped and not by_strides else array))
    return fw.permute(tensor, (1, 0)) if by_strides else tensor


def _state_parts(match: Match) -> set[str]:
    return match.saved.parts.keys() - {"model", *TALLY}


class StateLoad:
    """Checks and allocates all that one load gives to an optimizer."""

    def __init__(
        self, fw: Framework, file: Contents, model: Model, matches: Mapping[int, Match]
    ) -> None:
        self._fw, self._file, self._model, self._matches = fw, file, model, matches
        # Those that the optimizer derives differently from their masters, by id of the tensor.
        self.weights: dict[int, np.ndarray] = {}
        self._foreign: list[tuple[Any, dict[str, Any]]] = []

    def prepare(self, optimizer: FusedOptimizer) -> list[Action]:
        file, request = self._file, optimizer._request()
        if file.extras is None:
            raise ValueError(f"{file.path} was saved without an optimizer")
        check_rule(request.rule, file.extras["rule"])
        positions, extras = positions_in(request, self._model), file.extras
        for key, match in self._matches.items():
            if key not in positions and _state_parts(match):
                raise ValueError(
                    f"{match.item.name!r} has optimizer state, but is not in this optimizer"
                )
        if "guards" in extras:
            running = [self._tally(id(param)) for param in request.params]
            extras = extras | {"guards": extras["guards"] | {"running_norms": running}}
        if not isinstance(optimizer, Combination):
            return [self._prepare_ours(optimizer, extras)]
        return [optimizer._prepare_load(request, {}, extras), *self._prepare_members(optimizer)]

    def load_foreign(self, optimizer: FusedOptimizer | None) -> None:
        """Comes last before the commit, since foreign members cannot check without loading."""
        if isinstance(optimizer, Combination):
            optimizer._load_foreign(self._foreign)

    def _tally(self, key: int) -> list[float]:
        parts = self._matches[key].saved.parts if key in self._matches else {}
        return [float(parts[part].array) if part in parts else 0.0 for part in TALLY]

    def _matches_of(self, params: Iterable[Tensor]) -> dict[int, Match]:
        return {id(p): self._matches[id(p)] for p in params if id(p) in self._matches}

    def _prepare_ours(self, optimizer: FusedOptimizer, extras: Mapping[str, Any]) -> Action:
        fw, request, records = self._fw, optimizer._request(), {}
        positions = positions_in(request, self._model)
        labels = {position: repr(self._model[key][0].name) for key, position in positions.items()}
        request = request._replace(labels=labels)
        state_request = optimizer._state_request(request)
        for key, match in self._matches_of(request.params).items():
            if _state_parts(match) or fw.dtype(match.item.tensor) == "float32":
                spec = state_request.wanted(fw, positions[key]).spec
                arrays = _arrays_for_optimizer(match, request.rule, spec)
                self.weights[key] = arrays.pop("model")
                if arrays:
                    records[positions[key]] = {
                        part: tensor_of(fw, array, match.flipped) for part, array in arrays.items()
                    }
        return optimizer._prepare_load(request, records, extras)

    def _prepare_members(self, optimizer: Combination) -> list[Action]:
        def kind(member: Any) -> str:
            is_ours = isinstance(member, FusedOptimizer)
            return member._update_rule.name if is_ours else type(member).__name__

        file, actions = self._file, []
        saved = [entry.get("foreign") or entry["rule"] for entry in file.members]
        if saved != (own := list(map(kind, optimizer.optimizers))):
            raise ValueError(f"{file.path} is for the members {saved}, but these are {own}")
        for member, entry in zip(optimizer.optimizers, file.members, strict=True):
            if isinstance(member, FusedOptimizer):
                actions.append(self._prepare_ours(member, entry))
                continue
            by_param = {}
            for key, match in self._matches_of(optimizer._parameters_of(member)).items():
                parts = _state_parts(match)
                is_moved = match.flipped or file.framework != self._fw.name
                if parts and (is_moved or not all(part.startswith(FOREIGN) for part in parts)):
                    raise ValueError(
                        f"the file's state of {match.item.name!r} does not suit {kind(member)}, "
                        "whose own state loads only in its framework and in its orientation"
                    )
                by_param[key] = foreign.state_of(self._fw, match.saved.parts)
            state_dict = optimizer._foreign_state_dict(member, (by_param, entry["groups"]))
            self._foreign.append((member, state_dict))
        return actions
