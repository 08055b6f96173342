"""Loads a checkpoint file: it checks and allocates everything, and then commits."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from twinstep.core import atomic
from twinstep.core.atomic import Action
from twinstep.core.checkpoint.contents import Contents
from twinstep.core.checkpoint.match import Differences, Match, find_matches
from twinstep.core.checkpoint.model import (
    FilePath,
    Named,
    by_tensor,
    check_scaler,
    full_path,
    ranks_of,
)
from twinstep.core.checkpoint.state import StateLoad, tensor_of
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import is_expanded
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.protocol import LossScaler


class Target(NamedTuple):
    """A framework's model. Its functions are called where all ranks learn of an error."""

    named_tensors: Callable[[], Sequence[Named]]
    assign: Callable[[Tensor, Tensor], None]
    further_actions: Callable[[], Iterable[Action]] = tuple


def _write_of(fw: Framework, match: Match, array: np.ndarray) -> tuple[Tensor, Tensor]:
    """The target and the source. An expanded target is written once along its repeated axes."""
    target = match.item.tensor.detach()
    if not is_expanded(fw, target):
        return target, tensor_of(fw, array, match.flipped)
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
        state = StateLoad(fw, file, model, matches)
        if optimizer is not None:
            actions += state.prepare(optimizer)
        weights |= state.weights
        writes = [_write_of(fw, matches[k], array) for k, array in weights.items() if array.size]
        _check_room(fw, writes)
        state.load_foreign(optimizer)
    atomic.commit(*(partial(target.assign, *write) for write in writes), *actions)
