"""Operations on gradients alone: norm, clip and unscale."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from twinstep import _core
from twinstep._core import APPLY, DECIDE, MEASURE, are_plain, are_present
from twinstep.core.atomic import Action
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.ranks import Axes
from twinstep.core.framework.strides import Staging, identity, memory_order
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.gradients.alarms import arm
from twinstep.core.gradients.find import (
    Grads,
    gradients_of,
    replace_gradients,
    without_missing,
    writable,
)
from twinstep.core.gradients.placement import Site, is_whole, placement_of, refuse_parts
from twinstep.core.gradients.total import merge_verdict, new_verdict, total_of

LOSSY_UNSCALE = (
    "unscaling float16 gradients in place loses their small values. Without unscale_, and with the "
    "clip as its grad_clip, scaler.step(FusedAdamW(...)) unscales and clips in float32."
)

_PassTensors = tuple[Tensor, list[Tensor], Tensor, Tensor]
_dtype, _grad = operator.attrgetter("dtype"), operator.attrgetter("grad")
_is_present = functools.partial(operator.is_not, None)


def _stored_values(fw: Framework, sparse: Tensor, written: bool) -> Tensor:
    """A gradient that will be written is `writable` already."""
    return fw.sparse_values(sparse) if written else fw.merged_values(sparse)


class _Batch(NamedTuple):
    """The gradients of one site, which one call of an operator handles."""

    site: Site
    counted: bool  # False for copies that another rank counts
    positions: Sequence[int]
    workspace: Tensor
    grads: list[Tensor]
    sums: Tensor
    norms: Tensor

    @property
    def operands(self) -> _PassTensors:
        return self.workspace, self.grads, self.sums, self.norms


def _scratch(fw: Framework, device: Device, grads: list[Tensor], norm_dtype: str) -> _PassTensors:
    """Returns the workspace, the gradients, the sums and the norms."""
    words, cells = _core.workspace_words(len(grads), fw.elements(grads), 1), 1 + len(grads)
    workspace, sums = fw.empty([words], "int64", device), fw.empty([cells], "float64", device)
    return workspace, grads, sums, fw.empty([cells], norm_dtype, device)


def _batch(
    fw: Framework,
    site: Site,
    counted: bool,
    positions: Sequence[int],
    grads: list[Tensor],
    norm_dtype: str,
) -> _Batch:
    fw.check_device(site.device)
    return _Batch(site, counted, positions, *_scratch(fw, site.device, grads, norm_dtype))


class Gradients:
    """Gradients made ready for one operator: dense, contiguous, each once, and sorted by where
    they are. The ranks of `mp_groups` hold other parameters."""

    def __init__(
        self,
        fw: Framework,
        params: Sequence[Tensor],
        grads: Grads,
        written: bool,
        mp_groups: Axes = (),
    ) -> None:
        refuse_parts(fw, params, mp_groups)
        mp_groups = mp_groups or fw.stages_of(params)
        self._fw, self._mp_groups = fw, mp_groups
        self._count = len(params)
        self._staging = Staging(fw)
        placement = placement_of(fw, params, mp_groups)
        if placement is not None:
            params, grads = placement.local, fw.local_gradients(params, grads)
        elif fw.any_spread(without_missing(grads)):  # as in Paddle, for a plain parameter
            grads = fw.local_gradients(params, grads)
        present = are_present(grads)
        positions = list(compress(range(len(params)), present))
        dense = without_missing(grads)
        if not fw.all_dense(dense):
            dense = [g if fw.all_dense([g]) else _stored_values(fw, g, written) for g in dense]

        self.dtypes = set(map(fw.dtype_name, set(map(_dtype, dense))))
        if not self.dtypes <= _core.FLOAT_DTYPES.keys():
            for position, grad in zip(positions, dense, strict=True):
                fw.check_float(f"the gradient of parameter {position}", grad)
        if len(set(map(fw.address, dense))) != len(dense):
            positions, dense = self._each_once(params, positions, dense, written)
        if not all(map(fw.is_contiguous, dense)):
            orders = [memory_order(fw, grad) for grad in dense]
            dense = [fw.permute(g, o) if o else g for g, o in zip(dense, orders, strict=True)]
            dense = self._staging.contiguous(dense, written)

        devices = fw.devices(dense)
        distinct = list(dict.fromkeys(devices)) or [
            fw.device(params[0]) if params else fw.default_device()
        ]
        norm_dtype = "float64" if "float64" in self.dtypes else "float32"
        self._split = len(distinct) > 1 or placement is not None
        if not self._split:
            self._batches = [_batch(fw, Site(distinct[0]), True, positions, dense, norm_dtype)]
            return
        if len(distinct) > 1:
            fw.refuse_capture("a norm over several devices")
        # Every rank joins the same collectives in the same order, with or without gradients.
        axes = dict.fromkeys(placement.axes if placement and params else [()])
        keys: list[tuple[Device, Axes, bool]] = [
            (device, placement.axes[at], placement.counted[at]) if placement else (device, (), True)
            for at, device in zip(positions, devices, strict=True)
        ]
        self._batches = []
        for key in dict.fromkeys([*((distinct[0], over, True) for over in axes), *keys]):
            chosen = list(map(key.__eq__, keys))
            own = list(compress(positions, chosen)), list(compress(dense, chosen))
            self._batches.append(_batch(fw, Site(*key[:2]), key[2], *own, norm_dtype))

    def _each_once(
        self, params: Sequence[Tensor], positions: list[int], grads: list[Tensor], written: bool
    ) -> tuple[list[int], list[Tensor]]:
        """A tied weight counts once. Autograd can also give two different weights one gradient
        tensor: that counts for each, and a copy takes the second write."""
        fw = self._fw
        weights_of: dict[object, set[object]] = {}
        kept = {}
        for position, grad in zip(positions, grads, strict=True):
            weights = weights_of.setdefault(identity(fw, grad), set())
            weight = identity(fw, params[position])
            if weight not in weights:
                kept[position] = fw.copy(grad) if weights and written else grad
                weights.add(weight)
        return list(kept), list(kept.values())

    def _run(self, op: str, batch: _Batch, *numbers: float) -> None:
        tensors: tuple[object, ...] = batch.operands
        if op == "clip":
            is_sharded = any(each.site.axes for each in self._batches)
            alarm, time = arm(self._fw, batch.site.device, is_sharded, bool(self._mp_groups))
            tensors, numbers = (*tensors, alarm), (*numbers[:-1], time, numbers[-1])
        self._fw.run(op, batch.site.device, tensors, numbers)

    def _measure(self, op: str, numbers: tuple[float, ...], per_tensor: bool) -> Tensor:
        """The sum over all sites and ranks, and with `per_tensor` each parameter's after it."""
        fw, by_maximum = self._fw, numbers[0] == math.inf
        device = self._batches[0].site.device
        parts = []
        for batch in self._batches:
            self._run(op, batch, *numbers, MEASURE)
            sums = fw.convert(batch.sums, None, device)
            with fw.working_on(device):
                if per_tensor:
                    own, sums = sums, fw.full(1 + self._count, 0, "float64", device)
                    sums[[0, *(1 + position for position in batch.positions)]] = own
                sums = sums if per_tensor else fw.view(sums, 0, [1])
                sums = sums if batch.counted else sums * 0
            parts.append((batch.site.axes, sums))
        total = total_of(fw, parts, by_maximum)
        total_of(fw, [(self._mp_groups, fw.view(total, 0, [1]))], by_maximum)
        return total

    def _run_over_total(self, op: str, numbers: tuple[float, ...], later_phases: int) -> Tensor:
        """Returns a vector that starts with the norm."""
        if self._split:
            total = self._measure(op, numbers, per_tensor=False)
            for batch in self._batches:
                self._fw.assign(self._fw.view(batch.sums, 0, [1]), total)
        for batch in self._batches:
            self._run(op, batch, *numbers, later_phases | (0 if self._split else MEASURE))
        return self._batches[0].norms

    def norm(self, norm_type: float) -> Tensor:
        return self._fw.view(self._run_over_total("norm", (norm_type,), DECIDE), 0, [])

    def norms(self, norm_type: float) -> Tensor:
        """One for each parameter: 0 where there is no gradient, or it was listed before."""
        fw, first = self._fw, self._batches[0]
        if not self._split and len(first.grads) == self._count:
            return fw.view(self._run_over_total("norm", (norm_type,), DECIDE), 1, [self._count])
        fw.refuse_capture("per_tensor=True with a missing or sharded gradient")
        sums = self._measure("norm", (norm_type,), per_tensor=True)
        norms = fw.empty([1 + self._count], fw.dtype(first.norms), first.site.device)
        self._run("norm", first._replace(grads=[], sums=sums, norms=norms), norm_type, DECIDE)
        return fw.view(norms, 1, [self._count])

    def clip(self, numbers: tuple[float, ...]) -> Tensor:
        norms = self._run_over_total("clip", numbers, DECIDE | APPLY)
        self._staging.write_back()
        return norms

    def unscale(self, scale: Tensor | None, verdict: Tensor, done: Action = lambda: None) -> None:
        """Divides by the scale, and raises `verdict` by what that leaves on any rank.

        With a new verdict, an interruption leaves either no gradient divided, or all of them
        divided and `done` called.
        """
        fw, calls = self._fw, []
        for batch in self._batches:
            device = batch.site.device
            direct = len(self._batches) == 1 and device == fw.device(verdict)
            local_scale = None if scale is None else fw.convert(scale, None, device)
            tensors = (*batch.operands, local_scale, verdict if direct else new_verdict(fw, device))
            calls.append((functools.partial(fw.run, "unscale", device, tensors), tensors[-1]))

        def finish(remaining: Sequence[tuple[Callable[..., None], Tensor]]) -> None:
            for run, _ in remaining:
                run((MEASURE | DECIDE,))
            for _, local in calls:
                if local is not verdict:
                    merge_verdict(fw, verdict, local)
            self._staging.write_back()
            done()

        for run, _ in calls if self._split else ():  # Every site is checked before any writes.
            run((0,))
        try:
            finish(calls)
        except BaseException:
            # A site's verdict is negative until its operator has run.
            if not fw.is_capturing():
                remaining = [call for call in calls if call[1].item() < 0]
                if len(remaining) < len(calls):
                    finish(remaining)
            raise
        axes = [ranks for batch in self._batches for ranks in batch.site.axes]
        for ranks in dict.fromkeys([*axes, *self._mp_groups]):
            ranks.all_reduce(verdict, maximum=True)


def _clip_at_once(
    fw: Framework, op: str, given: list[Tensor], device: Device, numbers: tuple[float, ...]
) -> Tensor | None:
    """Leaves it to the operator to look at each gradient, which here would take longer than the
    clip. Returns None if it has refused one."""
    workspace, _, sums, norms = _scratch(fw, device, given, "float32")
    alarm, time = arm(fw, device, False, False)
    try:
        tensors = workspace, given if op == "clip" else fw.held(given), sums, norms, alarm
        fw.run(op, device, tensors, (*numbers, time, MEASURE | DECIDE | APPLY))
    except Refused:
        return None
    return norms


def clip(
    fw: Framework, params: list[Tensor], grads: Grads, numbers: tuple[float, ...], mp_groups: Axes
) -> tuple[Tensor, Grads]:
    """Clips in place. `numbers` are those of `ts_clip`: the order, limit, eps and `always`.

    Returns a vector that starts with the norm, and the gradients, of which those that were not
    `writable` have been replaced.
    """
    refuse_parts(fw, params, mp_groups)
    given = without_missing(grads)
    if given and is_whole(fw, params, mp_groups) and fw.ops_can_judge(given):
        norms = _clip_at_once(fw, "clip", given, fw.device(given[0]), numbers)
        if norms is not None:
            return norms, grads
    grads = writable(fw, params, grads)
    return Gradients(fw, params, grads, True, mp_groups).clip(numbers), grads


def clip_own(
    fw: Framework, params: list[Tensor], numbers: tuple[float, ...], mp_groups: Axes
) -> Tensor:
    """The same for the parameters' own gradients. It returns only the vector."""
    refuse_parts(fw, params, mp_groups)
    is_simple = are_plain(params, fw.plain_types) and is_whole(fw, params, mp_groups)
    if is_simple and (first := next(filter(_is_present, map(_grad, params)), None)) is not None:
        norms = _clip_at_once(fw, "clip_parameters", params, fw.device(first), numbers)
        if norms is not None:
            return norms
    norms, clipped = clip(fw, params, grads := gradients_of(params), numbers, mp_groups)
    replace_gradients(fw, params, grads, clipped)
    return norms
