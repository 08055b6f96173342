"""Operations on gradients alone: norm, clip and unscale."""

import functools
import math
import operator
from collections.abc import Generator, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

from twinstep import _core
from twinstep._core import APPLY, DECIDE, MEASURE
from twinstep.core import checks
from twinstep.core.framework import Device, Framework, Tensor
from twinstep.core.layout import Staging, identity, is_expanded, memory_order
from twinstep.core.notices import warn
from twinstep.core.ranks import Axes, declared, refuse_owned, spread_of

LOSSY_UNSCALE = (
    "unscaling float16 gradients in place loses their small values. With a ClipGradByGlobalNorm as "
    "its grad_clip, scaler.step(FusedAdamW(...)) unscales and clips in float32."
)

_grad = operator.attrgetter("grad")
_dtype = operator.attrgetter("dtype")


def parameter_list(fw: Framework, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if fw.is_tensor(parameters):
        return [parameters]
    if not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be tensors, got {type(parameters).__name__}")
    params = list(parameters)
    if not params and isinstance(parameters, Generator):
        warn("`parameters` is an empty generator; has it been used up?")
    for sample in dict(zip(map(type, params), params, strict=True)).values():
        if not fw.is_tensor(sample):
            raise TypeError(f"parameters must be tensors, got {type(sample).__name__}")
    return params


def are_present(values: Iterable[Any]) -> list[bool]:
    return list(map(operator.is_not, values, repeat(None)))


def gradients_of(params: Sequence[Tensor]) -> list[Tensor | None]:
    """`main_grad` where a parameter has one, else `grad`."""
    main = list(map(getattr, params, repeat("main_grad"), repeat(None)))
    if not any(are_present(main)):
        return list(map(_grad, params))
    return [p.grad if grad is None else grad for p, grad in zip(params, main, strict=True)]


def need_clip(params: Sequence[Tensor]) -> list[bool]:
    return list(map(getattr, params, repeat("need_clip"), repeat(True)))


def writable(
    fw: Framework, params: Sequence[Tensor], grads: list[Tensor | None]
) -> list[Tensor | None]:
    """Gradients that hold each element once: sparse ones merged, partial ones reduced, and those
    that autograd expanded copied. The list itself, if they all did."""
    given = list(compress(grads, are_present(grads)))
    if fw.all_dense(given) and all(map(fw.is_contiguous, given)):
        return grads

    def each_once(param: Tensor, grad: Tensor) -> Tensor:
        if fw.all_dense([grad]):
            return fw.copy(grad) if is_expanded(fw, grad) else grad
        return fw.merge_sparse(grad) if fw.local(grad) is grad else fw.reduced(param, grad)

    return [g if g is None else each_once(p, g) for p, g in zip(params, grads, strict=True)]


def own_gradients(fw: Framework, params: Sequence[Tensor]) -> list[Tensor | None]:
    """The parameters' gradients, made `writable` where they are."""
    grads = gradients_of(params)
    if (better := writable(fw, params, grads)) is grads:
        return grads
    for param, old, new in zip(params, grads, better, strict=True):
        if new is not old:
            if getattr(param, "main_grad", None) is None:
                fw.drop_gradient(param)  # or Paddle would copy into the old one's strides
                param.grad = new
            else:
                param.main_grad = new
    return gradients_of(params)


def local_gradients(
    fw: Framework, params: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    pairs = zip(params, grads, strict=True)
    return [None if grad is None else fw.local(fw.reduced(param, grad)) for param, grad in pairs]


def _stored_values(fw: Framework, sparse: Tensor, written: bool) -> Tensor:
    """A gradient that will be written is `writable` already."""
    return fw.sparse_values(sparse if written else fw.merge_sparse(sparse))


def total_of(fw: Framework, sums: Sequence[Tensor], by_maximum: bool = False) -> Tensor:
    """Of several devices' sums, on the first one's device."""
    device = fw.device(sums[0])
    parts = [fw.convert(part, None, device) for part in sums]
    with fw.working_on(device):
        return functools.reduce(fw.maximum if by_maximum else operator.add, parts)


def new_verdict(fw: Framework, device: Device) -> Tensor:
    """-1 until a gradient is measured; then 0, or 1 after an overflow."""
    return fw.full(1, -1, "float64", device)


def merge_verdict(fw: Framework, verdict: Tensor, other: Tensor) -> None:
    other = fw.convert(other.reshape([1]), "float64", fw.device(verdict))
    fw.assign(verdict, fw.maximum(verdict, other))


class _Site(NamedTuple):
    device: Device
    axes: Axes = ()
    counted: bool = True


class _Share(NamedTuple):
    """The gradients of one site, and an operator's first four arguments for them."""

    site: _Site
    positions: Sequence[int]
    workspace: Tensor
    grads: list[Tensor]
    sums: Tensor
    norms: Tensor


class Gradients:
    """Gradients made ready for one operator: dense, contiguous, each once, and sorted by where
    they are. The ranks that are `apart` hold other parameters."""

    def __init__(
        self,
        fw: Framework,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        written: bool,
        apart: Axes = (),
    ) -> None:
        refuse_owned(params)
        self._fw, self._apart = fw, apart
        self._count = len(params)
        self._staging = Staging(fw)
        spread = spread_of(fw, params, apart)
        if spread is not None:
            params, grads = spread.local, local_gradients(fw, params, grads)
        present = are_present(grads)
        positions = list(compress(range(len(params)), present))
        dense = list(compress(grads, present))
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
        self._split = len(distinct) > 1 or spread is not None
        if not self._split:
            self._shares = [self._share(_Site(distinct[0]), positions, dense)]
            return
        if len(distinct) > 1:
            fw.refuse_capture("a norm over several devices")
        # Every rank joins the same collectives in the same order, with or without gradients.
        axes = dict.fromkeys(spread.axes if spread and params else [()])
        members: dict[_Site, list[int]] = {_Site(distinct[0], over): [] for over in axes}
        for index, (position, device) in enumerate(zip(positions, devices, strict=True)):
            place = (spread.axes[position], spread.counted[position]) if spread else ((), True)
            members.setdefault(_Site(device, *place), []).append(index)
        self._shares = [
            self._share(site, [positions[i] for i in indices], [dense[i] for i in indices])
            for site, indices in members.items()
        ]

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

    def _share(self, site: _Site, positions: Sequence[int], grads: list[Tensor]) -> _Share:
        fw, device = self._fw, site.device
        fw.is_gpu(device)
        words = _core.workspace_words(len(grads), sum(map(fw.numel, grads)), 1)
        cells = 1 + len(grads)
        norm_dtype = "float64" if "float64" in self.dtypes else "float32"
        return _Share(
            site,
            positions,
            fw.empty(words, "int64", device),
            grads,
            fw.empty(cells, "float64", device),
            fw.empty(cells, norm_dtype, device),
        )

    def _run(self, op: str, share: _Share, *numbers: float) -> None:
        self._fw.run(op, share.site.device, share[2:], numbers)

    def _measure(self, op: str, numbers: tuple[float, ...], per_tensor: bool) -> Tensor:
        """The sum over all sites and ranks, and with `per_tensor` each parameter's after it."""
        fw, by_maximum = self._fw, numbers[0] == math.inf
        device = self._shares[0].site.device
        by_axes: dict[Axes, list[Tensor]] = {}
        for share in self._shares:
            self._run(op, share, *numbers, MEASURE)
            sums = fw.convert(share.sums, None, device)
            if per_tensor:
                own, sums = sums, fw.full(1 + self._count, 0, "float64", device)
                sums[[0, *(1 + position for position in share.positions)]] = own
            sums = sums if per_tensor else fw.view(sums, 0, [1])
            by_axes.setdefault(share.site.axes, []).append(sums if share.site.counted else sums * 0)
        totals = [total_of(fw, parts, by_maximum) for parts in by_axes.values()]
        for axes, total in zip(by_axes, totals, strict=True):
            for ranks in axes:
                ranks.combine(total, by_maximum)
        total = total_of(fw, totals, by_maximum)
        for ranks in self._apart:
            ranks.combine(fw.view(total, 0, [1]), by_maximum)
        return total

    def _run_over_total(self, op: str, numbers: tuple[float, ...], later_phases: int) -> Tensor:
        """Returns a vector that starts with the norm."""
        if self._split:
            total = self._measure(op, numbers, per_tensor=False)
            for share in self._shares:
                self._fw.assign(self._fw.view(share.sums, 0, [1]), total)
        for share in self._shares:
            self._run(op, share, *numbers, later_phases | (0 if self._split else MEASURE))
        return self._shares[0].norms

    def norm(self, norm_type: float) -> Tensor:
        return self._fw.view(self._run_over_total("norm", (norm_type,), DECIDE), 0, [])

    def norms(self, norm_type: float) -> Tensor:
        """One for each parameter: 0 where there is no gradient, or it was listed before."""
        fw, first = self._fw, self._shares[0]
        if not self._split and len(first.grads) == self._count:
            return self._run_over_total("norm", (norm_type,), DECIDE)[1:]
        fw.refuse_capture("per_tensor=True with a missing or sharded gradient")
        sums = self._measure("norm", (norm_type,), per_tensor=True)
        norms = fw.empty(1 + self._count, fw.dtype(first.norms), first.site.device)
        self._run("norm", first._replace(grads=[], sums=sums, norms=norms), norm_type, DECIDE)
        return norms[1:]

    def clip(self, norm_type: float, limit: float, eps: float) -> Tensor:
        """Returns a vector that starts with the norm."""
        norms = self._run_over_total("clip", (norm_type, limit, eps), DECIDE | APPLY)
        self._staging.write_back()
        return norms

    def unscale(self, scale: Tensor | None, verdict: Tensor) -> None:
        """Divides by the scale, and raises `verdict` by what that leaves on any rank."""
        fw = self._fw
        # Every site checks its arguments before any writes.
        for phases in (0, MEASURE | DECIDE) if self._split else (MEASURE | DECIDE,):
            for share in self._shares:
                device = share.site.device
                local = verdict if device == fw.device(verdict) else new_verdict(fw, device)
                local_scale = None if scale is None else fw.convert(scale, None, device)
                fw.run("unscale", device, (*share[2:], local_scale, local), (phases,))
                if local is not verdict:
                    merge_verdict(fw, verdict, local)
        self._staging.write_back()
        axes = [ranks for share in self._shares for ranks in share.site.axes]
        for ranks in dict.fromkeys([*axes, *self._apart]):
            ranks.all_reduce(verdict, maximum=True)


def grad_norm(
    fw: Framework, parameters: Any, norm_type: Any, per_tensor: bool, process_group: Any
) -> Tensor:
    order = checks.norm_order(norm_type)
    params, apart = parameter_list(fw, parameters), declared(fw, process_group)
    with fw.no_grad():
        gradients = Gradients(fw, params, gradients_of(params), False, apart)
        return gradients.norms(order) if per_tensor else gradients.norm(order)


def clip_grad_norm(
    fw: Framework,
    parameters: Any,
    max_norm: Any,
    norm_type: Any,
    error_if_nonfinite: bool,
    process_group: Any,
) -> Tensor:
    limit = checks.real("max_norm", fw.number("max_norm", max_norm), "[]")
    order = checks.norm_order(norm_type)
    params = parameter_list(fw, parameters)
    if error_if_nonfinite:
        fw.refuse_capture("error_if_nonfinite")
    with fw.no_grad():
        gradients = Gradients(
            fw, params, own_gradients(fw, params), True, declared(fw, process_group)
        )
        norm = fw.view(gradients.clip(order, limit, 1e-6), 0, [])
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(
            f"the total norm of order {order} is non-finite ({norm.item()}), so the gradients "
            "were left alone; error_if_nonfinite=False would return it"
        )
    return norm
