"""What can be worked out once about an optimizer's step, and then reused.

A plan holds no pointer. The operator checks each weight and gradient against the plan in every
call, and a refusal makes the engine plan again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from twinstep import _core
from twinstep._core import same_objects
from twinstep.core.clip import GlobalNormClip
from twinstep.core.framework import Device, Framework, Tensor
from twinstep.core.layout import Order, identity, is_aligned
from twinstep.core.notices import Notice
from twinstep.core.options import Group, Options
from twinstep.core.ranks import Axes, Spread, agreed, counts_here, spread_of
from twinstep.core.state import Form, Slot, StateStore, Wanted

# Of a ts_plan_row.
_NUMEL, _GRAD_DTYPE = 3, 5


class Request(NamedTuple):
    """An optimizer's parameters and settings at this moment."""

    params: list[Tensor]
    group_of: list[int]  # for each parameter
    groups: list[Group]
    options: Options
    spread: Spread | None = None
    apart: Axes = ()  # ranks that hold other parameters
    labels: Mapping[int, str] | None = None  # for errors, where a model has better names

    @property
    def weights(self) -> list[Tensor]:
        return self.params if self.spread is None else self.spread.local

    def over_ranks(self, fw: Framework, *declarations: Axes) -> "Request":
        """With whatever the clips, the parameters and the declarations say of other ranks."""
        clips = (g.clip._apart for g in self.groups if isinstance(g.clip, GlobalNormClip))
        apart = agreed([self.apart, *declarations, *clips])
        if self.spread is not None:  # by DistributedFusedAdam, whose own ranks share one norm
            own = {ranks.members for axes in self.spread.axes for ranks in axes}
            if any(
                set(r.members) >= set(members) and r.members != members
                for r in apart
                for members in own
            ):
                raise ValueError(
                    "beside DistributedFusedAdam, the process_group of a clip or scaler names only "
                    "the ranks that hold other layers"
                )
            apart = tuple(ranks for ranks in apart if ranks.members not in own)
            pairs = zip(self.params, self.spread.counted, strict=True)
            counted = [first_copy and counts_here(param, apart) for param, first_copy in pairs]
            return self._replace(spread=self.spread._replace(counted=counted), apart=apart)
        spread = spread_of(fw, self.params, apart)
        return self if spread is None else self._replace(spread=spread, apart=apart)

    def name(self, position: int) -> str:
        if self.labels and position in self.labels:
            return self.labels[position]
        label = getattr(self.params[position], "name", None)
        return f"parameter {position}" + (f" ({label})" if label else "")

    def wanted(self, fw: Framework, position: int) -> Wanted:
        weight, name = self.weights[position], self.name(position)
        amsgrad = bool(self.groups[self.group_of[position]].amsgrad)
        form = Form.of(fw, name, weight, self.options, amsgrad)
        return Wanted(name, self.params[position], form, weight)


class Site(NamedTuple):
    """Parameters on one device whose sums are added up over the same ranks."""

    device: Device
    axes: Axes = ()


class Ledger:
    """One site's scratch space and results. Its addresses last for as long as its sizes do."""

    def __init__(self, fw: Framework, site: Site, old: "Ledger | None") -> None:
        device = site.device
        self._fw, self.device, self.axes = fw, device, site.axes
        self.counters = fw.full(3, 0, "int64", device)  # skipped: now, in all, in a row
        if old is not None:
            fw.assign(self.counters, old.counters)
        self.notice = Notice(fw, device)
        self.workspace = self.norms = fw.empty([0], "int64", device)

    def fit(self, words: int, cells: int, norm_dtype: str) -> None:
        fw = self._fw
        if fw.numel(self.workspace) < words:
            self.workspace = fw.empty([words], "int64", self.device)
        if (fw.numel(self.norms), fw.dtype(self.norms)) != (cells, norm_dtype):
            fw.refuse_capture("a step whose parameters or dtypes differ from the last eager one's")
            # Side by side, so that one collective carries both.
            self.exchanged = fw.full(2 * cells, 0, "float64", self.device)
            self.sums, self.present = (fw.view(self.exchanged, i, [cells]) for i in (0, cells))
            self.norms = fw.full(cells, 0, norm_dtype, self.device)


@dataclass
class Share:
    """The parameters of one site that have a gradient, and the operator's arguments for them."""

    ledger: Ledger
    buffers: list[Tensor]
    positions: list[int]
    weights: list[Tensor]
    table: Tensor
    orders: list[tuple[int, Order]]  # by index in `weights`


@dataclass
class Plan:
    request: Request
    need_clip: list[bool]
    clips: list[Any]  # scope i + 1 is clips[i]'s
    slots: dict[int, Slot]  # by position
    rows: dict[int, tuple[int, ...]]  # by position: a ts_plan_row
    sites: list[Site]  # by position
    buffers: dict[Site, list[Tensor]]
    tied: dict[int, int]  # a position that is not stepped -> the earlier one that it is tied to
    staged: bool  # whether some tensor is not contiguous, or some weight not aligned
    present: list[bool] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)

    @classmethod
    def build(
        cls,
        fw: Framework,
        store: StateStore,
        request: Request,
        grads: Sequence[Tensor | None],
        need_clip: list[bool],
    ) -> "Plan":
        """Checks everything by name, and makes state for the parameters that have a gradient.

        Those with state but without a gradient are planned too, so that a gradient that comes and
        goes needs no new plan.
        """
        params, weights, spread = request.params, request.weights, request.spread
        wanted: dict[int, Wanted] = {}
        grad_dtypes: dict[int, str] = {}
        tied: dict[int, int] = {}
        first_with: dict[object, int] = {}
        for position, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad is None and id(param) not in store.slots:
                continue
            want = request.wanted(fw, position)
            key = identity(fw, want.weight) if want.form.numel else id(param)
            if (first := first_with.setdefault(key, position)) != position:
                if not _tie_holds(fw, weights, grads, position, first):
                    raise ValueError(
                        f"{request.name(first)} and {want.name} are the same memory, but have "
                        "different gradients. Tie weights by using one Parameter in both places."
                    )
                tied[position] = first
                continue
            if grad is not None:
                _check_gradient(fw, want, grad)
            wanted[position] = want
            grad_dtypes[position] = want.form.dtype if grad is None else fw.dtype(grad)

        if store.missing(list(wanted.values())):
            fw.refuse_capture("creating optimizer state (run one eager step first)")
        store.provide(list(wanted.values()))
        store.slots = {id(w.param): store.slots[id(w.param)] for w in wanted.values()}

        clips = list({id(g.clip): g.clip for g in request.groups if g.clip is not None}.values())
        scope_of = {id(clip): scope for scope, clip in enumerate(clips, 1)}
        slots = {position: store.slots[id(w.param)] for position, w in wanted.items()}
        axes = spread.axes if spread else [()] * len(params)
        sites = [Site(fw.device(weight), over) for weight, over in zip(weights, axes, strict=True)]
        # Every rank joins the same collectives in the same order, with or without gradients.
        indices: dict[Site, dict[int, tuple[int, Tensor]]] = {s: {} for s in sites if s.axes}
        rows = {}
        for position, slot in slots.items():
            form, group = slot.form, request.group_of[position]
            known = indices.setdefault(sites[position], {})
            places: list[int] = []
            for buffer, offset in (slot.header, slot.moments, slot.master or slot.header):
                places += known.setdefault(id(buffer), (len(known), buffer))[0], offset
            scope = scope_of.get(id(request.groups[group].clip), 0) if need_clip[position] else 0
            dtypes = _core.FLOAT_DTYPES[form.dtype], _core.FLOAT_DTYPES[grad_dtypes[position]]
            master = _core.MASTERS[form.master]
            storage = (form.numel, *dtypes, master, form.amsgrad, *places)
            shard = (spread.origins[position], spread.counted[position]) if spread else (0, True)
            rows[position] = (position, group, scope, *storage, *shard)
        buffers = {site: [b for _, b in known.values()] for site, known in indices.items()}
        tensors = [t for p in slots for t in (weights[p], grads[p]) if t is not None]
        staged = not all(map(fw.is_contiguous, tensors))
        staged |= not all(is_aligned(fw, weights[p]) for p in slots)
        return cls(request, need_clip, clips, slots, rows, sites, buffers, tied, staged)

    def suits(self, request: Request, need_clip: list[bool]) -> bool:
        old = self.request
        return (
            same_objects(old.params, request.params)
            and _same_spread(old.spread, request.spread)
            and (old.group_of, old.options) == (request.group_of, request.options)
            and self.need_clip == need_clip
            and len(old.groups) == len(request.groups)
            and all(
                a.clip is b.clip and a.amsgrad == b.amsgrad
                for a, b in zip(old.groups, request.groups, strict=True)
            )
        )

    def covers(self, fw: Framework, grads: Sequence[Tensor | None], present: list[bool]) -> bool:
        if not all(
            _tie_holds(fw, self.request.weights, grads, *pair) for pair in self.tied.items()
        ):
            return False
        return present == self.present or all(
            position in self.rows or position in self.tied
            for position, has_grad in enumerate(present)
            if has_grad
        )

    def select(self, fw: Framework, present: list[bool], ledgers: dict[Site, Ledger]) -> None:
        """Narrows the plan to the parameters that have a gradient now."""
        chosen = [position for position in self.rows if present[position]]
        double = _core.FLOAT_DTYPES["float64"]
        any_double = any(self.rows[position][_GRAD_DTYPE] == double for position in chosen)
        shares = []
        weights = self.request.weights
        for site, ledger in ledgers.items():
            slots = {p: slot for p, slot in self.slots.items() if self.sites[p] == site}
            elements = sum(self.rows[position][_NUMEL] for position in slots)
            ledger.fit(
                _core.workspace_words(len(slots), elements, len(self.request.groups)),
                1 + len(self.clips) + len(present),
                "float64" if any_double else "float32",
            )
            positions = [position for position in chosen if position in slots]
            table = np.array([self.rows[position] for position in positions], np.int64)
            shares.append(
                Share(
                    ledger,
                    self.buffers.get(site, []),
                    positions,
                    [weights[position] for position in positions],
                    fw.from_numpy(table),
                    [(i, order) for i, p in enumerate(positions) if (order := slots[p].order)],
                )
            )
        self.present, self.shares = present, shares


def _same_spread(a: Spread | None, b: Spread | None) -> bool:
    if a is None or b is None:
        return a is b
    return same_objects(a.local, b.local) and a.same_layout(b)


def _check_gradient(fw: Framework, wanted: Wanted, grad: Tensor) -> None:
    name, form = f"the gradient of {wanted.name}", wanted.form
    if not fw.is_tensor(grad):
        raise TypeError(f"{name} must be a tensor, got {type(grad).__name__}")
    if not fw.all_dense([grad]):
        raise TypeError(
            f"{name} is sparse, or sharded unlike its weight. Build an embedding with "
            "sparse=False, or give its weight to a sparse optimizer."
        )
    fw.check_float(name, grad)
    if tuple(grad.shape) != form.shape:
        raise ValueError(f"{name} must have shape {list(form.shape)}, got {list(grad.shape)}")
    if form.numel and fw.device(grad) != form.device:
        raise ValueError(f"{name} must be on device {form.device}, got {fw.device(grad)}")


def _tie_holds(
    fw: Framework, params: Sequence[Tensor], grads: Sequence[Tensor | None], a: int, b: int
) -> bool:
    """Whether stepping `b` does all that there is to do for `a`."""
    if params[a] is params[b] or grads[a] is None:
        return True
    return grads[b] is not None and all(
        identity(fw, tensors[a]) == identity(fw, tensors[b]) for tensors in (params, grads)
    )
