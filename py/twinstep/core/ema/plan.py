"""Keeps an average for each of a model's tensors, whatever a program does to the model."""

from collections.abc import Mapping
from typing import Any

from twinstep import _core
from twinstep._core import CHECKS, all_hold, contents
from twinstep.core.ema.counts import Counts, new_state
from twinstep.core.ema.sources import (
    AverageCall,
    Source,
    calls_for,
    masters_of,
    members_of,
    source_of,
)
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import identity, is_expanded, memory_order
from twinstep.core.framework.tensors import Tensor
from twinstep.core.notices import warn
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.step.watch import Watch

_DTYPES = {*_core.FLOAT_DTYPES, "int64", "int32", "int16", "int8", "uint8", "bool"}


def averaged_tensors(fw: Framework, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the later names of a tied tensor, and constants that the operator cannot read."""
    found, seen = {}, set[object]()
    for name, tensor in named.items():
        local = fw.local(tensor)
        if not (fw.all_dense([local]) and fw.dtype(local) in _DTYPES) or is_expanded(fw, local):
            if fw.is_trained(tensor):
                raise TypeError(f"{name!r} cannot be averaged: it is no dense, real tensor")
            continue
        fw.check_device(fw.device(local))
        key = identity(fw, local) if fw.numel(local) and local is tensor else id(tensor)
        if key not in seen:
            seen.add(key)
            found[name] = tensor
    return found


class AveragePlan:
    """The model's tensors as they were last read, with their averages and the operator's calls."""

    def __init__(
        self,
        fw: Framework,
        named: Mapping[str, Tensor],
        containers: list[Any],
        optimizer: FusedOptimizer | None,
        old: Mapping[str, Tensor],
        counts: Counts,
    ) -> None:
        """`containers` are the dicts that hold the tensors, and `old` has the averages so far."""
        fw.refuse_capture("an update() whose tensors differ from the last eager one's")
        self._fw, self._counts, self._optimizer = fw, counts, optimizer
        tensors = averaged_tensors(fw, named)
        self.sources = {name: source_of(fw, tensor, optimizer) for name, tensor in tensors.items()}
        masters = masters_of(fw, self.sources, optimizer)
        self.averages, new = dict[str, Tensor](), dict[str, Source]()
        for name, source in self.sources.items():
            kept = self._carried_over(name, source, old.get(name))
            self.averages[name] = self._zeros(source) if kept is None else kept
            new |= {name: source} if kept is None else {}
        self.copy_weights(calls_for(fw, new, self.averages, masters))
        self.calls: list[AverageCall] = calls_for(fw, self.sources, self.averages, masters)
        counts.place([call.device for call in self.calls] or [fw.host])
        # With these arguments a call checks its tensors, and is then left out.
        self.rehearsals = [
            (call, (new_state(fw, device), None, fw.full(1, _core.OVERFLOW, "int64", device), None))
            for call in self.calls[1:]
            for device in [call.device]
        ]

        watch = Watch()
        watch.checks.append((CHECKS["contents"], containers, None, contents(containers)))
        if fw.has_ranks():
            watch.attribute(list(tensors.values()), "_local_tensor")
        watch.local_parts(fw, list(tensors.values()))
        self._checks, self._marks = watch.checks, self._read_marks()

    def copy_weights(self, calls: list[AverageCall]) -> None:
        """A first update is a copy, so this makes one on a state of its own."""
        fw = self._fw
        for call in calls:
            fw.run("average", *call.arguments((new_state(fw, call.device), None, None, None), 0))

    def _read_marks(self) -> object:
        optimizer = self._optimizer
        shards = None if optimizer is None else optimizer._shards
        states = [member._engine.state.marks() for member in members_of(optimizer)]
        return states, shards and len(shards.sharded_parameters())

    def holds(self) -> bool:
        """The operator notices the other changes, such as a weight that has moved."""
        return all_hold(self._checks) and self._marks == self._read_marks()

    def _zeros(self, source: Source) -> Tensor:
        fw, weight = self._fw, source.weight
        dtype = source.average_dtype(fw)
        return fw.filled(weight.shape, 0, dtype, fw.device(weight), source.order or ())

    def _carried_over(self, name: str, source: Source, old: Tensor | None) -> Tensor | None:
        """Returns an average with the values of the old one, or None if that does not fit."""
        fw, weight = self._fw, source.weight
        if old is None:
            return None
        values = old
        if source.fragment is not None and tuple(old.shape) == tuple(source.tensor.shape):
            is_all = tuple(old.shape) == tuple(weight.shape)
            values = old if is_all else source.fragment.cut(old)
        if tuple(values.shape) != tuple(weight.shape):
            if fw.is_trained(source.tensor) and self._counts.read().updates:
                warn(f"{name!r} has changed its shape, so its average starts again")
            return None
        order = memory_order(fw, old) if fw.ops_see_strides else None
        wanted = source.average_dtype(fw), fw.device(weight), source.order
        if values is old and (fw.dtype(old), fw.device(old), order) == wanted:
            return old
        average = self._zeros(source)
        if fw.numel(average):
            fw.assign(average, values)
        return average
