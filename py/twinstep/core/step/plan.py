"""What can be worked out once about an optimizer's step, and then reused.

A plan holds no pointer, and only weak handles to the state. The operator checks each tensor against
the plan in every call, and a refusal makes the engine plan again.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from twinstep import _core
from twinstep._core import are_present, same_objects
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.strides import Order, address_range, identity, overlap
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.alarms import alarms, arm
from twinstep.core.gradients.clip import GlobalNormClip
from twinstep.core.gradients.find import Grads, need_clip
from twinstep.core.gradients.placement import Placement, Site
from twinstep.core.gradients.tensor_clips import kind_of
from twinstep.core.memory.packed import memory_of
from twinstep.core.stability.skips import SkipReport
from twinstep.core.step.batch import PLAN_ROW, Batch, Call, Operands, Step
from twinstep.core.step.buffers import StepBuffers
from twinstep.core.step.calls import Mode, list_calls
from twinstep.core.step.captured import Graphs
from twinstep.core.step.guards import Guards
from twinstep.core.step.options import FORMAT_KEYS
from twinstep.core.step.plan_row import plan_row
from twinstep.core.step.request import Request
from twinstep.core.step.rules import PREPARE
from twinstep.core.step.spec import StateRequest
from twinstep.core.step.state import State, Steppable

_in_order = operator.itemgetter(*_core.PLAN_FIELDS)
_form = operator.attrgetter("arrays", "l1", "written", "counts_steps", "sparse", *FORMAT_KEYS)


class Results(NamedTuple):
    """The norms of a step. A replayed graph refreshes them too."""

    norms: Tensor
    scopes: int
    params: list[Tensor]


class _SiteState:
    """The list of one site's tensors of state, as the operator gets it."""

    def __init__(self) -> None:
        self.handles: list[Tensor] = []
        self._new: list[Tensor] = []  # those that have no handle yet
        self._count = 0
        self._tables: dict[int, tuple[int, Tensor]] = {}  # which parameters share, by id

    def add(self, tensor: Tensor) -> int:
        self._new.append(tensor)
        self._count += 1
        return self._count - 1

    def add_row(self, table: Tensor, offset: int) -> tuple[int, int]:
        if id(table) not in self._tables:
            self._tables[id(table)] = self.add(table), table
        return self._tables[id(table)][0], offset

    def let_go(self, fw: Framework) -> None:
        self.handles += [fw.hold(self._new)] if self._new else []
        self._new = []


class Plan:
    """Where the state of each parameter lies, and how its tensors reach the operator.

    It covers the parameters that have had a gradient, so a gradient that comes and goes needs no
    new plan. One that comes for the first time extends the plan.
    """

    def __init__(self, state: State, guards: Guards, graphs: Graphs, request: Request) -> None:
        fw, count, placement = state.fw, len(request.params), request.placement
        self._fw, self._state, self._guards, self._graphs = fw, state, guards, graphs
        self.request, self._need_clip = request, need_clip(request.params)
        self._clips = request.fused_clips()
        self._scope_of = {id(clip): scope for scope, clip in enumerate(self._clips, 1)}
        axes = placement.axes if placement else [()] * count
        self._sites = list(map(Site, fw.devices(request.weights), axes))  # by position
        numbers: dict[Site, int] = {}
        self._site_number = np.array([numbers.setdefault(s, len(numbers)) for s in self._sites])
        self._number_of = numbers
        # Every rank joins the same collectives in the same order, with or without gradients.
        self._state_of = {site: _SiteState() for site in numbers if site.axes}
        self._table = np.zeros(count, PLAN_ROW)  # by position
        self._planned = np.zeros(count, bool)
        self._orders: dict[int, Order] = {}
        self._first_with: dict[object, int] = {}  # the first position of each weight's memory
        self._tied: dict[int, int] = {}  # a position that is not stepped -> the one that is
        self._copied: list[int] = []  # weights that the operator gets a contiguous copy of
        self._is_staged = False  # whether some tensor is not contiguous
        self.marks: object = None  # of the state, when it was last planned
        self.present: list[bool] = []
        self.batches: list[Batch] = []
        self.reads_gradients = False  # whether the operator may take them from the parameters
        self.calls: dict[object, list[Call]] = {}
        # Under step_in_backward, the batches and calls of each bucket, by which gradients it has.
        self._buckets: dict[bytes, tuple[list[Batch], dict[object, list[Call]]]] = {}
        state.follow(request)
        if request.options.capturable:
            graphs.replays.provide(request.params)

    def take_over(self, request: Request) -> bool:
        """Serves a new request from now on, and returns True, if only its numbers differ."""
        old = self.request
        if not (
            same_objects(old.params, request.params)
            and _same_placement(old.placement, request.placement)
            and (old.group_of, old.options) == (request.group_of, request.options)
            and old.prepared is request.prepared
            and self._need_clip == need_clip(request.params)
            and same_objects(*([group.clip for group in r.groups] for r in (old, request)))
            and list(map(_form, old.groups)) == list(map(_form, request.groups))
        ):
            return False
        self.calls = {}
        self._buckets = {key: (batches, {}) for key, (batches, _) in self._buckets.items()}
        self.request = request
        return True

    def _extend(self, grads: Grads, positions: list[int]) -> None:
        """Checks these parameters by name, provides their state, and adds them."""
        fw, request = self._fw, self.request
        if request.placement is not None:
            grads = fw.local_gradients(request.params, grads)
        wanted: dict[int, StateRequest] = {}
        for position in positions:
            want = request.wanted(fw, position)
            key = identity(fw, want.weight) if want.spec.numel else id(want.param)
            if (first := self._first_with.setdefault(key, position)) > position:
                raise Refused("a weight is tied to a later one")  # a new plan steps the earlier
            if first == position:
                wanted[position] = want
                _check_gradient(fw, want, grads[position])
            elif _tie_holds(fw, request.weights, grads, position, first):
                self._tied[position] = first
            else:
                raise self._shared_memory(first, position, "are the same memory")
        for position, found in zip(wanted, self._state.provide([*wanted.values()]), strict=True):
            self._add(position, found, grads[position])
        for state in self._state_of.values():
            state.let_go(fw)
        if self._copied:
            self._refuse_overlaps()

    def _add(self, position: int, found: Steppable, grad: Any) -> None:
        fw, request, (spec, record, order) = self._fw, self.request, found
        weight, param = request.weights[position], request.params[position]
        group = request.groups[request.group_of[position]]
        state = self._state_of.setdefault(self._sites[position], _SiteState())
        row = plan_row(request, position, spec, record, lambda v: state.add(memory_of(v)))
        row["scope"] = self._scope_of.get(id(group.clip), 0) * self._need_clip[position]
        row["grad_dtype"] = _core.FLOAT_DTYPES[fw.dtype(grad)]
        row["step_offset"] = self._state.step_offset
        if order:
            row["shape"] = _core.shape_code([spec.shape[axis] for axis in order])
        if request.prepared or kind_of(group.clip) == "adaptive" or request.rule is PREPARE:
            place = (request.prepared or self._guards.clip_states).place(param)
            row["clip_at"], row["clip_offset"] = state.add_row(*place)
        if request.options.capturable:
            place = self._graphs.replays.place(param)
            row["replay_at"], row["replay_offset"] = state.add_row(*place)
        self._table[position], self._planned[position] = _in_order(row), True
        if order:
            self._orders[position] = order
        if not fw.is_contiguous(fw.permute(weight, order) if order else weight):
            self._copied.append(position)
        if order or not (
            fw.is_contiguous(weight) and (fw.is_sparse(grad) or fw.is_contiguous(grad))
        ):
            self._is_staged = True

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

    def select(self, grads: Grads, buffers: dict[Site, StepBuffers]) -> None:
        """Sorts the parameters that have a gradient now into one batch for each site."""
        fw, request, present = self._fw, self.request, are_present(grads)
        if (key := bytes(present)) in self._buckets:
            self.present, (self.batches, self.calls) = present, self._buckets[key]
            return
        has_grad = np.array(present, bool)
        new = np.flatnonzero(has_grad & ~self._planned).tolist()
        earlier_sites = list(self._state_of)
        self._extend(grads, [position for position in new if position not in self._tied])
        sites = list(self._state_of) or self._sites[:1] or [Site(fw.default_device())]
        self._guards.counters.provide(sites)
        chosen, batches = self._planned & has_grad, []
        any_double = (self._table["grad_dtype"][chosen] == _core.FLOAT_DTYPES["float64"]).any()
        if request.options.step_in_backward:  # All buckets share one vector of norms.
            any_double = "float64" in map(fw.dtype, request.weights)
        for site in sites:
            work = buffers[site] = buffers.get(site) or StepBuffers(fw, site)
            here = self._planned & (self._site_number == self._number_of.get(site, -1))
            elements = int(self._table["numel"][here].sum())
            work.fit(
                _core.workspace_words(int(here.sum()), elements, len(request.groups)),
                1 + len(self._clips) + len(present),
                "float64" if any_double else "float32",
            )
            positions = np.flatnonzero(here & chosen).tolist()
            orders = enumerate(map(self._orders.get, positions)) if self._orders else ()
            table = self._table[here & chosen].view(np.int64).reshape(-1, len(_core.PLAN_FIELDS))
            batches.append(
                Batch(
                    fw,
                    work,
                    chosen=(here & chosen).tolist(),
                    weights=list(map(request.weights.__getitem__, positions)),
                    table=fw.from_numpy(table),
                    handles=self._state_of.get(site, _SiteState()).handles,
                    orders=[(index, order) for index, order in orders if order],
                )
            )
        norms = batches[0].work.norms
        self.results = Results(norms, 1 + len(self._clips), request.params)
        scopes = enumerate(self._clips, 1)
        self.clip_norms = [(c, (norms, i)) for i, c in scopes if isinstance(c, GlobalNormClip)]
        self.marks, self.calls = self._state.marks(), {}
        self.present, self.batches = present, batches
        if request.options.step_in_backward:
            if len(self._buckets) > len(present) or list(self._state_of) != earlier_sites:
                self._buckets.clear()
            self._buckets[key] = batches, self.calls
        is_simple = len(batches) == 1 and not (request.placement or request.rule.has_two_stages)
        self.reads_gradients = is_simple and not (self._is_staged or self._tied)

    def list_calls(self, mode: Mode, settings: Tensor, skips: SkipReport, step: Step) -> list[Call]:
        fw, request, placement = self._fw, self.request, self.request.placement
        is_sharded = placement is not None and any(placement.axes)
        lasting: dict[Batch, Operands] = {}
        for batch, counters in zip(
            self.batches, self._guards.counters.by_site.values(), strict=True
        ):
            work, given, rates = batch.work, [group.rate for group in request.groups], []
            if any(are_present(given)):
                none = fw.empty([0], "float64", work.device)
                rates = [none if rate is None else rate for rate in given]
            alarm = alarms.get((fw.name, work.device, is_sharded)) if mode.alarms else None
            cell = None if alarm is None else alarm.cell
            if request.is_clip:
                cell, step.alarm_time = arm(fw, work.device, is_sharded, False)
            # A member's skips are reported by its CombinedOptimizer, and a clip skips nothing.
            is_silent = lasting or request.prepared or request.is_clip
            notice = None if is_silent else skips.notice_on(work.device).tensor
            present = work.present if len(self.batches) > 1 or placement is not None else None
            first = work.workspace, (), work.sums, work.norms, batch.weights, batch.handles, rates
            more = batch.table, settings, counters, None, None, None, cell, notice
            lasting[batch] = Operands._make((*first, *more, present))
        calls = list_calls(fw, request, lasting, 1 + len(self._clips), self._is_staged, mode, step)
        ties = [(a, b) for a, b in self._tied.items() if request.params[a] is not request.params[b]]
        return [partial(_check_tie, fw, request, *tie) for tie in ties] + calls

    def stepped(self) -> list[StateRequest]:
        chosen = self._planned & np.array(self.present, bool)
        return [self.request.wanted(self._fw, i) for i in np.flatnonzero(chosen).tolist()]

    def memory(self) -> object:
        """Returns all that the calls read or write, beside the parameters' own state."""
        return list(self.calls.values()), list(self._state_of.values())


def _check_tie(fw: Framework, request: Request, a: int, b: int, step: Step) -> None:
    """Two Parameter objects have one memory, and one of them is stepped for both."""
    grads = [None if grad is None else fw.local(grad) for grad in step.grads]
    if not _tie_holds(fw, request.weights, grads, a, b):
        raise Refused("two weights are no longer tied")


def _same_placement(a: Placement | None, b: Placement | None) -> bool:
    if a is None or b is None:
        return a is b
    return same_objects(a.local, b.local) and a.same_layout(b)


def _check_gradient(fw: Framework, wanted: StateRequest, grad: Any) -> None:
    name, spec = f"the gradient of {wanted.name}", wanted.spec
    if not fw.is_tensor(grad):
        raise TypeError(f"{name} must be a tensor, got {type(grad).__name__}")
    is_sparse = fw.is_sparse(grad) and wanted.group.sparse != "refused"
    if not (is_sparse or fw.all_dense([grad])):
        other = "another optimizer than Muon and " if wanted.group.matrices else ""
        raise TypeError(
            f"{name} is {fw.why_not_dense(grad)}. If it is an embedding's, build that with "
            f"sparse=False, or step only its rows with {other}lazy_mode=True."
        )
    if is_sparse and spec.is_packed and wanted.group.is_lazy:
        raise ValueError(
            f"{name} is sparse, and lazy_mode=True cannot step its rows alone with "
            "moment_dtype='int8', whose blocks span several rows. Give the embeddings a group with "
            "moment_dtype='bfloat16'."
        )
    fw.check_float(name, grad)
    if not is_sparse and tuple(grad.shape) != spec.shape:  # The operator checks the rows.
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
