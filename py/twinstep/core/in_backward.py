"""`step_in_backward=True`: steps and frees the gradients in buckets, while backward runs.

Each tensor is clipped and judged by its own norm, so the buckets decide no bit. `close` steps the
rest, and gives the sums of all buckets to a last call, which counts and reports the iteration.
A marker stands in each gradient's place, so that code which needs the gradient raises.
"""

import math
import threading
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NoReturn, Protocol

from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.clip import limit_and_eps
from twinstep.core.gradients.find import Grads, first_positions, gradients_of
from twinstep.core.gradients.tensor_clips import kind_of
from twinstep.core.gradients.total import total_of
from twinstep.core.step.engine import Engine
from twinstep.core.step.request import NO_SCALING, Request, Scaling
from twinstep.core.zero.hooks import ShardingHooks
from twinstep.core.zero.marker import Marker

BUCKET_BYTES = 16 * 2**20  # Gradients are stepped once they add up to this.
# By id. A scaler tells them all of its scale, since it meets its optimizer only after backward.
STEPPERS: dict[int, "weakref.ref[InBackward]"] = {}

_NO_GRADIENT = (
    "this gradient belongs to an optimizer with step_in_backward=True, which has applied and freed "
    "it. To clip, give that optimizer grad_clip=ClipGradByNorm(limit). For norms, read its "
    "grad_norm or grad_norms() after the step. To change a gradient, use the parameter's "
    "register_hook. Scale the loss with twinstep's GradScaler, and use no data-parallel wrapper. "
    "If you are done with the gradient, clear it first, and if with the optimizer, delete it."
)
_SHARED_MEMORY = (
    "step_in_backward=True keeps the gradient of {} until step(), because another tensor shares "
    "that weight's memory and backward may still need it. That can be weight.detach(), "
    "weight.data, a retained graph, a state dict of the model that the program has kept, or "
    "the flat buffer of a recurrent layer."
)
_UNSEEN = (
    "step_in_backward=True saves no memory on some gradients, which no hook saw during backward. "
    "They may be main_grads, or the program has assigned them or swapped the parameters."
)


def refuse(what: str, remedy: str = "Leave out step_in_backward.") -> NoReturn:
    raise ValueError(f"step_in_backward=True cannot be combined with {what}. {remedy}")


def offer_scale(scale: Tensor | None) -> None:
    """Tells by what the next backward passes are scaled. None means that they are not."""
    for stepper in _steppers():
        stepper.offered = scale


def _steppers() -> list["InBackward"]:
    return [stepper for ref in STEPPERS.copy().values() if (stepper := ref()) is not None]


class Owner(Protocol):
    """The members of `FusedOptimizer` that are used here."""

    _fw: ClassVar[Framework]
    _engine: Engine

    def _request(self) -> Request: ...
    def _read(self) -> Any: ...
    def _learning_rates(self) -> Any: ...
    def _has_other_clip(self) -> bool: ...
    def _gradients(self, request: Request, given: Any = None) -> Grads: ...


@dataclass
class _Iteration:
    """All from the first gradient to `step`."""

    request: Request
    rates: list[float] | None
    settings: object  # as they were at the first gradient
    scale: Tensor | None
    position_of: dict[int, int]  # by id of the parameter
    stream: object = None  # on which the gradients arrive
    taken: dict[int, Marker] = field(default_factory=dict)  # all that have had a gradient
    bucket: list[Marker] = field(default_factory=list)
    bucket_bytes: int = 0
    versions: dict[int, int] = field(default_factory=dict)  # of the weights that have moved
    kept: list[Marker] = field(default_factory=list)  # whose weights backward may still need
    sums: Tensor | None = None  # of the squares, in the buckets so far


class InBackward:
    """One optimizer's hooks on its parameters. They do nothing once that optimizer is gone."""

    def __init__(self, owner: Owner, hooks: ShardingHooks) -> None:
        self._owner: Owner = weakref.proxy(owner)
        self._fw: Framework = owner._fw
        self._hooks, self._lock = hooks, threading.RLock()  # Each GPU has a thread in backward.
        self._markers: dict[int, Marker | None] = {}  # by id; None if a newer optimizer has it
        self._now: _Iteration | None = None
        self._zeroed: set[int] = set()  # whose markers stood for zeros when a hook lifted them
        self._sparse_zeros: dict[int, Tensor | None] = {}  # by id, if the last gradient was sparse
        self._checked: tuple[Request, Request, dict[int, int]] | None = None
        self._scaling = NO_SCALING  # for the next step, from a scaler that cannot pass it
        self._failure: BaseException | None = None  # of a hook, if it is left to `close` to raise
        self.offered: Tensor | None = None
        owner._engine.skips.judges_each = True
        self._follow(self._check(owner._request()))
        key, steppers = id(self), STEPPERS
        steppers[key] = weakref.ref(self, lambda _: steppers.pop(key))

    def _check(self, request: Request) -> Request:
        """Returns the request without the infinite limit by which a trainer asks for the norm."""
        fw, options, groups = self._fw, request.options, []
        each = "Clip each tensor by its own norm, with grad_clip=ClipGradByNorm(limit)."
        if fw.any_sharded(request.params) or fw.any_flattened(request.params):
            refuse(
                "FSDP, DTensors, auto-parallel tensors or tensor parallelism, where a tensor's "
                "norm needs all ranks"
            )
        if fw.has_ranks() and fw.ranks(None).size > 1:
            refuse(
                "several ranks: DistributedDataParallel, DataParallel and their like average a "
                "gradient only after it would have been applied",
                "Use sharding=, which frees gradients during backward too.",
            )
        if options.skip_spikes is not None:
            refuse("skip_spikes, which needs the norm of all gradients before any update", each)
        if options.skip_nonfinite is False or options.capturable:
            refuse("capturable=True" if options.capturable else "skip_nonfinite=False")
        if self._owner._has_other_clip():
            refuse("a clip that is not fused, which may need all gradients at once", each)
        for group in request.groups:
            is_own = group.clip is None or kind_of(group.clip) == "own"
            if not is_own and (
                kind_of(group.clip) != "scope" or limit_and_eps(group.clip)[0] < math.inf
            ):
                refuse("a clip that needs the norm of all gradients before any update", each)
            groups.append(group if is_own else group._replace(clip=None))
        return request._replace(groups=groups)

    def _follow(self, request: Request) -> None:
        """Hooks the parameters that are new or unfrozen. Until then, `close` steps them."""
        hooks, me = self._hooks, weakref.ref(self)
        for param in request.params:
            is_lazy = hasattr(param, "materialize")  # It has no shape until the first forward pass.
            if (
                (key := id(param)) not in self._markers
                and not is_lazy
                and self._fw.is_trained(param)
            ):
                hooks.check_parameter(param)
                for other in _steppers():
                    if other._markers.get(key):
                        other._markers[key] = None
                self._markers[key] = hooks.marker_class(param, _NO_GRADIENT)
                hooks.on_gradient(param, partial(_before, me, key), partial(_after, me, key))

    def _read(self) -> tuple[Request, dict[int, int]]:
        """Returns the checked request, and the position of each parameter by its id."""
        given = self._owner._read().request
        if self._checked is None or self._checked[0] is not given:
            self._checked = given, self._check(given), first_positions(map(id, given.params))
        elif self._fw.has_ranks():  # The process group may be newer than the request.
            self._check(given)
        return self._checked[1:]

    def _open(self) -> _Iteration:
        if self._now is None:
            owner = self._owner
            owner._engine.check_allowed("a backward pass with step_in_backward=True")
            self._fw.refuse_capture("step_in_backward=True")
            request, position_of = self._read()
            rates = owner._learning_rates()
            settings = self._settings(request, rates)
            self._now = _Iteration(request, rates, settings, self.offered, position_of)
        return self._now

    def _settings(self, request: Request, rates: list[float] | None) -> object:
        """Returns all that decides an update. A rate on a GPU is known by its count of writes."""
        if rates is not None:
            pairs = zip(request.groups, rates, strict=True)
            request = request._replace(groups=[group._replace(lr=lr) for group, lr in pairs])
        rows = request.settings(self._fw)
        on_gpu = [(id(group.rate), getattr(group.rate, "_version", 0)) for group in request.groups]
        return [rows[group] for group in request.group_of], on_gpu

    def _forget(self) -> None:
        """Drops the gradients that have not been applied, so that the program can go on."""
        now, self._now, self.offered, self._scaling = self._now, None, None, NO_SCALING
        for marker in now.taken.values() if now else ():
            marker.lift()
            self._fw.drop_gradient(marker.param)

    def _abandon(self, problem: str) -> NoReturn:
        has_moved = self._now is not None and self._now.sums is not None
        self._forget()
        moved = " Some weights have been updated." * has_moved
        raise RuntimeError(f"with step_in_backward=True, {problem}{moved}")

    def _name(self, now: _Iteration, marker: Marker) -> str:
        position = now.position_of[id(marker.param)]
        return self._owner._engine.describe(position, now.request) or ""

    def _arrived(self, marker: Marker) -> None:
        param: Any = marker.param
        if param.grad is None or getattr(param, "main_grad", None) is not None:
            return
        if id(param) not in (now := self._open()).position_of:
            return
        if id(param) in now.taken:
            self._abandon(
                f"{self._name(now, marker)}, got a second gradient before step(). Call step() "
                "after each backward pass, also for a batch that you skip, and use "
                "torch.autograd.grad or paddle.grad for other gradients. "
                "Freeze a model that a loss only passes through, such as a GAN's "
                "discriminator. Where two recomputed segments share a weight, pass "
                "use_reentrant=False. To accumulate gradients, leave out step_in_backward."
            )
        if (stream := self._hooks.stream_of(param)) is not None:
            if now.stream not in (None, stream):
                self._abandon("all layers must run on one CUDA stream.")
            now.stream = stream
        self._take(now, marker, may_be_needed=True)

    def _take(self, now: _Iteration, marker: Marker, may_be_needed: bool) -> None:
        param = marker.param
        now.taken[id(param)] = marker
        marker.put()
        now.bucket.append(marker)
        now.bucket_bytes += _bytes(param)
        if now.bucket_bytes >= BUCKET_BYTES:
            bucket, now.bucket, now.bucket_bytes = now.bucket, [], 0
            if may_be_needed:
                shared = self._hooks.share_memory([marker.param for marker in bucket])
                now.kept += [m for m, is_shared in zip(bucket, shared, strict=True) if is_shared]
                bucket = [m for m, is_shared in zip(bucket, shared, strict=True) if not is_shared]
            self._step(now, bucket)

    def _lift(self, now: _Iteration, markers: list[Marker]) -> None:
        for marker in markers:
            if marker.lift() != "kept":
                self._abandon(
                    f"the gradient of {self._name(now, marker)}, was cleared or replaced before "
                    "step(), but backward applies it. To freeze a parameter, do so before the "
                    "forward pass."
                )

    def _step(self, now: _Iteration, markers: list[Marker]) -> None:
        """Applies and frees these parameters' gradients."""
        if not markers:
            return
        fw, owner = self._fw, self._owner
        self._lift(now, markers)
        params = [marker.param for marker in markers]
        try:
            given = list(zip(params, gradients_of(params), strict=True))
            for param, grad in given:
                if grad is not None and fw.is_sparse(grad):
                    self._sparse_zeros[id(param)] = fw.zeroed_sparse(grad)
                else:
                    self._sparse_zeros.pop(id(param), None)
            grads = owner._gradients(now.request, given)
            sums = owner._engine.step_each(now.request, grads, now.scale, now.rates)
            earlier = now.sums
            now.sums = (
                fw.copy(sums) if earlier is None else total_of(fw, [((), earlier), ((), sums)])
            )
        finally:  # Whatever has happened, they are not applied again.
            for marker in markers:
                fw.drop_gradient(marker.param)
                now.versions[id(marker.param)] = self._hooks.version_of(marker.param)
                marker.put(has_moved=True)

    # A scaler leaves the gradients alone, as it does with sharding.

    def defer_unscale(self, scaling: Scaling) -> None:
        self._scaling = scaling

    unscale_in_step = defer_unscale

    def close(self, scaling: Scaling) -> None:
        """Ends the iteration. Autograd must be off."""
        if (failure := self._failure) is not None:
            self._failure = None
            self._forget()
            raise failure
        owner, now = self._owner, self._open()
        if self._scaling is not NO_SCALING:
            scaling, self._scaling = self._scaling, NO_SCALING
        if scaling is not NO_SCALING and scaling.verdict is None:
            self._abandon("the loss must be scaled by twinstep's GradScaler, and not by stock's.")
        if not now.taken:
            now.scale = scaling.scale
        if now.scale is not scaling.scale:
            self._abandon(
                "the scaler whose scale() came last before backward must be the one that steps: "
                "call scaler.scale(loss).backward(), and then scaler.step(optimizer)."
            )
        self._lift(now, list(now.taken.values()))
        self._check_moved(now)
        if self._settings(self._read()[0], owner._learning_rates()) != now.settings:
            self._abandon(
                "the learning rate or another setting changed between backward and step(), which "
                "is too late. Set it before backward, or after step()."
            )
        if now.kept:
            owner._engine.warnings.once(_SHARED_MEMORY.format(self._name(now, now.kept[0]) + ","))
        hooked = set(self._markers)
        self._follow(now.request)
        try:
            self._take_the_rest(now, hooked)
            self._step(now, now.kept + now.bucket)
        finally:
            self._now, self.offered, self._zeroed = None, None, set()
            for marker in now.taken.values():
                marker.put()
        owner._engine.close_each(now.request, now.sums, scaling)

    def _check_moved(self, now: _Iteration) -> None:
        """The ordinary step would have come after what the program did to these weights."""
        for key, version in now.versions.items():
            param = (marker := now.taken[key]).param
            is_frozen = not (self._hooks.steps_frozen or self._fw.is_trained(param))
            if is_frozen or self._hooks.version_of(param) != version:
                self._abandon(
                    f"{self._name(now, marker)}, was written or frozen between backward and "
                    "step(), when it had been updated already. Do that before the forward pass."
                )

    def _take_the_rest(self, now: _Iteration, hooked: set[int]) -> None:
        """Takes the gradients that no hook has seen, and zeros where stock would step by zeros."""
        fw, unseen = self._fw, 0
        for position in sorted(now.position_of[k] for k in now.position_of.keys() - now.taken):
            key = id(param := now.request.params[position])
            if (marker := self._markers.get(key)) is None and key in self._markers:
                self._abandon(
                    "a parameter belongs to the newest such optimizer, and not this one. Give "
                    "each parameter to one optimizer."
                )
            if marker is None:
                continue
            is_zeroed = marker.lift() == "zeroed" or key in self._zeroed
            if gradients_of([param])[0] is not None:
                unseen += _bytes(param) * (key in hooked)
                if unseen > BUCKET_BYTES:
                    self._owner._engine.warnings.once(_UNSEEN)
            elif not (is_zeroed and fw.is_trained(param)):
                continue
            elif key not in self._sparse_zeros:
                param.grad = fw.filled(param.shape, 0, fw.dtype(param), fw.device(param))
            elif (zeros := self._sparse_zeros[key]) is not None:  # Dense zeros have every row.
                param.grad = zeros
            else:
                continue
            self._take(now, marker, may_be_needed=False)


def _bytes(param: Any) -> int:
    return math.prod(param.shape) * param.element_size()


def _before(me: "weakref.ref[InBackward]", key: int) -> None:
    if (self := me()) is None or (marker := self._markers[key]) is None:
        return
    if marker.lift() == "zeroed":
        self._zeroed.add(key)


def _after(me: "weakref.ref[InBackward]", key: int) -> None:
    if (self := me()) is not None and (marker := self._markers[key]) is not None:
        with self._lock:
            try:
                if self._failure is None:
                    self._fw.without_grad(self._arrived, marker)
                else:
                    self._fw.drop_gradient(marker.param)
            except BaseException as error:
                if self._hooks.hooks_can_raise:
                    raise
                self._failure = error
