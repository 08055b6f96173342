"""Loads a checkpoint file: it checks and allocates everything, and then commits."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from twinstep.core import atomic
from twinstep.core.atomic import Action
from twinstep.core.checkpoint import masters
from twinstep.core.checkpoint.contents import Contents
from twinstep.core.checkpoint.match import Differences, Match, find_matches
from twinstep.core.checkpoint.model import (
    FilePath,
    Model,
    Named,
    by_tensor,
    check_scaler,
    full_path,
    positions_in,
    ranks_of,
)
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import is_expanded
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.protocol import LossScaler
from twinstep.core.step.rules import UpdateRule, check_rule
from twinstep.core.step.state import StateSpec

Arrays = dict[str, np.ndarray]  # of one parameter, by part


class Target(NamedTuple):
    """A framework's model. Its functions are called where all ranks learn of an error."""

    named_tensors: Callable[[], Sequence[Named]]
    assign: Callable[[Tensor, Tensor], None]
    further_actions: Callable[[], Iterable[Action]] = tuple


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
    arrays = {part: stored.array for part, stored in parts.items()}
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


def _tensor(fw: Framework, array: np.ndarray, flipped: bool) -> Tensor:
    """It shares the array's memory."""
    by_strides = flipped and array.ndim == 2 and array.size > 0
    tensor = fw.from_numpy(np.asarray(array.T if flipped and not by_strides else array))
    return fw.permute(tensor, (1, 0)) if by_strides else tensor


def _prepare_optimizer(
    fw: Framework,
    file: Contents,
    model: Model,
    matches: dict[int, Match],
    optimizer: FusedOptimizer,
    weights: dict[int, np.ndarray],
) -> Action:
    """It replaces those `weights` that this optimizer derives differently from their masters."""
    if file.extras is None:
        raise ValueError(f"{file.path} was saved without an optimizer")
    request = optimizer._request()
    check_rule(request.rule, file.extras["rule"])
    positions, records = positions_in(request, model), {}
    request = request._replace(labels={p: repr(model[k][0].name) for k, p in positions.items()})
    state_request = optimizer._state_request(request)
    for key, match in matches.items():
        has_state = len(match.saved.parts) > 1
        if key not in positions:
            if has_state:
                raise ValueError(
                    f"{match.item.name!r} has optimizer state, but is not in this optimizer"
                )
        elif has_state or fw.dtype(match.item.tensor) == "float32":
            spec = state_request.wanted(fw, positions[key]).spec
            arrays = _arrays_for_optimizer(match, request.rule, spec)
            weights[key] = arrays.pop("model")
            if arrays:
                records[positions[key]] = {
                    part: _tensor(fw, array, match.flipped) for part, array in arrays.items()
                }
    return optimizer._prepare_load(request, records, file.extras)


def _write_of(fw: Framework, match: Match, array: np.ndarray) -> tuple[Tensor, Tensor]:
    """The target and the source. An expanded target is written once along its repeated axes."""
    target = match.item.tensor.detach()
    if not is_expanded(fw, target):
        return target, _tensor(fw, array, match.flipped)
    array = array.T if match.flipped else array
    once = tuple(slice(None) if stride else slice(0, 1) for stride in fw.strides(target))
    if np.broadcast_to(array[once], array.shape).tobytes() != array.tobytes():
        raise ValueError(
            f"{match.item.name!r} is expanded in the model, so it cannot hold the file's values"
        )
    return target[once], fw.from_numpy(array[once].copy())


def _check_room(fw: Framework, writes: list[tuple[Tensor, Tensor]]) -> None:
    """A copy between layouts or devices takes memory for a moment. Its lack must show now."""
    largest: dict[Device, int] = {}
    for target, source in writes:
        strided = not (fw.is_contiguous(target) and fw.is_contiguous(source))
        for device in {fw.device(target), fw.host} if strided else {fw.device(target)} - {fw.host}:
            size = fw.numel(target) * max(target.element_size(), 4)  # Its moments are float32.
            largest[device] = max(largest.get(device, 0), size)
    for device, size in largest.items():
        fw.empty([size], "uint8", device)


def _identity(file: Contents) -> dict[str, object]:
    """What tells apart the files of one run, without reading their weights."""
    steps = sorted((n, int(p["step"].array)) for n, p in file.parts.items() if "step" in p)
    return {
        "the checkpoint's last step": max((step for _, step in steps), default=0),
        "the hash of the checkpoint's steps": hashlib.sha256(ascii(steps).encode()).hexdigest(),
        "the checkpoint's seed and skips": file.extras,
        "the checkpoint's scaler": file.scaler,
    }


def load(
    fw: Framework,
    path: FilePath,
    target: Target,
    optimizer: FusedOptimizer | None,
    scaler: LossScaler | None,
    differences: Differences,
) -> None:
    fw.refuse_capture("load_checkpoint")
    ranks = ranks_of(fw, optimizer)
    with ranks.jointly():
        check_scaler(fw, scaler)
        model, file = by_tensor(fw, target.named_tensors()), Contents(full_path(path))
        matches = find_matches(fw, file, model, differences, with_state=optimizer is not None)
    ranks.agree(_identity(file))

    with ranks.jointly():
        weights = {key: match.saved.parts["model"].array for key, match in matches.items()}
        actions = list(target.further_actions())
        if scaler is not None and scaler._enabled:
            if file.scaler is None:
                how = "with a disabled" if file.has_scaler else "without a"
                raise ValueError(f"{file.path} was saved {how} scaler")
            actions += scaler._prepare_restore(file.scaler)
        if optimizer is not None:
            actions.append(_prepare_optimizer(fw, file, model, matches, optimizer, weights))
        writes = [_write_of(fw, matches[k], array) for k, array in weights.items() if array.size]
        _check_room(fw, writes)
    atomic.commit(*(partial(target.assign, *write) for write in writes), *actions)
