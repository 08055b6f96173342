"""`_accumulators` and `_master_weights`, where Paddle's own wrappers and trainers look for state.

They are filled only for a program that reads them. Their tensors are views of the live state, so a
write in place takes effect at once. Whatever the program replaces, moves or deletes is taken over
before the next step or save. 8-bit moments are lent as host tensors, and leave at the next step.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paddle import Tensor

from twinstep.core.atomic import commit
from twinstep.core.gradients.find import first_positions
from twinstep.core.memory.deferred import Stowed
from twinstep.core.step.request import Request
from twinstep.core.step.state import Record
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state import state_dict as stock_format
from twinstep.paddle.optimizer.state.extras import as_array
from twinstep.paddle.optimizer.state.names import StockNames


class _Shown(NamedTuple):
    tensor: Tensor
    mark: object  # a view's address, or the value of a beta power


def without_packed(record: Record) -> Record:
    return {
        k: array for k, array in record.items() if not (isinstance(array, Stowed) and array.lend)
    }


def _alias(view: Tensor, name: str) -> Tensor:
    """The same memory in a tensor of its own, which a program may point at other memory."""
    alias = FRAMEWORK.empty([0], FRAMEWORK.dtype(view), FRAMEWORK.device(view))
    if FRAMEWORK.numel(view):
        dense = alias.get_tensor()
        getattr(dense, "_share_data_nocheck_with", dense._share_data_with)(view.get_tensor())
    else:
        alias = alias.reshape(view.shape)
    alias.name = name
    return alias


class Accumulators:
    """One optimizer's two dicts, and what they held when it last filled them."""

    def __init__(self, names: StockNames) -> None:
        self.moments: dict[str, dict[str, Any]] = defaultdict(dict)  # by kind, then by owner
        self.masters: dict[str, Any] = {}  # by name of the parameter
        self.is_current = False  # whether the beta powers are those of the last step
        self.states: object = None  # the store's `by_param`, as it was when last shown
        self._names, self._prefix = names, names.prefix
        self._shown: dict[tuple[str, str], _Shown] = {}
        self._others: dict[tuple[str, str], Any] = {}  # entries that are not this optimizer's state

    def _entries(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for kind, by_owner in (("", self.masters), *self.moments.items()):
            yield from (((kind, owner), tensor) for owner, tensor in by_owner.items())

    def _mark(self, kind: str, tensor: Any) -> object:
        if kind.endswith(self._names.powers):
            return as_array(tensor).tobytes()
        return FRAMEWORK.address(tensor) if FRAMEWORK.is_tensor(tensor) else None

    def _dict_of(self, kind: str) -> dict[str, Any]:
        return self.moments.setdefault(kind, {}) if kind else self.masters

    def show(self, request: Request, records: Mapping[int, Record]) -> None:
        """Entries of other names stay: fleet keeps masters of its own buffers here."""
        new: dict[tuple[str, str], Tensor] = {}
        for position, record in records.items():
            owner = name = stock_format.name_of(request.params[position])
            if "master" in record:
                owner = stock_format.master_name(name)
                new["", name] = _alias(record["master"], owner)
            stock = stock_format.accumulators(request, position, record, self._names)
            for kind, tensor in stock.items():
                key = f"{owner}_{self._prefix}{kind}_0"
                new[self._prefix + kind, owner] = _alias(tensor, key)
        shown = {key: _Shown(tensor, self._mark(key[0], tensor)) for key, tensor in new.items()}

        def show() -> None:
            for kind, owner in self._shown.keys() - shown.keys():
                self._dict_of(kind).pop(owner, None)
            for (kind, owner), tensor in new.items():
                self._dict_of(kind)[owner] = tensor
            self._others = {key: t for key, t in self._entries() if key not in shown}
            self._shown, self.is_current = shown, True

        commit(show)

    def withdraw_packed(self) -> None:
        """Removes the moments that are shown in bfloat16, where those stand for packed ones."""
        kinds = {self._prefix + kind for kind in self._names.arrays.values()}
        for (kind, owner), (tensor, _) in list(self._shown.items()):
            if kind in kinds and FRAMEWORK.dtype(tensor) == "bfloat16" and FRAMEWORK.numel(tensor):
                self._dict_of(kind).pop(owner, None)
                del self._shown[kind, owner]

    def is_in_use(self) -> bool:
        return bool(self._shown or self.masters or self.moments)

    def edited(self, request: Request) -> set[int]:
        """The positions of the parameters whose entries are not as they were shown."""
        now, owners = dict(self._entries()), set()
        for key in now.keys() | self._shown.keys():
            shown, tensor = self._shown.get(key), now.get(key)
            if shown is None and self._others.get(key) is tensor:
                continue
            if (
                shown is None
                or shown.tensor is not tensor
                or shown.mark != self._mark(key[0], tensor)
            ):
                owners.add(stock_format.parameter_name(key[1]))
        position_of = first_positions(map(stock_format.name_of, request.params)) if owners else {}
        return {position_of[name] for name in owners if name in position_of}

    def _unshown(self, name: str, live: Record) -> dict[str, Any]:
        """The packed moments that the dicts lack only because no one has asked for them."""
        owners, visible = (name, stock_format.master_name(name)), without_packed(live)
        return {
            kind: live[ours]
            for ours, kind in self._names.arrays.items()
            if ours in live.keys() - visible.keys()
            and not any((self._prefix + kind, owner) in self._shown for owner in owners)
        }

    def record(self, request: Request, position: int, live: Record | None) -> Record | None:
        """What the dicts now say of one parameter. None if they have nothing."""
        param: Tensor = request.params[position]
        found, stepped_elsewhere = self._unshown(param.name, live or {}), False
        for kind, by_owner in self.moments.items():
            for owner in (param.name, stock_format.master_name(param.name)):
                if owner in by_owner:
                    found[kind.removeprefix(self._prefix)] = tensor = by_owner[owner]
                    if kind.endswith(self._names.powers):
                        shown = self._shown.get((kind, owner))
                        stepped_elsewhere |= shown is None or shown.mark != self._mark(kind, tensor)
        if strangers := found.keys() - self._names.kinds:
            raise NotImplementedError(
                f"_accumulators has {min(strangers)!r}, which twinstep would neither update nor "
                "save; keep state of your own outside the optimizer"
            )
        master = self.masters.get(param.name)
        spec = request.wanted(FRAMEWORK, position).spec
        if master is not None and (spec.master, spec.shape) != ("full", tuple(master.shape)):
            master = None  # under sharding, the parameter's name may stand for a slice of it
        if not found and master is not None:  # a wrapper sets it before the first step
            zeros = FRAMEWORK.full(FRAMEWORK.numel(master), 0, "float32", FRAMEWORK.host)
            moments = dict.fromkeys(spec.arrays, zeros.reshape(master.shape))
            was_shown = spec.arrays and ("", param.name) in self._shown
            return {**moments, "step": 0, **({} if was_shown else live or {}), "master": master}
        if not found:
            return None
        record = stock_format.record_of(found, master, self._names)
        if live is None or stepped_elsewhere:
            return record | {
                "step": stock_format.recover_step(request, position, found, self._names)
            }
        return record | {"step": live["step"]}
