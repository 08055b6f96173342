"""What can be worked out once about an optimizer's step, and then reused.

A plan holds no pointer. The operator checks each weight and gradient against the plan in every
call, and a refusal makes the engine plan again.
"""

import operator
from collections.abc import Sequence

import numpy as np

from twinstep import _core
from twinstep._core import same_objects
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.strides import Order, address_range, identity, overlap
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.find import Grads
from twinstep.core.gradients.placement import Site, Spread
from twinstep.core.gradients.tensor_clips import kind_of
from twinstep.core.step.batch import Batch
from twinstep.core.step.buffers import StepBuffers
from twinstep.core.step.guards.tallies import Tallies
from twinstep.core.step.request import Request
from twinstep.core.step.rules import PREPARE
from twinstep.core.step.state import ParamState, StateRequest
from twinstep.core.step.store import StateStore

_ROW = np.dtype([(name, np.int64) for name in _core.PLAN_FIELDS])  # a ts_plan_row
_in_order = operator.itemgetter(*_core.PLAN_FIELDS)


class Plan:
    """Where the state of each parameter lies, and how its tensors reach the operator.

    It covers the parameters that have state or a gradient, so a gradient that comes and goes needs
    no new plan. One that comes for the first time extends the plan, at a cost that does not grow
    with the parameters that are in it already.
    """

    def __init__(
        self, fw: Framework, request: Request, need_clip: list[bool], tallies: Tallies
    ) -> None:
        self._tallies = request.prepared or tallies
        count, spread = len(request.params), request.spread
        self._fw, self.request, self._need_clip = fw, request, need_clip
        clips = {id(group.clip): group.clip for group in request.groups if group.clip is not None}
        self.clips = list(clips.values())  # scope i + 1 is clips[i]'s
        self._scope_of = {key: scope for scope, key in enumerate(clips, 1)}
        axes = spread.axes if spread else [()] * count
        self.sites = list(map(Site, fw.devices(request.weights), axes))  # by position
        numbers: dict[Site, int] = {}
        self._site_number = np.array([numbers.setdefault(s, len(numbers)) for s in self.sites], int)
        self._number_of = numbers
        # Every rank joins the same collectives in the same order, with or without gradients.
        self.buffers: dict[Site, list[Tensor]] = {site: [] for site in numbers if site.axes}
        self._buffer_index: dict[tuple[Site, int], int] = {}
        self._table = np.zeros(count, _ROW)  # by position
        self._planned = np.zeros(count, bool)
        self._orders: dict[int, Order] = {}
        self._first_with: dict[object, int] = {}  # the first position of each weight's memory
        self._tied: dict[int, int] = {}  # a position that is not stepped -> the one that is
        self._copied: list[int] = []  # weights that the operator gets a contiguous copy of
        self.staged = False  # whether some tensor is not contiguous
        self.present: list[bool] = []
        self.batches: list[Batch] = []

    @property
    def has_tied_weights(self) -> bool:
        """Whether two Parameter objects have one memory, which each step must check again."""
        params = self.request.params
        return any(params[a] is not params[b] for a, b in self._tied.items())

    def suits(self, request: Request, need_clip: list[bool], grads: Grads) -> bool:
        old = self.request
        return (
            same_objects(old.params, request.params)
            and _same_spread(old.spread, request.spread)
            and (old.group_of, old.options) == (request.group_of, request.options)
            and old.prepared is request.prepared
            and self._need_clip == need_clip
            and len(old.groups) == len(request.groups)
            and all(
                a.clip is b.clip and (a.arrays, a.l1, a.written) == (b.arrays, b.l1, b.written)
                for a, b in zip(old.groups, request.groups, strict=True)
            )
            and all(_tie_holds(self._fw, old.weights, grads, *tie) for tie in self._tied.items())
        )

    def lacks(self, present: list[bool]) -> list[int]:
        """The positions that have a gradient and are not in the plan."""
        new = np.flatnonzero(np.array(present, bool) & ~self._planned).tolist()
        return [position for position in new if position not in self._tied]

    def extend(self, store: StateStore, grads: Grads, positions: list[int]) -> None:
        """Checks these parameters by name, makes the state that they lack, and adds them."""
        fw, request = self._fw, self.request
        wanted: dict[int, StateRequest] = {}
        for position in positions:
            want = request.wanted(fw, position)
            key = identity(fw, want.weight) if want.spec.numel else id(want.param)
            if (first := self._first_with.setdefault(key, position)) > position:
                raise Refused("a weight is tied to a later one")  # a new plan steps the earlier
            if first == position:
                wanted[position] = want
                if (grad := grads[position]) is not None:
                    _check_gradient(fw, want, grad)
            elif _tie_holds(fw, request.weights, grads, position, first):
                self._tied[position] = first
            else:
                raise self._shared_memory(first, position, "are the same memory")
        store.provide(list(wanted.values()))
        for position, want in wanted.items():
            self._add(position, store.by_param[id(want.param)], grads[position])
        if self._copied:
            self._refuse_overlaps()
        self.batches = []

    def _add(self, position: int, held: ParamState, grad: Tensor | None) -> None:
        fw, request, spec = self._fw, self.request, held.spec
        site, weight, spread = self.sites[position], request.weights[position], request.spread
        number = request.group_of[position]
        group, buffers = request.groups[number], self.buffers.setdefault(site, [])
        clip = "prepared" if request.prepared else kind_of(group.clip)
        has_tally = clip in ("prepared", "adaptive") or request.rule is PREPARE
        row = {
            "slot": position,
            "row": number,
            "scope": self._scope_of.get(id(group.clip), 0) * self._need_clip[position],
            "numel": spec.numel,
            "shape": _core.shape_code(spec.shape_in(held.order)),
            "weight_dtype": _core.FLOAT_DTYPES[spec.dtype],
            "grad_dtype": _core.FLOAT_DTYPES[spec.dtype if grad is None else fw.dtype(grad)],
            "master": _core.MASTERS[spec.master],
            "arrays": group.arrays,
            "l1": group.l1,
            "origin": spread.origins[position] if spread else 0,
            "counted": _core.COUNTED[spread.where_counted(position) if spread else "everywhere"],
            "clip": _core.CLIP_KINDS[clip],
            "written": group.written,
        }
        regions = {"header": held.header, "moments": held.moments, "master": held.master}
        regions["tally"] = self._tallies.region(held.param) if has_tally else None
        for part, region in regions.items():
            buffer, offset = region or held.header
            index = self._buffer_index.setdefault((site, id(buffer)), len(buffers))
            buffers[index : index + 1] = [buffer]
            row[f"{part}_buffer"], row[f"{part}_offset"] = index, offset
        self._table[position], self._planned[position] = _in_order(row), True
        if held.order:
            self._orders[position] = held.order
        in_order = fw.permute(weight, held.order) if held.order else weight
        if not fw.is_contiguous(in_order):
            self._copied.append(position)
            self.staged = True
        if not all(fw.is_contiguous(t) for t in (weight, grad) if t is not None):
            self.staged = True

    def _refuse_overlaps(self) -> None:
        """The operator refuses weights that overlap, but it cannot tell that from a copy."""
        fw, weights = self._fw, self.request.weights
        positions = np.flatnonzero(self._planned & (self._table["numel"] > 0)).tolist()
        ranges = {position: address_range(fw, weights[position]) for position in positions}
        copied, open_ones = set(self._copied), list[int]()
        for position in sorted(positions, key=lambda p: ranges[p].start):
            open_ones = [p for p in open_ones if ranges[p].stop > ranges[position].start]
            for other in open_ones:
                if copied & {position, other} and overlap(fw, weights[position], weights[other]):
                    raise self._shared_memory(other, position, "overlap in memory")
            open_ones.append(position)

    def _shared_memory(self, a: int, b: int, how: str) -> ValueError:
        return ValueError(
            f"{self.request.name(a)} and {self.request.name(b)} {how}, but have different "
            "gradients. Tie weights by using one Parameter in both places."
        )

    def select(self, present: list[bool], step_buffers: dict[Site, StepBuffers]) -> None:
        """Sorts the parameters that have a gradient now into one batch for each site."""
        chosen = self._planned & np.array(present, bool)
        any_double = (self._table["grad_dtype"][chosen] == _core.FLOAT_DTYPES["float64"]).any()
        self.batches, batches = [], []
        for site, work in step_buffers.items():
            here = self._planned & (self._site_number == self._number_of.get(site, -1))
            elements = int(self._table["numel"][here].sum())
            work.fit(
                _core.workspace_words(int(here.sum()), elements, len(self.request.groups)),
                1 + len(self.clips) + len(present),
                "float64" if any_double else "float32",
            )
            positions = np.flatnonzero(here & chosen).tolist()
            orders = enumerate(map(self._orders.get, positions)) if self._orders else ()
            table = self._table[here & chosen].view(np.int64).reshape(-1, len(_core.PLAN_FIELDS))
            batches.append(
                Batch(
                    work=work,
                    state=self.buffers.get(site, []),
                    positions=positions,
                    weights=list(map(self.request.weights.__getitem__, positions)),
                    table=self._fw.from_numpy(table),
                    orders=[(index, order) for index, order in orders if order],
                    staged=self.staged,
                    writes_grads=any(group.written for group in self.request.groups),
                )
            )
        self.present = present
        self.batches = batches


def _same_spread(a: Spread | None, b: Spread | None) -> bool:
    if a is None or b is None:
        return a is b
    return same_objects(a.local, b.local) and a.same_layout(b)


def _check_gradient(fw: Framework, wanted: StateRequest, grad: Tensor) -> None:
    name, spec = f"the gradient of {wanted.name}", wanted.spec
    if not fw.is_tensor(grad):
        raise TypeError(f"{name} must be a tensor, got {type(grad).__name__}")
    if not fw.all_dense([grad]):
        raise TypeError(
            f"{name} is {fw.why_not_dense(grad)}. If it is an embedding's, build that with "
            "sparse=False, or give its weight to a sparse optimizer."
        )
    fw.check_float(name, grad)
    if tuple(grad.shape) != spec.shape:
        raise ValueError(f"{name} must have shape {list(spec.shape)}, got {list(grad.shape)}")
    if spec.numel and fw.device(grad) != spec.device:
        raise ValueError(f"{name} must be on device {spec.device}, got {fw.device(grad)}")


def _tie_holds(
    fw: Framework, params: Sequence[Tensor], grads: Sequence[Tensor | None], a: int, b: int
) -> bool:
    """Whether stepping `b` does all that there is to do for `a`."""
    own, other = grads[a], grads[b]
    if params[a] is params[b] or own is None:
        return True
    if other is None or identity(fw, own) != identity(fw, other):
        return False
    return identity(fw, params[a]) == identity(fw, params[b])
