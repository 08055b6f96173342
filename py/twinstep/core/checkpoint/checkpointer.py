"""save_checkpoint and load_checkpoint, but for how each framework names a model's tensors."""

import collections
import errno
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from twinstep.core import atomic, checks
from twinstep.core.checkpoint import averages, matrices, tensor_file
from twinstep.core.checkpoint.contents import AVERAGE, Contents
from twinstep.core.checkpoint.describe import describe
from twinstep.core.checkpoint.match import (
    Differences,
    Match,
    Rename,
    Reshape,
    Transpose,
    find_matches,
)
from twinstep.core.checkpoint.model import Named, by_tensor
from twinstep.core.checkpoint.routes import Parts
from twinstep.core.checkpoint.settings import Settings
from twinstep.core.checkpoint.state import StateLoad, as_tensor
from twinstep.core.ema.average import Average
from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Alone, Ranks
from twinstep.core.framework.strides import is_expanded
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.notices import warn
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.protocol import LossScaler

FilePath = str | os.PathLike[str]
Module = TypeVar("Module")  # the framework's base class of models


class Checkpointer(ABC, Generic[Module]):
    """Saves and loads one framework's models. Each package exports the two public methods."""

    def __init__(self, fw: Framework, settings: Callable[[], Settings]) -> None:
        self._fw, self._new_settings = fw, settings

    @abstractmethod
    def _named_tensors(self, model: Module) -> Sequence[Named]:
        """Returns the model's weights and buffers, once under each of their names."""

    def _assign(self, target: Tensor, source: Tensor) -> None:
        self._fw.assign(target, source)

    def _after_load(self, model: Module) -> list[atomic.Action]:
        """Returns the actions that tell layers that their tensors have been written."""
        return []

    def save_checkpoint(
        self, path: FilePath, model: Module, optimizer: Any, scaler: Any = None, *, ema: Any = None
    ) -> None:
        """Writes weights, buffers and the optimizer's and scaler's state and settings to a file.

        An existing file is replaced only once the new one is whole. `optimizer` may be None.
        """
        fw = self._fw
        fw.refuse_capture("save_checkpoint")
        atomic.settle()
        ranks = _ranks_of(fw, optimizer, ema)
        with ranks.jointly():
            _check_scaler(fw, scaler)
            target, named = _full_path(path), by_tensor(fw, self._named_tensors(model))
            tensors, about = describe(fw, named, optimizer, scaler, self._new_settings())
            if layouts := matrices.describe(fw, named, optimizer):
                about["matrices"] = layouts
            if ema is not None:
                about["ema"] = averages.add(fw, named, ema, tensors)
            order = tensor_file.file_order(tensors)
        ranks.agree({f"tensor {i} of the file": (n, *tensors[n][:2]) for i, n in enumerate(order)})

        with fw.no_grad(), ranks.jointly():
            try:
                if ranks.rank == 0:
                    tensor_file.write(target, tensors, {"twinstep": json.dumps(about)}, Contents)
            finally:
                # Pieces are gathered as they are read, so all ranks read all, whatever happens.
                for name in order if ranks.size > 1 else ():
                    collections.deque(tensors[name].pieces, maxlen=0)

    def load_checkpoint(
        self,
        path: FilePath,
        model: Module,
        optimizer: Any,
        scaler: Any = None,
        *,
        ema: Any = None,
        settings: bool = True,
        rename: Rename = None,
        transpose: Transpose = None,
        split: Parts = None,
        merge: Parts = None,
        reshape: Reshape = None,
    ) -> None:
        """Loads a file from either framework. If anything does not fit, nothing changes.

        The model is written in place, and state is rearranged as its weight is.
        """
        fw, differences = self._fw, Differences(rename, transpose, split, merge, reshape)
        fw.refuse_capture("load_checkpoint")
        is_ema_forgotten, ema = ema is None, None if ema is False else ema
        ranks = _ranks_of(fw, optimizer, ema)
        with ranks.jointly():
            _check_scaler(fw, scaler)
            named, file = by_tensor(fw, self._named_tensors(model)), Contents(_full_path(path))
            settings, identity = checks.flag("settings", settings), _identity(file)
            owners = {"model": model, AVERAGE: ema}
            matches = find_matches(
                fw, file, named, differences, lambda part: owners.get(part, optimizer) is not None
            )
        ranks.agree(identity | {"settings=": settings})

        with ranks.jointly():
            weights = {key: match.saved.parts["model"].array for key, match in matches.items()}
            actions = self._after_load(model)
            if scaler is not None and scaler._enabled:
                if file.scaler is None:
                    how = "with a disabled" if file.has_scaler else "without a"
                    raise ValueError(f"{file.path} was saved {how} scaler")
                actions += scaler._prepare_restore(file.scaler)
            state = StateLoad(fw, file, named, matches, self._new_settings(), settings)
            if optimizer is not None:
                actions += state.prepare(optimizer)
            if ema is not None:
                actions += averages.prepare_load(fw, file, named, matches, ema, settings)
            elif is_ema_forgotten and file.ema is not None:
                warn(
                    f"{file.path} has an average of the weights, which is not loaded. Pass your "
                    "WeightEMA as ema=, or ema=False to leave the average out."
                )
            weights |= state.weights
            writes = [_write_of(fw, matches[k], new) for k, new in weights.items() if new.size]
            _check_room(fw, writes)
            state.load_foreign(optimizer)
        atomic.commit(*(partial(self._assign, *write) for write in writes), *actions)


def _full_path(path: FilePath) -> Path:
    """Refuses the name of a folder, whose last slash `Path` would drop."""
    text = os.fsdecode(path)
    if os.path.basename(text) in ("", ".", ".."):
        raise IsADirectoryError(
            errno.EISDIR, "A checkpoint is one file, but this names a folder", text
        )
    return Path(os.path.expanduser(text))


def _ranks_of(fw: Framework, optimizer: FusedOptimizer | None, ema: Average | None) -> Ranks:
    """Returns the ranks that save and load together."""
    if ema is not None:
        if not (isinstance(ema, Average) and ema._fw is fw):
            raise TypeError(f"ema must be a twinstep.{fw.name}.WeightEMA, got {type(ema).__name__}")
        ema._refuse_if_lent("a checkpoint with ema=")
        optimizer = ema._optimizer if optimizer is None else optimizer
    if optimizer is None:
        return Alone(fw)
    if not (isinstance(optimizer, FusedOptimizer) and optimizer._fw is fw):
        raise TypeError(
            f"optimizer must be a twinstep.{fw.name} optimizer, got {type(optimizer).__name__}; "
            "ours load a stock optimizer's state_dict()"
        )
    optimizer._engine.check_allowed("a checkpoint with the optimizer")
    return optimizer._checkpoint_ranks()


def _check_scaler(fw: Framework, scaler: LossScaler | None) -> None:
    if scaler is not None and not (isinstance(scaler, LossScaler) and scaler._fw is fw):
        raise TypeError(
            f"scaler must be a twinstep.{fw.name}.GradScaler, got {type(scaler).__name__}"
        )


def _write_of(fw: Framework, match: Match, array: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns a copy's target and source. An expanded target's repeated axes are written once."""
    target = match.item.tensor.detach()
    if not is_expanded(fw, target):
        return target, as_tensor(fw, array, match.flipped)
    array = array.T if match.flipped else array
    once = tuple(slice(None) if stride else slice(0, 1) for stride in fw.strides(target))
    if np.broadcast_to(array[once], array.shape).tobytes() != array.tobytes():
        raise ValueError(
            f"{match.item.name!r} is expanded in the model, so it cannot hold the file's values"
        )
    return target[once], fw.from_numpy(array[once].copy())


def _check_room(fw: Framework, writes: list[tuple[Tensor, Tensor]]) -> None:
    """Raises now if there is no memory for the copies between layouts or devices."""
    largest: dict[Device, int] = {}
    for target, source in writes:
        strided = not (fw.is_contiguous(target) and fw.is_contiguous(source))
        for device in {fw.device(target), fw.host} if strided else {fw.device(target)} - {fw.host}:
            size = fw.numel(target) * target.element_size()
            largest[device] = max(largest.get(device, 0), size)
    for device, size in largest.items():
        fw.empty([size], "uint8", device)


def _identity(file: Contents) -> dict[str, object]:
    """Verifies the file, and returns what tells it from the others of its run."""
    steps = (int(parts["step"].array) for parts in file.parts.values() if "step" in parts)
    return {
        "the checkpoint's last step": max(steps, default=0),
        "the checkpoint's checksum": file.verify(),
    }
