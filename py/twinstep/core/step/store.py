"""Where step counts, moments and masters live.

Parameters that get their state at the same time share a few flat buffers, so that a step passes
those and not three more tensors per parameter. State that exists never moves, unless its parameter
changes dtype or device.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinstep import _core
from twinstep.core.atomic import Action, commit
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import identity, memory_order, shaped_view, start_of
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.memory.deferred import Deferred, Stowed, memory_of, tensor_of
from twinstep.core.memory.offload import Offload
from twinstep.core.memory.packed import PackedMoments
from twinstep.core.step.rules import UpdateRule
from twinstep.core.step.state import ParamState, Record, Region, StateRequest

_MASTER_ARRAYS = {"full": ("master", "float32"), "remainder": ("remainder", "int16")}

Write = tuple[Tensor, Tensor | None]  # a view of the state, and its new values or None for zeros


class StateObserver:
    """Shows the state to programs, in the place where the framework's optimizers keep theirs."""

    def prepare(
        self, states: Sequence[ParamState], dropped: Sequence[Tensor], overwritten: Sequence[Tensor]
    ) -> Action:
        """Is told of a change before it happens: the states that will be new or loaded, the
        parameters that will lose theirs, and the views that will be written."""
        return lambda: None


class StateStore:
    """Holds each parameter's state, until the program deletes it or loads other state."""

    def __init__(self, fw: Framework, rule: UpdateRule) -> None:
        self._fw, self._rule = fw, rule
        self.by_param: dict[
            int, ParamState
        ] = {}  # by id of the parameter; replaced, and never edited
        self.observer = StateObserver()
        self.captured = False  # if so, a CUDA graph has the states' addresses, and they must stay
        self._has_loans = False
        self.offloads: set[Offload] = set()

    def missing(self, wanted: Sequence[StateRequest]) -> list[StateRequest]:
        return [
            w for w in wanted if (s := self.by_param.get(id(w.param))) is None or s.spec != w.spec
        ]

    def provide(self, wanted: Sequence[StateRequest]) -> None:
        """Gives each parameter the state that it needs, and carries over what it had."""
        held = [self.by_param.get(id(want.param)) for want in wanted]
        pairs = zip(wanted, held, strict=True)
        wanted = [want.keeping(self._rule, old.views) if old else want for want, old in pairs]
        records = {}
        for name, param, spec, _ in (missing := self.missing(wanted)):
            if old := self.by_param.get(id(param)):
                records[id(param)] = old.views
                if old.spec.shape != spec.shape:
                    raise ValueError(
                        f"{name} has shape {list(spec.shape)}, but its optimizer state is for "
                        f"{list(old.spec.shape)}"
                    )
        if missing:
            self._fw.refuse_capture("creating optimizer state (run one eager step first)")
            commit(self.prepare_load(missing, records))

    def prepare_load(
        self,
        wanted: Sequence[StateRequest],
        records: Mapping[int, Record],
        dropped: Sequence[Tensor] = (),
    ) -> Action:
        """Allocates what is needed, and returns the action that copies the records in, in place.

        The records are keyed by id of the parameter, and have been through `check_record`. A
        wanted parameter without one starts afresh. The `dropped` ones lose their state.
        """
        fw, by_param, writes = self._fw, self.by_param, list[Write]()
        missing = self.missing(wanted)
        if records or len(missing) < len(wanted):
            self.wait_for_offloaded()
        fresh = {id(held.param): held for held in self._allocate(missing)}
        loaded = {id(w.param): fresh.get(id(w.param)) or by_param[id(w.param)] for w in wanted}
        for _, param, _, weight in wanted:
            own = self._writes(loaded[id(param)], weight, records.get(id(param), {}))
            if id(param) in fresh:  # which no one can see yet, and which holds zeros
                self._write([write for write in own if write[1] is not None])
            else:
                writes += own
        show = self.observer.prepare([*loaded.values()], dropped, [view for view, _ in writes])
        with fw.no_grad():
            writes = self._from_outside(writes) if writes else []
        gone, written = set(map(id, dropped)), {id(view) for view, _ in writes}
        all_packed = (held.packed for held in loaded.values() if held.packed is not None)
        repacked = [packed for packed in all_packed if id(packed.memory) in written]

        def load() -> None:
            self._write(writes)
            for packed in repacked:
                packed.loan = None
            kept = (
                {k: s for k, s in self.by_param.items() if k not in gone} if gone else self.by_param
            )
            self.by_param = kept | loaded
            show()

        return load

    def wait_for_offloaded(self) -> None:
        """Comes before the host touches offloaded state, which the last step may still be using."""
        for offload in self.offloads:
            offload.wait()

    def lend(self, array: Tensor | Deferred) -> Tensor:
        """Returns a tensor for a state dict, which a program may read or write until the next step.

        A replayed graph steps without our knowledge, so after a capture a packed array is a copy.
        """
        if not isinstance(array, Stowed) or array.lend is None:
            return tensor_of(array)
        if self.captured:
            return self._fw.convert(array.read(), None, self._fw.host)
        self._has_loans = True
        return array.lend()

    def take_back(self) -> None:
        """Comes before each step that follows a `lend`."""
        for held in self.by_param.values() if self._has_loans else ():
            if held.packed is not None:
                held.packed.take_back()
        self._has_loans = False

    def hand_over(self, heirs: Mapping[int, Tensor]) -> None:
        """Gives the state of the parameter with each of these ids to another parameter."""
        by_param = [
            replace(s, param=heirs[k]) if k in heirs else s for k, s in self.by_param.items()
        ]
        self.by_param = {id(held.param): held for held in by_param}

    def forget_buffer(self, buffer_id: int) -> None:
        """Drops the states that have moments or masters in the buffer with this id."""
        self.by_param = {
            key: held
            for key, held in self.by_param.items()
            if not any(r and id(r.buffer) == buffer_id for r in (held.moments, held.master))
        }

    def _allocate(self, wanted: Sequence[StateRequest]) -> list[ParamState]:
        """Masters get a buffer apart from the moments, so that either can be freed alone."""
        fw = self._fw
        sizes: dict[tuple[int, str, Device, Offload | None], int] = defaultdict(int)
        places = []
        for _, _, spec, _ in wanted:
            parts = [("int64", _core.HEADER_WORDS), spec.moment_storage]
            if spec.master in _MASTER_ARRAYS:
                parts.append((_MASTER_ARRAYS[spec.master][1], spec.padded))
            place = []
            for part, (dtype, size) in enumerate(parts):
                # An empty tensor keeps no buffer alive, and its step count must not go with one.
                offload = spec.offload if part and size else None
                key = part if size else -part, dtype, spec.device, offload
                place.append((key, sizes[key]))
                sizes[key] += size
            places.append(place)

        def zeros(size: int, dtype: str, device: Device, offload: Offload | None) -> Tensor:
            return offload.zeros(size, dtype) if offload else fw.full(size, 0, dtype, device)

        self.offloads |= {offload for *_, offload in sizes if offload}
        buffers = {key: zeros(max(size, 1), *key[1:]) for key, size in sizes.items()}
        return [
            self._new_state(want, [Region(buffers[key], offset) for key, offset in place])
            for want, place in zip(wanted, places, strict=True)
        ]

    def _new_state(self, wanted: StateRequest, regions: list[Region]) -> ParamState:
        fw, spec = self._fw, wanted.spec
        # Random bits follow the index in memory, which must then be the logical one.
        rounds_at_random = spec.master == "stochastic" or spec.moment_dtype in ("bfloat16", "int8")
        order = None if rounds_at_random else memory_order(fw, wanted.weight)

        def array(region: Region, index: int = 0) -> Tensor | Stowed:
            offset = region.offset + index * spec.padded
            view = shaped_view(fw, region.buffer, offset, spec.shape, order)
            return spec.offload.stowed(view) if spec.offload and spec.numel else view

        header, moments, master = (*regions, None)[:3]
        assert header is not None and moments is not None
        views: dict[str, Any] = {"step": fw.view(header.buffer, header.offset, [])}
        packed, (_, size) = None, spec.moment_storage
        if spec.moment_dtype != "int8":
            views |= {name: array(moments, index) for index, name in enumerate(spec.arrays)}
        elif size:
            memory = fw.view(moments.buffer, moments.offset, [size])
            packed = PackedMoments(
                fw, self._rule.code, spec.arrays, spec.shape, memory, spec.offload
            )
            views |= {name: packed.stowed(name) for name in spec.arrays}
        else:
            views |= {name: fw.empty(spec.shape, "bfloat16", spec.device) for name in spec.arrays}
        if master is not None:
            views[_MASTER_ARRAYS[spec.master][0]] = array(master)
        return ParamState(wanted.param, spec, order, header, moments, master, views, packed)

    def _writes(self, held: ParamState, weight: Tensor, record: Record) -> Iterator[Write]:
        fw = self._fw
        # With its master, a weight that never had one stays what it is.
        defaults = {name: record.get(other) for name, other in self._rule.starts_from.items()}
        defaults["master"] = weight
        if held.spec.arrays and record.keys().isdisjoint(held.spec.arrays):
            record = {**record, "step": None}  # It counts the steps that the arrays have seen.
        sources = {name: record.get(name, defaults.get(name)) for name in held.views}
        if (packed := held.packed) is not None:
            arrays = {name: sources.pop(name) for name in packed.names}
            if all(source is None for source in arrays.values()):
                yield packed.memory, None
            elif any(source is not held.views[name] for name, source in arrays.items()):
                yield packed.memory, packed.codes_of(arrays)
        for name, source in sources.items():
            view = memory_of(held.views[name])
            values = None if source is None else tensor_of(source)
            if fw.numel(view) and (values is None or identity(fw, values) != identity(fw, view)):
                yield view, values

    def _from_outside(self, writes: list[Write]) -> list[Write]:
        """Copies the sources that lie in our own buffers, as after a swap of two states."""
        fw = self._fw
        regions = (r for held in self.by_param.values() for r in (held.moments, held.master) if r)
        buffers = {id(region.buffer): region.buffer for region in regions}.values()
        spans = [(*start_of(fw, b), fw.numel(b) * b.element_size()) for b in buffers]

        def is_inside(source: Tensor) -> bool:
            device, address = start_of(fw, source)
            return any(d == device and 0 <= address - start < size for d, start, size in spans)

        return [(v, fw.copy(s) if s is not None and is_inside(s) else s) for v, s in writes]

    def _write(self, writes: Iterable[Write]) -> None:
        with self._fw.no_grad():
            for view, source in writes:
                if source is None:
                    self._fw.clear(view)
                else:
                    self._fw.assign(view, source)
