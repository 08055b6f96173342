"""Writes a checkpoint file, a piece at a time."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from twinstep.core import atomic
from twinstep.core.checkpoint import foreign, masters, tensor_file
from twinstep.core.checkpoint.contents import TALLY, VERSION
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
from twinstep.core.checkpoint.tensor_file import Source
from twinstep.core.combined import Combination
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.memory.deferred import Deferred
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.protocol import LossScaler
from twinstep.core.step.rules import UNNAMED_RULE

_PIECE = 1 << 20  # elements that are on the host at a time


def _pieces(fw: Framework, tensor: Tensor) -> Iterator[np.ndarray]:
    shape = list(tensor.shape)
    if math.prod(shape) <= _PIECE:
        yield fw.to_numpy(tensor)
    elif shape[0] == 1:
        yield from _pieces(fw, tensor[0])
    else:
        rows = max(1, _PIECE // math.prod(shape[1:]))
        for row in range(0, shape[0], rows):
            yield from _pieces(fw, tensor[row : min(row + rows, shape[0])])


def _deferred_pieces(fw: Framework, array: Deferred) -> Iterator[np.ndarray]:
    yield from _pieces(fw, array.read())


def _source(fw: Framework, tensor: Tensor | Deferred) -> Source:
    if isinstance(tensor, Deferred):
        return Source(tensor.dtype, tensor.shape, _deferred_pieces(fw, tensor))
    return Source(fw.dtype(tensor), tuple(tensor.shape), _pieces(fw, tensor))


def _add_state(
    fw: Framework,
    model: Model,
    optimizer: FusedOptimizer,
    tensors: dict[str, Source],
    joined: list[str],
) -> dict[str, Any]:
    """Adds one of ours to `tensors`, and its remainders' names to `joined`. Returns its extras."""
    records = optimizer._checkpoint_records()
    for key, position in positions_in(optimizer._request(), model).items():
        item = model[key][0]
        for part, tensor in records.get(position, {}).items():
            source = _source(fw, tensor)
            if part == "remainder":
                whole = map(masters.join, _pieces(fw, item.tensor), source.pieces)
                part, source = "master", Source("float32", source.shape, whole)
                joined.append(item.name)
            tensors[f"{part}/{item.name}"] = source
    return {
        "rule": optimizer._update_rule.name,
        "skipped_steps": int(optimizer.skipped_steps.item()),
        "seed": optimizer._options.seed,
    }


def _add_foreign(
    fw: Framework, model: Model, whole: Combination, member: Any, tensors: dict[str, Source]
) -> dict[str, Any]:
    by_param, groups = whole._foreign_state(member)
    for key, state in by_param.items():
        for part, tensor in foreign.parts_of(fw, member, state):
            tensors[f"{part}/{model[key][0].name}"] = _source(fw, tensor)
    return {"foreign": type(member).__name__, "groups": groups}


def _describe_optimizer(
    fw: Framework, model: Model, optimizer: FusedOptimizer, tensors: dict[str, Source]
) -> dict[str, Any]:
    """Adds its state to `tensors`, and returns the header's entry for it."""
    request, joined = optimizer._request(), list[str]()
    entry = _add_state(fw, model, optimizer, tensors, joined) | {"remainders": joined}
    if isinstance(optimizer, Combination):
        entry["members"] = [
            _add_state(fw, model, member, tensors, joined)
            if isinstance(member, FusedOptimizer)
            else _add_foreign(fw, model, optimizer, member, tensors)
            for member in optimizer.optimizers
        ]
    if (guards := optimizer._engine.saved_guards(request)) is not None:
        entry["guards"] = {
            "skipped_spikes": guards.skipped_spikes,
            "recent_norms": guards.recent_norms,
        }
        for key, position in positions_in(request, model).items() if guards.running_norms else ():
            for part, value in zip(TALLY, guards.running_norms[position], strict=True):
                tensors[f"{part}/{model[key][0].name}"] = Source("float64", (), [np.array(value)])
    if "members" in entry or "guards" in entry:
        return {"version": VERSION, **entry}
    if request.rule is UNNAMED_RULE:
        del entry["rule"]
    return {"version": 2 if "rule" in entry else 1, **entry}


def _describe(
    fw: Framework, model: Model, optimizer: FusedOptimizer | None, scaler: LossScaler | None
) -> tuple[dict[str, Source], dict[str, object]]:
    """The file's tensors, of which nothing has been read yet, and its header."""
    named = [item for names in model.values() for item in names]
    tensors = {f"model/{names[0].name}": _source(fw, names[0].tensor) for names in model.values()}
    about: dict[str, object] = {
        "version": 1,
        "framework": fw.name,
        "tied": {item.name: names[0].name for names in model.values() for item in names[1:]},
        "linear": [item.name for item in named if item.linear],
        "optional": [item.name for item in named if item.optional],
    }
    if optimizer is not None:
        about["optimizer"] = entry = _describe_optimizer(fw, model, optimizer, tensors)
        about["version"] = entry["version"]
    if scaler is not None:
        about["scaler"] = dataclasses.asdict(scaler._snapshot()) if scaler._enabled else None
    return tensors, about


def save(
    fw: Framework,
    path: FilePath,
    named_tensors: Callable[[], Sequence[Named]],
    optimizer: FusedOptimizer | None,
    scaler: LossScaler | None,
) -> None:
    """`named_tensors` is called here, so that all ranks learn of a model that one refuses."""
    fw.refuse_capture("save_checkpoint")
    atomic.settle()
    ranks = ranks_of(fw, optimizer)
    with ranks.jointly():
        check_scaler(fw, scaler)
        target = full_path(path)
        tensors, about = _describe(fw, by_tensor(fw, named_tensors()), optimizer, scaler)
        order = tensor_file.file_order(tensors)
    ranks.agree({f"tensor {i} of the file": (n, *tensors[n][:2]) for i, n in enumerate(order)})

    with fw.no_grad(), ranks.jointly():
        try:
            if ranks.rank == 0:
                tensor_file.write(target, tensors, {"twinstep": json.dumps(about)})
        finally:
            # The pieces are gathered as they are read, so all ranks read all, whatever happens.
            for name in order if ranks.size > 1 else ():
                collections.deque(tensors[name].pieces, maxlen=0)
