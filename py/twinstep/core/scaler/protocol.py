"""GradScaler's protocol: which calls may follow which, and what each does.

An iteration is `scale`, then for each optimizer perhaps `unscale_` and then `step`, then `update`.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from twinstep.core.atomic import Action, commit
from twinstep.core.framework.ranks import Axes, Facts
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.find import own_gradients
from twinstep.core.gradients.passes import LOSSY_UNSCALE, Gradients
from twinstep.core.gradients.placement import declared
from twinstep.core.gradients.total import merge_verdict, new_verdict
from twinstep.core.notices import Warnings
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.scaler.rule import ScaleRule, Snapshot
from twinstep.core.scaler.state import VERDICT, ScaleState
from twinstep.core.step.engine import Engine
from twinstep.core.step.request import Scaling
from twinstep.core.zero.buckets import SHARDED
from twinstep.core.zero.shards import Shards

Optimizer = Any  # ours, a stock one, or any wrapper that has the stock interface


@dataclass(eq=False)
class Visit:
    """What one optimizer has done since the last update."""

    key: int  # the id of the object that the program gave us
    optimizer: Optimizer = None  # the innermost one, if that object is a wrapper
    groups: object = None  # wrappers forward this list, so it too tells that two objects are one
    unscaled: bool = False
    stepped: bool = False
    fused_step: bool = False  # whether the optimizer itself decided on skipping
    found_inf: Tensor | None = None  # the verdict of an unscale in place
    flags: dict[Any, Tensor] | None = None  # that verdict, once the program can edit it
    watchers: list[Any] = field(default_factory=list)  # hooks, which set `added_later`
    added_later: Tensor | None = None  # a scaled gradient that arrived after the unscale
    before_load: bool = False

    @property
    def fused(self) -> FusedOptimizer | None:
        return self.optimizer if isinstance(self.optimizer, FusedOptimizer) else None

    @property
    def shards(self) -> Shards | None:
        return None if self.fused is None else self.fused._shards

    @property
    def deferred(self) -> bool:
        """Whether the gradients are out of our reach, and only the step can unscale them."""
        return self.shards is not None


class LossScaler(ScaleState):
    """Takes optimizers through an iteration. Both frameworks' GradScaler classes derive from it."""

    _optimizer_types: ClassVar[tuple[type, ...]]  # what a wrapper of an optimizer may hold
    _edits_compared: object = None

    def __init__(self, enabled: bool, scale: float, rule: ScaleRule, process_group: Any) -> None:
        ScaleState.__init__(self, enabled, scale, rule)
        self._apart = declared(self._fw, process_group)
        self._warnings = Warnings()
        self._visits: list[Visit] = []
        self._unscaled: set[int] = set()  # ids of parameters

    @abstractmethod
    def _groups_of(self, optimizer: Optimizer) -> object: ...

    @abstractmethod
    def _parameters_of(self, optimizer: Optimizer) -> list[Tensor]: ...

    @abstractmethod
    def _times(self, output: Tensor, scale: Tensor) -> Tensor: ...

    def _layers(self, optimizer: Optimizer) -> list[Optimizer]:
        """The object, the one optimizer that it holds, the one that this holds, and so on."""
        layers = [optimizer]
        while True:
            values = getattr(layers[-1], "__dict__", {}).values()
            held = {id(v): v for v in values if isinstance(v, self._optimizer_types)}
            if len(held) != 1 or not held.keys().isdisjoint(map(id, layers)):
                return layers
            layers += held.values()

    def _innermost(self, optimizer: Optimizer) -> Optimizer:
        """An optimizer that holds another for only some of its parameters is no wrapper."""
        if isinstance(optimizer, FusedOptimizer):
            return optimizer
        inner = self._layers(optimizer)[-1]
        if inner is optimizer or self._groups_of(inner) is self._groups_of(optimizer):
            return inner
        outside, inside = (set(map(id, self._parameters_of(o))) for o in (optimizer, inner))
        return inner if outside == inside else optimizer

    def _ranks_apart(self, optimizer: Optimizer) -> Axes:
        """The ranks whose gradients differ from this one's, and that must skip together."""
        inner = self._innermost(optimizer)
        if not isinstance(inner, FusedOptimizer):
            return self._apart
        return inner._request().over_ranks(self._fw, self._apart).apart

    def _may_lack_a_loss(self, optimizer: Optimizer) -> bool:
        """Whether this can be an early pipeline stage, whose gradients arrive scaled."""
        return bool(self._ranks_apart(optimizer))

    def _scaled(self, outputs: Any) -> Any:
        fw = self._fw
        if not self._enabled:
            return outputs
        if fw.is_tensor(outputs):
            device = fw.device(outputs)
            self._place(device)
            self._exchange()
            self._scale_seen = True
            self._expect_backward()
            return self._times(outputs, fw.convert(self._scale_cell, None, device))
        if isinstance(outputs, str | bytes | dict) or not isinstance(outputs, Iterable):
            raise TypeError(f"scale() takes tensors, lists or tuples, got {type(outputs).__name__}")
        scaled = map(self._scaled, outputs)
        if isinstance(outputs, list | tuple):
            return getattr(outputs, "_make", type(outputs))(scaled)
        return scaled

    def _expect_backward(self) -> None:
        """It may add to other gradients, but not to unscaled ones that await their step."""
        self._unscaled.clear()
        for visit in self._visits:
            if visit.before_load:  # The program has abandoned that iteration.
                self._forget([visit])
            elif visit.found_inf is not None and not (visit.stepped or visit.watchers):
                visit.watchers = [
                    param.register_hook(partial(setattr, visit, "added_later"))
                    for param in self._parameters_of(visit.optimizer)
                    if getattr(param, "requires_grad", True)
                ]

    def _find_visit(self, optimizer: Optimizer) -> Visit:
        """The recorded one, or else a new one that is not recorded yet."""
        key, groups, inner = id(optimizer), self._groups_of(optimizer), self._innermost(optimizer)
        for visit in self._visits:
            if visit.key == key or visit.optimizer is inner or visit.groups is groups:
                if visit.optimizer is None:
                    visit.optimizer, visit.groups = inner, groups
                return visit
        return Visit(key, inner, groups)

    def _visit(self, optimizer: Optimizer, call: str) -> Visit:
        """The same, after checking that `call` may come now."""
        visit = self._find_visit(optimizer)
        if visit.stepped:
            raise RuntimeError(
                f"{call}() after step(): step() has already been called for this optimizer "
                "since the last update()"
            )
        if not self._scale_seen:
            if not self._may_lack_a_loss(optimizer):
                raise RuntimeError(
                    f"{call}() before scale(): call scaler.scale(loss).backward() first. A "
                    "pipeline stage without a loss needs process_group=."
                )
            self._scale_seen = True
        if self._waiting is not None or (self._unscaled and not visit.unscaled):
            params = self._parameters_of(optimizer)
            self._place(self._fw.device(params[0]) if params else self._fw.default_device())
            if not self._unscaled.isdisjoint(map(id, params)):
                raise RuntimeError(
                    f"{call}() would unscale a gradient twice: this optimizer shares a parameter "
                    "with one whose gradients have been unscaled"
                )
        self._exchange()
        self._have_compared(visit)
        return visit

    def _facts(self) -> Facts:
        state = self._snapshot()
        facts: Facts = {"the loss scale": state.scale}
        facts |= {f"the scaler's {k}": v for k, v in dataclasses.asdict(state.rule).items()}
        counts = state.clean_steps, state.credits_spent
        return facts | {"the scaler's count of clean steps and of overflows": counts}

    def _have_compared(self, visit: Visit) -> None:
        """Ranks must have one scale. Our optimizers compare it along with their own settings."""
        edits = self._edits, self._scale_set
        if visit.fused is not None:
            visit.fused._watch_scaler(self._facts, edits)
        elif self._apart and edits != self._edits_compared:
            for ranks in self._apart:
                ranks.agree(self._facts())
            self._edits_compared = edits

    def _record(self, visit: Visit) -> None:
        if visit not in self._visits:
            self._visits = [*self._visits, visit]

    def _divide(
        self, optimizer: Optimizer, scale: Tensor | None, visit: Visit | None = None
    ) -> Tensor:
        """Divides the gradients in place, or without a scale only looks. Returns the verdict.

        Even if this is interrupted, `visit` says truly whether they have been divided.
        """
        fw, params = self._fw, self._parameters_of(optimizer)
        found_inf = new_verdict(fw, self._home)

        def done() -> None:
            if visit is not None:
                visit.unscaled, visit.found_inf, visit.flags = True, found_inf, None
                self._unscaled.update(map(id, params))
                self._record(visit)

        with fw.no_grad():
            apart = self._ranks_apart(optimizer)
            gradients = Gradients(fw, params, own_gradients(fw, params), True, apart)
            if scale is not None and "float16" in gradients.dtypes:
                self._warnings.once(LOSSY_UNSCALE)
            gradients.unscale(scale, found_inf, done)
        return found_inf

    def _unscale_in_place(self, optimizer: Optimizer, visit: Visit) -> None:
        self._divide(optimizer, self._scale_cell, visit)

    def _unscale_optimizer(self, optimizer: Optimizer) -> None:
        if not self._enabled:
            return
        visit = self._visit(optimizer, "unscale_")
        if visit.unscaled:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()"
            )
        if visit.shards is None:
            return self._unscale_in_place(optimizer, visit)
        visit.shards.defer_unscale(Scaling(self._scale_cell, None, self._verdict, self._apart))
        self._record(visit)
        visit.unscaled = True

    def _overflow(self, visit: Visit) -> Tensor | None:
        """Positive if an overflow is known before the step. The program's flags prevail."""
        if not visit.flags:
            return visit.found_inf
        verdict = new_verdict(self._fw, self._home)
        for flag in visit.flags.values():
            merge_verdict(self._fw, verdict, flag)
        return verdict

    def _known_overflow(self, visit: Visit, name: str) -> Tensor | None:
        """For a program that asks through the stock attribute `name`. None if nothing has run."""
        if visit.found_inf is not None:
            return visit.found_inf
        if visit.stepped and visit.fused_step:
            return visit.optimizer._overflowed
        if visit.unscaled and visit.deferred:
            raise NotImplementedError(
                f"{name} is not known before the step of {SHARDED}, in which all ranks skip "
                "together; the norm from its clip_grad_norm() tells earlier"
            )
        return None

    def _plain_visit(self, optimizer: Optimizer) -> Visit | None:
        """Records and returns a new visit, if there is nothing to check or to do before the step.

        That is the usual iteration: one of our optimizers, straight after backward.
        """
        if self._visits or not self._scale_seen or self._waiting or self._lent:
            return None
        if not isinstance(optimizer, FusedOptimizer) or optimizer._shards is not None:
            return None
        if optimizer._shows_gradients():
            return None
        optimizer._engine.stages.watch(self._facts, (self._edits, self._scale_set))
        self._visits = [Visit(id(optimizer), optimizer, self._groups_of(optimizer))]
        return self._visits[0]

    def _visit_to_step(self, optimizer: Optimizer) -> Visit:
        visit = self._visit(optimizer, "step")
        if visit.added_later is not None:
            raise RuntimeError(
                "step() on a mix of scaled and unscaled gradients: a backward pass added to them "
                "after unscale_(). When accumulating, call unscale_() after the last one."
            )
        self._record(visit)  # now, since an interrupted step may have left its verdict
        return visit

    def _step(self, optimizer: Optimizer, visit: Visit, step: Callable[[], Any]) -> Any:
        fused = visit.fused
        # A wrapper's own work, such as Lookahead's, must be left out with a skipped step.
        if fused is not None and (fused is optimizer or visit.deferred):
            if not (visit.unscaled or visit.deferred) and fused._shows_gradients():
                self._unscale_in_place(optimizer, visit)
            scale = None if visit.unscaled and not visit.deferred else self._scale_cell
            return self._step_fused(visit, step, scale, self._overflow(visit))
        self._fw.refuse_capture("scaler.step() with a stock optimizer")
        if not visit.unscaled:
            self._unscale_in_place(optimizer, visit)
        if (overflow := self._overflow(visit)) is None:  # The program has unscaled them.
            overflow = visit.found_inf = self._divide(optimizer, None)
        result = None if overflow.item() > 0 else step()
        visit.stepped = True
        return result

    def _step_fused(
        self, visit: Visit, step: Callable[[], Any], scale: Tensor | None, found_inf: Tensor | None
    ) -> Any:
        """The optimizer's own `step` is called, for the sake of its hooks and schedulers."""
        engine: Engine = visit.optimizer._engine
        visit.fused_step = True
        try:
            engine.scaling = Scaling(scale, found_inf, self._verdict, self._apart)
            result = step()
        finally:
            engine.scaling = None
        visit.stepped = True
        return result

    def _move_scale(self, *then: Action) -> None:
        """Ends the iteration, and moves the scale by its verdict.

        The operator clears the verdict that it acts on, so a repeat of it changes nothing.
        """
        tensors = self._state, self._scale_cell, self._notice.tensor
        move, is_plain = partial(self._fw.run, "update_scale", self._home, tensors, ()), True
        for visit in self._visits:
            if visit.flags or visit.found_inf is not None or visit.watchers:
                is_plain = False
                if (overflow := self._overflow(visit)) is not None:
                    merge_verdict(self._fw, self._verdict, overflow)
        if is_plain and not (self._lent or self._unscaled):
            commit(move, partial(setattr, self, "_visits", []), *then)
        else:
            self._commit(move, self._end_iteration, *then)
        if self._notice.flag.value:
            self._warnings.once(
                f"the loss scale is at its floor (min_scale={self._rule.min_scale:g}) and the "
                "gradients still overflow: the loss itself is probably not finite"
            )

    def _prepare_abandon(self) -> list[Action]:
        """The actions that end the iteration and leave the scale and its counts alone."""
        clear = [] if self._waiting is not None else [self._prepare_write(VERDICT, [-1])]
        return [*clear, self._end_iteration]

    def _prepare_restore(self, snapshot: Snapshot) -> list[Action]:
        """As with stock, an iteration may go on after a load. A new loss starts a new one."""
        marks = [partial(setattr, visit, "before_load", True) for visit in self._visits]
        return [*super()._prepare_restore(snapshot), *marks]

    def _forget(self, visits: list[Visit]) -> None:
        for visit in visits:
            while visit.watchers:
                visit.watchers.pop().remove()
        self._visits = [visit for visit in self._visits if visit not in visits]
        if not self._visits:
            self._unscaled = set()

    def _end_iteration(self) -> None:
        self._forget(self._visits)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_visits": [], "_unscaled": set(), "_edits_compared": None}
