"""`_accumulators` and `_master_weights`, as the engine reads and fills them.

Two things of ours stand beside them, where Paddle's wrappers do not meet them. Each parameter's
tag (`extras.py`) holds its exact count of steps. And 8-bit moments stay packed here until a program
asks for them; they are then unpacked into the accumulators, and the next step packs them again.
"""

import weakref
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from paddle import Tensor
from typing_extensions import override

from twinstep._core import hash_of_objects
from twinstep.core.atomic import Action, commit
from twinstep.core.memory import offload
from twinstep.core.memory.deferred import tensor_of
from twinstep.core.memory.packed import PackedArray
from twinstep.core.step.request import Request
from twinstep.core.step.rules import POWER_KEYS, UpdateRule
from twinstep.core.step.spec import Record, StateRequest, checked_count
from twinstep.core.step.state import State
from twinstep.paddle.auto_parallel.tensors import own_part
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state import powers
from twinstep.paddle.optimizer.state.extras import COUNT_AT, TAG_WORDS, as_array
from twinstep.paddle.optimizer.state.names import StockNames, master_name, name_of


def _with_copying_cpu(tensor: Tensor) -> Tensor:
    """Offloaded state stands for a GPU's, so `cpu()` must give a copy and not the live memory."""
    if offload.gpu_of(FRAMEWORK, tensor) is not None and hasattr(tensor, "__dict__"):  # not in 2.6
        memory = FRAMEWORK.alias(tensor)
        tensor.cpu = lambda: FRAMEWORK.copy(offload.settled(FRAMEWORK, memory))
    return tensor


class Accumulators(State):
    """The state of any Paddle optimizer. Without `has_tags`, only the powers count steps."""

    step_offset, loads_in_place = COUNT_AT, True

    def __init__(
        self, optimizer: object, rule: UpdateRule, names: StockNames, has_tags: bool = True
    ) -> None:
        super().__init__(FRAMEWORK, rule)
        self.names, self._has_tags, self._optimizer = names, has_tags, weakref.ref(optimizer)
        self._kinds = {key: names.prefix + kind for key, kind in names.by_key.items()}
        self._name_of: dict[int, tuple[Tensor, str]] = {}  # by id of the parameter
        # All of these are by name of the parameter.
        self._packed: dict[str, dict[str, PackedArray]] = {}
        self._tags: dict[str, Tensor] = {}
        self._counted: set[str] = set()  # those whose tags the operator writes

    def _dicts(self) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        members = vars(self._optimizer())
        return members["_accumulators"], members.setdefault("_master_weights", {})

    def name_of(self, param: Tensor) -> str:
        return self._name_of[id(param)][1]

    @override
    def follow(self, request: Request) -> None:
        """State goes by name, as with stock. It also follows a parameter that is renamed."""
        names, taken, before = dict[int, tuple[Tensor, str]](), set(), self._name_of
        for position, param in enumerate(request.params):
            if id(param) not in names:
                name = name_of(param)  # Paddle lets parameters share one.
                names[id(param)] = param, f"{name}@{position}" if name in taken else name
                taken.add(name)
        renamed = [
            (param, self.get(param))
            for key, (param, name) in names.items()
            if before.get(key, (None, name))[1] != name
        ]
        removals = [self._prepare_put(param, {}) for param, record in renamed if record]
        self._name_of = names
        commit(*removals, *(self._prepare_put(*pair) for pair in renamed if pair[1]))

    def refuse_other_kinds(self) -> None:
        for kind, by_owner in self._dicts()[0].items():
            if by_owner and kind not in self._kinds.values():
                raise NotImplementedError(
                    f"_accumulators has {kind!r}, which twinstep would neither update nor save; "
                    "keep state of your own outside the optimizer"
                )

    def _owners(self, name: str, master: Any) -> tuple[str, ...]:
        """Stock files a parameter's accumulators under its master's name, if it has a master."""
        return getattr(master, "name", name), master_name(name), name

    @override
    def get(self, param: Tensor) -> dict[str, Any]:
        (moments, masters), name = self._dicts(), self.name_of(param)
        record: dict[str, Any] = dict(self._packed.get(name, ()))
        owners = self._owners(name, master := masters.get(name))
        for key, kind in self._kinds.items():
            by_owner = moments.get(kind, {})
            for owner in owners:
                if owner in by_owner:
                    record[key] = by_owner[owner]
                    break
        if name in self._counted and (record or not self.names.arrays):
            record["step"] = self._tags[name]
        return record if master is None else record | {"master": master}

    @override
    def prepare_put(self, wanted: StateRequest, record: Record) -> Action:
        return self._prepare_put(wanted.param, record)

    def _prepare_put(self, param: Tensor, record: Record) -> Action:
        (moments, masters), name = self._dicts(), self.name_of(param)
        owners, master = self._owners(name, masters.get(name)), record.get("master")
        if master is not None and master is not masters.get(name):
            _with_copying_cpu(master).name = master_name(name)
        owner = name if master is None else master.name
        packed = {key: array for key, array in record.items() if isinstance(array, PackedArray)}
        plain = {self._kinds[k]: record[k] for k in self._kinds if k in record and k not in packed}
        for kind, tensor in plain.items():
            _with_copying_cpu(tensor).name = f"{owner}_{kind}_0"

        def put() -> None:
            for kind in self._kinds.values():
                for other in owners if kind in moments else ():
                    if other != owner or kind not in plain:
                        moments[kind].pop(other, None)
                if kind in plain:
                    moments.setdefault(kind, {})[owner] = plain[kind]
            for by_name, value in zip(
                (masters, self._packed, self._tags),
                (master, packed or None, record.get("step")),
                strict=True,
            ):
                by_name.pop(name, None) if value is None else by_name.update({name: value})
            self._counted.add(name) if "step" in record else self._counted.discard(name)

        return put

    @override
    def marks(self) -> object:
        members = vars(self._optimizer())
        dicts = {**members["_accumulators"], 0: members.get("_master_weights", {}), 1: self._tags}
        return hash_of_objects(dicts, Tensor), len(self._packed)

    @override
    def _values(self, wanted: StateRequest, source: Record, key: str) -> Any:
        """State that is older than the parameter's placements is cut to this rank's part."""
        param: Any = wanted.param
        if param.is_dist() and source.get(key) is not None:
            source = {**source, key: own_part(FRAMEWORK, param, tensor_of(source[key]))}
        return super()._values(wanted, source, key)

    # Counts of steps.

    @override
    def counts(self, wanted: StateRequest, source: Record, old: Record) -> dict[str, Tensor]:
        fw, spec, step = FRAMEWORK, wanted.spec, source["step"]
        keys, dtype = POWER_KEYS[: len(self.names.powers)], powers.dtype_for(spec.dtype)
        kept = {
            key: old[key]
            for key in keys
            if key in source and self.is_cell(old.get(key), spec) and fw.dtype(old[key]) == dtype
        }
        is_tag = fw.is_tensor(step) and fw.numel(step) > 1
        if len(kept) == len(keys) and not self._has_tags:
            return kept
        if len(kept) == len(keys) and is_tag and "step" in old and fw.device(step) == spec.device:
            return {"step": step, **kept}

        tag = np.zeros(TAG_WORDS, np.int64)
        count, checksum = as_array(step)[COUNT_AT:][:2] if is_tag else (step, None)
        tag[COUNT_AT] = count = int(checked_count(fw, wanted.name, count))
        given = [as_array(source[key]) for key in keys if key in source]
        if len(given) == len(keys) and (checksum != powers.checksum(given) or not self._has_tags):
            tag[COUNT_AT + 1] = -1  # which no powers have, so that they go on deciding
        else:
            given, kept = powers.after(count, powers.betas_of(wanted.group), dtype)[: len(keys)], {}
            tag[COUNT_AT + 1] = powers.checksum(given)
        arrays = {k: np.reshape(a, 1).astype(dtype) for k, a in zip(keys, given, strict=True)}
        arrays |= {"step": tag} if self._has_tags else {}
        return {key: fw.tensor_from(array, spec.device) for key, array in arrays.items()} | kept

    def prepare_count(self, wanted: StateRequest, steps: int) -> Action:
        """Returns the action that gives a parameter its exact count, and the powers of that count.

        A load in place may have left the count behind, so that the rounded powers would decide.
        """
        counts = self.counts(wanted, {"step": steps}, {})
        return self.prepare_put(wanted, self.get(wanted.param) | counts)

    @override
    def portable_counts(self, request: Request, position: int, record: Record) -> dict[str, Any]:
        words = as_array(record["step"])[COUNT_AT:][:2].tolist() if "step" in record else None
        return powers.counts_of(request, position, words, record)

    # What programs see.

    def unpack(self, request: Request) -> None:
        """Replaces packed moments with bfloat16 tensors on the host, unless a graph steps them."""
        self.follow(request)
        for param, name in self._name_of.values():
            if name in self._packed and id(param) not in self.captured:
                commit(self._prepare_put(param, self._unpacked(self.get(param))))

    def _unpacked(self, record: Record) -> dict[str, Any]:
        return {
            key: FRAMEWORK.convert(array.read(), None, FRAMEWORK.host)
            if isinstance(array, PackedArray)
            else array
            for key, array in record.items()
        }

    def shown(self, request: Request) -> dict[int, Record]:
        """Returns the live tensors by position. Packed state that a graph steps is a copy."""
        self.unpack(request)
        self.wait_for_offloaded()
        records, left = dict[int, Record](), set(self._name_of)
        for position, param in enumerate(request.params):
            if id(param) in left and (record := self.get(param)):
                if self.name_of(param) in self._packed:
                    record = {k: FRAMEWORK.copy(t) for k, t in self._unpacked(record).items()}
                records[position] = record
            left.discard(id(param))
        return records

    def wait_for_offloaded(self) -> None:
        moments, masters = self._dicts()
        offload.settle(FRAMEWORK, chain(masters.values(), *map(dict.values, moments.values())))

    def has_packed(self) -> bool:
        return bool(self._packed)

    def fill_tag(self, param: Tensor, record: Mapping[str, Any], words: np.ndarray) -> Tensor:
        """Returns the parameter's tag for a state dict, with these words around its live count."""
        name, counted = self.name_of(param), record.get("step")
        tag = self._tags.get(name) if counted is None else counted
        now = None if tag is None else tag.numpy()
        if counted is not None and now is not None:
            words[COUNT_AT : COUNT_AT + 2] = now[COUNT_AT : COUNT_AT + 2]
        if tag is not None and now is not None and len(now) == len(words):
            if now.tobytes() != words.tobytes():
                FRAMEWORK.assign(tag, FRAMEWORK.from_numpy(words))
            return tag
        new = FRAMEWORK.tensor_from(words, FRAMEWORK.host if tag is None else FRAMEWORK.device(tag))
        if tag is self._tags.get(name) and id(param) not in self.captured:
            self._tags[name] = new
        return new
