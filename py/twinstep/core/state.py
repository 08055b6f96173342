"""Where step counts, moments and masters live.

Parameters that get their state at the same time share a few flat buffers, so that a step passes
those and not three more tensors per parameter. State that exists never moves, unless its parameter
changes dtype or device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core import checks
from twinstep.core.framework import Device, Framework, Tensor
from twinstep.core.layout import Order, identity, memory_order, shaped_view, start_of
from twinstep.core.options import Options

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_MASTER_ARRAYS = {"full": ("master", "float32"), "remainder": ("remainder", "int16")}

# One parameter's state by name: "step", MOMENTS, and "master" or "remainder".
Record = Mapping[str, Any]
RECORD_KEYS = frozenset(["step", *MOMENTS, "master", "remainder"])
Write = tuple[Tensor, Tensor | None]  # a view of the state, and its new values or None for zeros


class Scattered(NamedTuple):
    """A value of a Record that is still in shards on several ranks."""

    dtype: str
    shape: tuple[int, ...]
    gather: Callable[[], Tensor]  # collective


class Form(NamedTuple):
    """Everything that decides what state a parameter needs."""

    shape: tuple[int, ...]
    dtype: str
    device: Device
    master: str
    moment_dtype: str
    amsgrad: bool

    @classmethod
    def of(cls, fw: Framework, name: str, param: Tensor, options: Options, amsgrad: bool) -> "Form":
        if not fw.all_dense([param]):
            raise TypeError(f"{name} is sparse or spread over ranks; twinstep steps dense tensors")
        fw.check_float(name, param)
        dtype, device = fw.dtype(param), fw.device(param)
        fw.is_gpu(device)
        moments = "float64" if dtype == "float64" else options.moment_dtype
        return cls(tuple(param.shape), dtype, device, options.master_of(dtype), moments, amsgrad)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def padded(self) -> int:
        return -(-self.numel // _core.STATE_ALIGN) * _core.STATE_ALIGN

    @property
    def moments(self) -> tuple[str, ...]:
        return MOMENTS if self.amsgrad else MOMENTS[:2]


class Region(NamedTuple):
    buffer: Tensor
    offset: int


@dataclass(eq=False)
class Slot:
    """One parameter's state. Its arrays follow the memory order that the parameter had at first."""

    param: Tensor
    form: Form
    order: Order | None
    header: Region
    moments: Region
    master: Region | None
    views: dict[str, Tensor]  # a Record


class Wanted(NamedTuple):
    name: str
    param: Tensor
    form: Form
    weight: Tensor  # the parameter, or this rank's part of it


class StateStore:
    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.slots: dict[int, Slot] = {}  # by id of the parameter
        # Is told the `start_of` each view that a load is about to write.
        self.before_overwriting: Callable[[set[tuple[Device, int]]], None] = lambda starts: None

    def missing(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        return [w for w in wanted if (s := self.slots.get(id(w.param))) is None or s.form != w.form]

    def provide(self, wanted: Sequence[Wanted]) -> None:
        """Gives each parameter a slot of its form, and carries over the state that it had."""
        for name, param, form, _ in wanted:
            old = self.slots.get(id(param))
            if old is not None and old.form.shape != form.shape:
                raise ValueError(
                    f"{name} has shape {list(form.shape)}, but its optimizer state is for "
                    f"{list(old.form.shape)}"
                )
        missing = self.missing(wanted)
        for want, slot in zip(missing, self._allocate(missing), strict=True):
            old = self.slots.get(id(slot.param))
            self._write(self._writes(slot, want.weight, old.views if old else {}))
            self.slots[id(slot.param)] = slot

    def load(self, wanted: Sequence[Wanted], records: Mapping[int, Record]) -> None:
        """Copies the records in, in place. A parameter without one starts afresh.

        They are keyed by id of the parameter, and have been through `check_record`.
        """
        wanted = [w for w in wanted if id(w.param) in records or id(w.param) in self.slots]
        slots = {id(slot.param): slot for slot in self._allocate(self.missing(wanted))}
        slots = {id(w.param): slots.get(id(w.param)) or self.slots[id(w.param)] for w in wanted}
        writes = [
            write
            for _, param, _, weight in wanted
            for write in self._writes(slots[id(param)], weight, records.get(id(param), {}))
        ]
        self.before_overwriting({start_of(self._fw, view) for view, _ in writes})
        self._write(self._from_outside(writes))
        self.slots = slots

    def _allocate(self, wanted: Sequence[Wanted]) -> list[Slot]:
        fw = self._fw
        sizes: dict[tuple[Device, str], int] = defaultdict(int)
        places = []
        for _, _, form, _ in wanted:
            parts = [
                ("int64", _core.HEADER_WORDS),
                (form.moment_dtype, len(form.moments) * form.padded),
            ]
            if form.master in _MASTER_ARRAYS:
                parts.append((_MASTER_ARRAYS[form.master][1], form.padded))
            place = []
            for dtype, size in parts:
                place.append(((form.device, dtype), sizes[form.device, dtype]))
                sizes[form.device, dtype] += size
            places.append(place)
        buffers = {key: fw.full(max(size, 1), 0, key[1], key[0]) for key, size in sizes.items()}
        return [
            self._slot(want, [Region(buffers[key], offset) for key, offset in place])
            for want, place in zip(wanted, places, strict=True)
        ]

    def _slot(self, wanted: Wanted, regions: list[Region]) -> Slot:
        fw, form = self._fw, wanted.form
        # Random bits follow the index in memory, which must then be the logical one.
        rounds_at_random = form.master == "stochastic" or form.moment_dtype == "bfloat16"
        order = None if rounds_at_random else memory_order(fw, wanted.weight)

        def array(region: Region, index: int = 0) -> Tensor:
            offset = region.offset + index * form.padded
            return shaped_view(fw, region.buffer, offset, form.shape, order)

        header, moments, master = (*regions, None)[:3]
        assert header is not None and moments is not None
        views = {"step": fw.view(header.buffer, header.offset, [])}
        views |= {name: array(moments, index) for index, name in enumerate(form.moments)}
        if master is not None:
            views[_MASTER_ARRAYS[form.master][0]] = array(master)
        return Slot(wanted.param, form, order, header, moments, master, views)

    def _writes(self, slot: Slot, weight: Tensor, record: Record) -> Iterator[Write]:
        fw = self._fw
        # With its master, a weight that never had one stays what it is; so does v under amsgrad.
        defaults = {"master": weight, MOMENTS[2]: record.get(MOMENTS[1])}
        for name, view in slot.views.items():
            source = record.get(name, defaults.get(name))
            if fw.numel(view) and (source is None or identity(fw, source) != identity(fw, view)):
                yield view, source

    def _from_outside(self, writes: list[Write]) -> list[Write]:
        """Copies the sources that lie in our own buffers, as after a swap of two states."""
        fw = self._fw
        regions = (r for slot in self.slots.values() for r in (slot.moments, slot.master) if r)
        buffers = {id(region.buffer): region.buffer for region in regions}.values()
        spans = [(*start_of(fw, b), fw.numel(b) * b.element_size()) for b in buffers]

        def is_inside(source: Tensor) -> bool:
            device, address = start_of(fw, source)
            return any(d == device and 0 <= address - start < size for d, start, size in spans)

        return [(v, fw.copy(s) if s is not None and is_inside(s) else s) for v, s in writes]

    def _write(self, writes: Iterable[Write]) -> None:
        for view, source in writes:
            if source is None:
                self._fw.clear(view)
            else:
                self._fw.assign(view, source)


def check_record(fw: Framework, wanted: Wanted, record: Record) -> Record:
    """The record with its values as tensors, if it fits the parameter."""
    name, _, form, _ = wanted
    for key in ("step", *MOMENTS[:2]):
        if key not in record:
            raise ValueError(f"the state of {name} has no {key!r}; is it from an Adam optimizer?")
    if form.amsgrad and MOMENTS[2] not in record:
        raise ValueError(f"the state of {name} has no {MOMENTS[2]!r}, which amsgrad needs")
    for key, mode in (("remainder", "full"), ("master", "remainder")):
        if key in record and form.master == mode:
            raise ValueError(
                f"the state of {name} has a {key}, which this optimizer's master_weights does not "
                "use; save_checkpoint and load_checkpoint convert between the two"
            )

    step = checks.whole_number(f"the step of {name}", fw.number("step", record["step"]))
    checked = {"step": fw.from_numpy(np.array([step], np.int64)).reshape([])}
    for key in (*MOMENTS, "master", "remainder"):
        if key not in record:
            continue
        value, label = record[key], f"{key!r} of {name}"
        if isinstance(value, np.ndarray):
            value = fw.from_numpy(value.copy())
        elif fw.is_tensor(value):
            value = fw.local(fw.reduced(wanted.param, value))
        if not fw.is_tensor(value) or not fw.all_dense([value]):
            raise TypeError(f"{label} must be a dense tensor, got {type(value).__name__}")
        fw.is_gpu(fw.device(value))
        if tuple(value.shape) != form.shape:
            raise ValueError(f"{label} must have shape {list(form.shape)}, got {list(value.shape)}")
        if key != "remainder":
            fw.check_float(label, value)
        elif fw.dtype(value) != "int16":
            raise TypeError(f"{label} must be int16, got {fw.dtype(value)}")
        checked[key] = value
    return checked
