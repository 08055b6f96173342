"""`optimizer.state`, whose tensors are aliases: other names for parts of the engine's buffers.

Programs treat them as stock's tensors. They replace, swap and delete them, move them to the host,
and keep them to put back later. Each alias therefore has a storage of its own, and this module
holds none of them alive. Once all aliases of a buffer are gone, the engine lets the buffer go.
"""

import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack
from typing_extensions import override

from twinstep._core import addresses
from twinstep.core.atomic import Action, alive, commit
from twinstep.core.framework.strides import identity, start_of
from twinstep.core.gradients.find import first_positions
from twinstep.core.memory.deferred import Stowed, memory_of, tensor_of
from twinstep.core.step.request import Request
from twinstep.core.step.rules import MASTER_KEYS, UpdateRule
from twinstep.core.step.state import ParamState, Record
from twinstep.core.step.store import StateObserver
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.ops import Watch
from twinstep.torch.optimizer.windows import Source, Window, unwrapped
from twinstep.torch.ranks import like

if TYPE_CHECKING:
    from twinstep.torch.optimizer.base import TorchOptimizer

State: TypeAlias = dict[Any, Any]

# State that comes back from the host is copied in this many elements at a time, and the program's
# tensors are let go in between, so that the device need not hold all of it twice.
_BATCH = 1 << 26


def is_record(rule: UpdateRule, entry: Any) -> bool:
    """Whether a value of `optimizer.state` holds some of the update rule's state."""
    return isinstance(entry, Mapping) and not rule.record_keys.isdisjoint(entry)


def foreign(rule: UpdateRule, entry: Any) -> Any:
    """What a wrapper such as Lookahead keeps beside our state, or in place of it."""
    if not is_record(rule, entry):
        return entry
    return {key: value for key, value in entry.items() if key not in rule.record_keys}


def _with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory. DLPack may change the stride of an axis of size 1."""
    return from_dlpack(to_dlpack(view)).as_strided(view.shape, view.stride()).data


def _shows(value: Any, view: torch.Tensor | Stowed) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    value = FRAMEWORK.local(value)
    if isinstance(view, Stowed):
        return isinstance(value, Window) and value.array is view
    if not FRAMEWORK.all_dense([value]) or (value.dtype, value.shape) != (view.dtype, view.shape):
        return False
    return not view.numel() or identity(FRAMEWORK, value) == identity(FRAMEWORK, view)


def _is_for_full_load() -> bool:
    """Whether the caller is `set_optimizer_state_dict`. With `full_state_dict=True` it fills a
    state dict and loads it back, and it refuses one whose tensors are on several devices."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_load_optim_state_dict" for frame, _ in frames)


class Aliases(StateObserver):
    """Keeps one optimizer's `state` and its engine in agreement."""

    def __init__(self, optimizer: "TorchOptimizer") -> None:
        self._optimizer: TorchOptimizer = weakref.proxy(optimizer)
        self._rule = optimizer._update_rule
        self._ids: bytes | None = None  # of all that was in the state; None means edited
        self._watches: list[Callable[[], bool]] = []  # each tells whether an alias has moved
        self._waiting: set[int] = set()  # ids of parameters with a record that is not taken over
        self._given_out: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )
        self._storages: dict[int, set[weakref.ref[Any]]] = {}  # of aliases, by id of the buffer

    # From the engine to the program.

    @override
    def prepare(
        self,
        states: Sequence[ParamState],
        dropped: Sequence[torch.Tensor],
        overwritten: Sequence[Any],
    ) -> Action:
        state = self._optimizer.state
        only_adds = not self.were_edited(state) and not dropped
        only_adds = only_adds and not any(
            is_record(self._rule, state.get(held.param)) for held in states
        )
        records = [(held.param, self._record(held, state.get(held.param))) for held in states]
        tensors = [FRAMEWORK.local(t) for _, record in records for t in record.values()]
        self._rescue(overwritten, staying=set(map(id, tensors)))
        watches = [*self._watches, Watch(tensors).moved]

        def show() -> None:
            state, self._ids = self._optimizer.state, None
            for param, record in records:
                if not isinstance(entry := state.get(param), dict):
                    entry = state[param] = {}
                for key in self._rule.record_keys.intersection(entry) - record.keys():
                    del entry[key]
                entry.update(record)
            for param in dropped:
                if is_record(self._rule, entry := state.get(param)):
                    state[param] = foreign(self._rule, entry)
                    if not state[param]:
                        del state[param]
            if only_adds:
                self._watches = watches
                self._ids = addresses(state)

        return show

    def _record(self, held: ParamState, entry: Any) -> dict[str, torch.Tensor]:
        """Returns a parameter's aliases. It reuses those that the entry has in the right places."""
        entry = entry if isinstance(entry, Mapping) else {}
        return {
            key: entry[key] if _shows(entry.get(key), view) else self._alias(held, key)
            for key, view in held.views.items()
        }

    def _alias(self, held: ParamState, key: str) -> torch.Tensor:
        view: torch.Tensor | Stowed = held.views[key]
        holder: object = None  # what lives for as long as the alias, or a view of it, is in use
        with torch.inference_mode(False):
            if isinstance(view, Stowed):
                me = weakref.ref(self)
                holder = source = Source(view, partial(_note_edit, me), partial(_keep_unpacked, me))
                alias: torch.Tensor = Window.on(source, held.spec.device)
            elif view.numel():
                alias = _with_own_storage(view)
                holder = alias.untyped_storage()
            else:
                alias = view.new_empty(view.shape)
            if key == "step":
                return self.give_out(alias)
            if holder is not None:
                buffer_id = id(held.region_of(key).buffer)
                gone = partial(_storage_is_gone, weakref.ref(self), buffer_id, alias.device)
                self._storages.setdefault(buffer_id, set()).add(weakref.ref(holder, gone))
            return self.give_out(like(held.param, alias))

    def for_state_dict(self, value: torch.Tensor) -> torch.Tensor:
        """In place of a window, a state dict gets a plain tensor, as a rule on the host."""
        engine, array = self._optimizer._engine, unwrapped(value)
        local: Any = FRAMEWORK.local(value)
        if array is not value:
            if not engine.store.offloads and _is_for_full_load():
                local = FRAMEWORK.convert(tensor_of(array), None, local.device)
            else:
                local = engine.lend(array)
            value = like(value, _with_own_storage(local))
        elif engine.store.offloads and not local.numel():
            value = like(value, local.cpu())
        return self.give_out(value.detach())

    def give_out(self, alias: torch.Tensor) -> torch.Tensor:
        """Unless it is in its place in the state, it keeps its values when others are loaded."""
        local = FRAMEWORK.local(alias)
        self._given_out[id(local)] = local
        return alias

    def _rescue(self, overwritten: Sequence[torch.Tensor], staying: set[int]) -> None:
        starts = {start_of(FRAMEWORK, view) for view in overwritten}
        for alias in alive(self._given_out) if starts else ():
            array = unwrapped(alias)
            if id(alias) not in staying and start_of(FRAMEWORK, memory_of(array)) in starts:
                with torch.inference_mode(False):
                    alias.data = alias.clone()

    def renew(self) -> None:
        """Gives the optimizer a new `state` with the same values. A load does this first, so that
        whatever a program has kept of the old one keeps its values, as with stock."""
        optimizer = self._optimizer
        state, by_param = optimizer.state.copy(), optimizer._engine.store.by_param
        for held in by_param.values():
            entry: Any = state.get(held.param)
            if self._is_live(entry, held):
                state[held.param] = {**entry, **self._record(held, None)}
            elif isinstance(entry, dict):
                state[held.param] = dict(entry)
        optimizer.state = state

    # From the program to the engine.

    def were_edited(self, state: State) -> bool:
        if self._ids != addresses(state):
            return True
        for has_moved in self._watches:  # noqa: SIM110  (a generator would add calls to each step)
            if has_moved():
                return True
        return False

    def _is_live(self, entry: Any, held: ParamState) -> bool:
        views = held.views.items()
        return is_record(self._rule, entry) and all(_shows(entry.get(k), v) for k, v in views)

    def accept(self) -> None:
        """Notes the state as it is now, with no edit left to take over."""
        state, by_param = self._optimizer.state, self._optimizer._engine.store.by_param
        self._ids = None
        live = (state[held.param][key] for held in by_param.values() for key in held.views)
        self._watches = [Watch(list(map(FRAMEWORK.local, live))).moved]
        self._waiting = {
            id(p) for p, e in state.items() if id(p) not in by_param and is_record(self._rule, e)
        }
        self._ids = addresses(state)

    def take_over(self, request: Request) -> None:
        """Copies the program's edits into the engine's buffers.

        The record of a parameter that is in no group waits in the state until it is in one.
        """
        optimizer = self._optimizer
        state, engine = optimizer.state, optimizer._engine
        arrived = self._waiting and not self._waiting.isdisjoint(map(id, request.params))
        if not arrived and not self.were_edited(state):
            return
        self._ids = engine.steady = None
        request, positions = (
            optimizer._state_request(request),
            first_positions(map(id, request.params)),
        )
        by_param, new, changed = engine.store.by_param, [], []
        for key, position in sorted(positions.items(), key=lambda item: item[1]):
            if is_record(self._rule, state.get(request.params[position])):
                if key not in by_param:
                    new.append(position)
                elif not self._is_live(state[request.params[position]], by_param[key]):
                    changed.append(position)
        deleted = [
            s.param for s in by_param.values() if not is_record(self._rule, state.get(s.param))
        ]
        absent = [s for key, s in by_param.items() if key not in positions]
        engine.forget([s.param for s in absent if not self._is_live(state.get(s.param), s)])
        del by_param, absent
        # New states come first, because their values may still lie in the others' memory.
        for batch in _batches(request, new):
            commit(engine.prepare_edit(request, self._edited(request, batch), []))
        if changed or deleted:
            commit(engine.prepare_edit(request, self._edited(request, changed), deleted))
        self.accept()

    def _edited(self, request: Request, positions: list[int]) -> dict[int, Record]:
        engine, records = self._optimizer._engine, dict[int, Record]()
        for position in positions:
            param = request.params[position]
            entry = self._optimizer.state[param]
            record = records[position] = {key: unwrapped(value) for key, value in entry.items()}
            for key in MASTER_KEYS:  # which code that knows only stock's keys has not grown
                master, shape = record.get(key), request.weights[position].shape
                is_array = isinstance(master, torch.Tensor | Stowed)
                if is_array and FRAMEWORK.local(master).shape != shape:
                    del record[key]
            values = (FRAMEWORK.local(v) for v in record.values() if isinstance(v, torch.Tensor))
            if any(value.is_cpu and not value.is_sparse and value.is_shared() for value in values):
                engine.warnings.once(
                    "tensors in optimizer.state are copied into twinstep's own memory, so other "
                    "processes that share them will not see this optimizer's steps"
                )
        return records


def _batches(request: Request, positions: list[int]) -> Iterator[list[int]]:
    batch, size = list[int](), 0
    for position in positions:
        batch.append(position)
        size += FRAMEWORK.numel(request.weights[position])
        if size >= _BATCH or position == positions[-1]:
            yield batch
            batch, size = [], 0


def _note_edit(owner: "weakref.ref[Aliases]") -> None:
    if (aliases := owner()) is not None:
        aliases._ids = None


def _keep_unpacked(owner: "weakref.ref[Aliases]", array: Stowed) -> None:
    """Until the next step. Adam's `m` is packed against `v`, which the program may write later."""
    if array.lend is not None and (aliases := owner()) is not None:
        aliases._optimizer._engine.lend(array)


def _storage_is_gone(
    owner: "weakref.ref[Aliases]", buffer_id: int, device: torch.device, storage: Any
) -> None:
    if (aliases := owner()) is None:
        return
    aliases._ids = None
    storages = aliases._storages[buffer_id]
    storages.discard(storage)
    if not storages:
        del aliases._storages[buffer_id]
        # The allocator cannot know of a copy from an alias that still runs on another stream.
        if device.type == "cuda" and not FRAMEWORK.is_capturing():
            torch.cuda.synchronize(device)
        with suppress(ReferenceError):  # the optimizer is gone too
            aliases._optimizer._engine.release(buffer_id)
