"""GradScaler's state and protocol: which calls may follow which, and what each does."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from twinstep.core import checks
from twinstep.core.engine import Scaling
from twinstep.core.framework import Device, Framework, Tensor
from twinstep.core.gradients import LOSSY_UNSCALE, Gradients, merge_verdict, new_verdict
from twinstep.core.notices import Notice, Warnings
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.parameters import own_gradients
from twinstep.core.ranks import Axes, declared
from twinstep.core.scale_rule import Rule, Snapshot, checked_scale

STATE_VERSION = 1


@dataclass
class _Visit:
    """What one optimizer has done since the last update."""

    optimizer: Any
    groups: Any  # wrappers forward this list, so it tells that two objects are one optimizer
    unscaled: bool = False
    stepped: bool = False
    found_inf: Tensor | None = None  # set once the gradients are unscaled in place
    watchers: Sequence[Any] = ()  # hooks, which note a scaled gradient in `added_later`
    added_later: Tensor | None = None


class LossScaler:
    _fw: ClassVar[Framework]
    _spelling: ClassVar[dict[str, str]] = {}

    def __init__(self, enabled: bool, scale: float, rule: Rule, process_group: Any) -> None:
        rule = rule.checked(self._spelling)
        name = self._spelling.get("scale", "scale")
        scale = checked_scale(name, scale)
        if enabled and not rule.min_scale <= scale <= rule.ceiling:
            raise ValueError(
                f"{name} {scale} must lie between min_scale {rule.min_scale} and max_scale "
                f"{rule.max_scale}"
            )
        self._enabled = enabled
        self._apart = declared(self._fw, process_group)
        self._warnings = Warnings()
        self._scale_seen = False
        self._visits: list[_Visit] = []
        self._start(Snapshot(rule, scale))

    def _groups_of(self, optimizer: Any) -> Any:
        raise NotImplementedError

    def _parameters_of(self, optimizer: Any) -> list[Tensor]:
        raise NotImplementedError

    def _ranks_apart(self, optimizer: Any) -> Axes:
        """The ranks whose gradients differ from this one's, and that must skip together."""
        if not isinstance(optimizer, FusedOptimizer):
            return self._apart
        return optimizer._request().over_ranks(self._fw, self._apart).apart

    def _times(self, output: Tensor, scale: Tensor) -> Tensor:
        raise NotImplementedError

    def _read_state(self, state: Mapping[str, Any]) -> Snapshot:
        raise NotImplementedError

    # State. It waits on the host until the first loss shows where it belongs.

    def _start(self, snapshot: Snapshot) -> None:
        self._rule = snapshot.rule
        self._waiting: Snapshot | None = snapshot
        self._end_iteration()

    def _place(self, device: Device) -> None:
        snapshot, fw = self._waiting, self._fw
        if snapshot is None:
            return
        fw.refuse_capture("the scaler's first use (run one eager step first)")
        self._device = device
        self._notice = Notice(fw, device)
        with fw.no_grad():
            self._state = fw.full(3 + len(self._rule.numbers()), -1, "float64", device)
            self._verdict = fw.view(self._state, 0, [1])
            self._scale_cell = fw.full(1, 0, "float32", device)
            self._waiting = None
            self._restore(snapshot)

    def _write(self, column: int, values: Iterable[float]) -> None:
        fw = self._fw
        fw.refuse_capture("changing the scaler")
        target = fw.view(self._state, 0, [1, fw.numel(self._state)])
        row = fw.from_numpy(np.array([list(values)], np.float64))
        fw.run("write", self._device, (target, row), (column,))

    def _snapshot(self) -> Snapshot:
        self._scale_seen = True
        if self._waiting is not None:
            return self._waiting
        self._fw.refuse_capture("reading the scaler's state")
        counts = self._fw.to_numpy(self._state)[1:3]
        return Snapshot(self._rule, self._scale_cell.item(), *map(int, counts))

    def _checked(self, snapshot: Snapshot) -> Snapshot:
        return Snapshot(
            snapshot.rule.checked(self._spelling),
            checked_scale("scale", snapshot.scale),
            checks.whole_number("the count of clean steps", snapshot.clean_steps),
            checks.whole_number("the count of overflows", snapshot.credits_spent),
        )

    def _restore(self, snapshot: Snapshot) -> None:
        """In place, so that a captured graph sees it."""
        snapshot = self._checked(snapshot)
        if self._waiting is not None:
            return self._start(snapshot)
        self._write(0, [-1, snapshot.clean_steps, snapshot.credits_spent, *snapshot.rule.numbers()])
        self._rule = snapshot.rule
        self._set_scale(snapshot.scale)
        self._end_iteration()

    def _load(self, state: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if not state:
            raise RuntimeError(
                "the scaler's state dict is empty; was it saved from a disabled one?"
            )
        try:
            snapshot = self._read_state(state)
        except KeyError as key:
            raise ValueError(f"the scaler's state dict has no {key}") from None
        self._restore(snapshot)

    def _set_rule(self, **changes: Any) -> None:
        rule = dataclasses.replace(self._rule, **changes).checked(self._spelling)
        if self._waiting is None:
            self._write(3, rule.numbers())
        else:
            self._waiting = dataclasses.replace(self._waiting, rule=rule)
        self._rule = rule

    def _set_scale(self, value: Any) -> None:
        fw = self._fw
        if fw.is_tensor(value) and fw.numel(value) == 1 and fw.is_gpu(fw.device(value)):
            self._place(fw.device(value))  # not read, so that nothing waits
            source = value.detach().reshape([1])
        else:
            scale = checked_scale("the new scale", fw.number("the new scale", value))
            if self._waiting is not None:
                self._waiting = dataclasses.replace(self._waiting, scale=scale)
                return
            source = fw.full(1, scale, "float32", self._device)
        with fw.no_grad():
            fw.assign(self._scale_cell, source)

    def _extras(self, snapshot: Snapshot) -> dict[str, Any]:
        """What a stock scaler's state dict has no key for."""
        extras = {key: getattr(snapshot.rule, key) for key in ("refill", "min_scale", "max_scale")}
        return {"version": STATE_VERSION, **extras}

    def _rule_with_extras(self, extras: Any, **stock: Any) -> Rule:
        if extras is not None:
            checks.format_version("this scaler state", extras.get("version"), STATE_VERSION)
            stock |= {key: extras[key] for key in ("refill", "min_scale", "max_scale")}
        return dataclasses.replace(self._rule, **stock)

    def __getstate__(self) -> dict[str, Any]:
        if self._visits:
            raise RuntimeError("a GradScaler can be copied only between iterations, after update()")
        on_device = ("_state", "_verdict", "_scale_cell", "_notice", "_device")
        state = {key: value for key, value in vars(self).items() if key not in on_device}
        return state | {"_waiting": self._snapshot()}

    def __repr__(self) -> str:
        rule = ", ".join(f"{self._spelling.get(k, k)}={v!r}" for k, v in vars(self._rule).items())
        return f"{type(self).__name__}({self._spelling['enabled']}={self._enabled}, {rule})"

    # The protocol: scale, then for each optimizer perhaps unscale and then step, then update.

    def get_scale(self) -> float:
        """The current scale, or 1.0 if the scaler is off. This waits for a GPU."""
        return float(np.float32(self._snapshot().scale)) if self._enabled else 1.0

    def _scaled(self, outputs: Any) -> Any:
        fw = self._fw
        if not self._enabled:
            return outputs
        if fw.is_tensor(outputs):
            device = fw.device(outputs)
            self._place(device)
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
            if visit.found_inf is not None and not (visit.stepped or visit.watchers):
                visit.watchers = [
                    param.register_hook(partial(setattr, visit, "added_later"))
                    for param in self._parameters_of(visit.optimizer)
                    if getattr(param, "requires_grad", True)
                ]

    def _recorded_visit(self, optimizer: Any) -> _Visit | None:
        groups = self._groups_of(optimizer)
        return next(
            (v for v in self._visits if v.optimizer is optimizer or v.groups is groups), None
        )

    def _visit(self, optimizer: Any, call: str) -> _Visit:
        if visit := self._recorded_visit(optimizer):
            if visit.stepped:
                raise RuntimeError(
                    f"{call}() after step(): step() has already been called for this optimizer "
                    "since the last update()"
                )
            return visit
        if not self._scale_seen:
            raise RuntimeError(f"{call}() before scale(): call scaler.scale(loss).backward() first")
        if self._waiting is not None or self._unscaled:
            params = self._parameters_of(optimizer)
            self._place(self._fw.device(params[0]) if params else self._fw.host)
            if not self._unscaled.isdisjoint(map(id, params)):
                raise RuntimeError(
                    f"{call}() would unscale a gradient twice: this optimizer shares a parameter "
                    "with one whose gradients have been unscaled"
                )
        return _Visit(optimizer, self._groups_of(optimizer))

    def _unscale_in_place(self, visit: _Visit) -> None:
        fw, params = self._fw, self._parameters_of(visit.optimizer)
        with fw.no_grad():
            gradients = Gradients(
                fw, params, own_gradients(fw, params), True, self._ranks_apart(visit.optimizer)
            )
            if "float16" in gradients.dtypes:
                self._warnings.once(LOSSY_UNSCALE)
            found_inf = new_verdict(fw, self._device)
            gradients.unscale(self._scale_cell, found_inf)
            merge_verdict(fw, self._verdict, found_inf)
        visit.found_inf = found_inf
        self._unscaled.update(map(id, params))
        self._record(visit)

    def _record(self, visit: _Visit) -> None:
        if not any(known is visit for known in self._visits):
            self._visits.append(visit)

    def _unscale_optimizer(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        visit = self._visit(optimizer, "unscale_")
        if visit.unscaled:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()"
            )
        if defer := getattr(optimizer, "_defer_unscale", None):
            defer(Scaling(self._scale_cell, None, self._verdict, self._apart))
            self._record(visit)
        else:
            self._unscale_in_place(visit)
        visit.unscaled = True

    def _step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        if not self._enabled:
            return step()
        visit = self._visit(optimizer, "step")
        if visit.added_later is not None:
            raise RuntimeError(
                "step() on a mix of scaled and unscaled gradients: a backward pass added to them "
                "after unscale_(). When accumulating, call unscale_() after the last one."
            )
        sharded = hasattr(optimizer, "_defer_unscale")
        if sharded or isinstance(optimizer, FusedOptimizer):
            if visit.found_inf is None and not sharded and optimizer._shows_gradients():
                self._unscale_in_place(visit)
            scale = self._scale_cell if visit.found_inf is None else None
            with optimizer._engine.scaled(
                Scaling(scale, visit.found_inf, self._verdict, self._apart)
            ):
                result = step()
            self._record(visit)
        else:
            self._fw.refuse_capture("scaler.step() with a stock optimizer")
            if visit.found_inf is None:
                self._unscale_in_place(visit)
            assert visit.found_inf is not None
            result = None if visit.found_inf.item() > 0 else step()
        visit.stepped = True
        return result

    def _advance(self, new_scale: Any = None) -> None:
        if not self._enabled:
            return
        if new_scale is not None:
            self._set_scale(new_scale)
            if self._waiting is None:
                self._write(0, [-1])
        elif not self._visits:
            raise RuntimeError("update() without a step() or unscale_() since the last update()")
        else:
            tensors = self._state, self._scale_cell, self._notice.tensor
            self._fw.run("update_scale", self._device, tensors, ())
        self._end_iteration()
        if self._waiting is None and self._notice:
            self._warnings.once(
                f"the loss scale is at its floor (min_scale={self._rule.min_scale:g}) and the "
                "gradients still overflow: the loss itself is probably not finite"
            )

    def _end_iteration(self) -> None:
        for visit in self._visits:
            for watcher in visit.watchers:
                watcher.remove()
        self._visits = []
        self._unscaled: set[int] = set()  # ids of parameters
