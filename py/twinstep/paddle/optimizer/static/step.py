"""Appends the operator `declared_step` to a program, with its plan and settings as attributes."""

import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype

from twinstep import _core
from twinstep._core import APPLY, DECIDE, MEASURE
from twinstep.core.gradients.clip import ZERO_LIMIT, limit_and_eps
from twinstep.core.gradients.tensor_clips import AdaptiveClip
from twinstep.core.notices import warn
from twinstep.core.stability.counters import INDEX, Counts
from twinstep.core.step.engine import OtherClip
from twinstep.core.step.plan_row import plan_row
from twinstep.core.step.request import Request
from twinstep.core.step.spec import StateSpec
from twinstep.paddle import ops
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state.names import name_of
from twinstep.paddle.optimizer.static import variables
from twinstep.paddle.optimizer.static.rate import exact_rate

_DTYPES = _core.FLOAT_DTYPES | _core.STATE_DTYPES


def dtype_of(value: Any) -> str:
    return str(convert_dtype(value.dtype)).replace("uint16", "bfloat16")


def _check(name: str, param: Any, grad: Any) -> None:
    if param.is_dist() or grad.is_dist():
        raise NotImplementedError(
            "twinstep cannot step in a static auto-parallel program, such as that of "
            "paddle.distributed.to_static. Train in dynamic mode, or use paddle.optimizer there."
        )
    if not grad.is_dense_tensor_type():
        raise NotImplementedError(f"in a static program, the gradient of {name} must be dense")
    for what, value in ((name, param), (f"the gradient of {name}", grad)):
        if dtype_of(value) not in _core.FLOAT_DTYPES:
            raise TypeError(f"{what} must be a floating-point tensor, got {dtype_of(value)}")


class StaticStep:
    """One step in the current program. It decides as `Engine.step` does, but once for all runs."""

    def __init__(
        self,
        optimizer: Any,
        request: Request,
        grads: list[Any],
        other_clip: OtherClip | None,
        found_inf: Any,
    ) -> None:
        self.program, self._request = paddle.static.default_main_program(), request
        stepped = [position for position, grad in enumerate(grads) if grad is not None]
        for position in stepped:
            _check(request.name(position), request.params[position], grads[position])
        for group in request.groups:
            group.check_new(FRAMEWORK, request.rule)
        clips = request.fused_clips()
        if any(getattr(clip, "_mp_groups", ()) for clip in clips):
            raise NotImplementedError("process_group is for dynamic mode, not for a static program")
        if any(limit_and_eps(clip)[0] == 0 for clip in clips):
            warn(ZERO_LIMIT)
        self._scope_of = {id(clip): scope for scope, clip in enumerate(clips, 1)}
        self._key, is_scaled = secrets.randbits(63), found_inf is not None
        self._measures = request.options.measures(bool(clips or other_clip or is_scaled))
        found_inf = found_inf if is_scaled else paddle.zeros([1], "bool")
        users = [op.name() for op in found_inf.all_used_ops()]
        self._scale_moves = any("update_loss_scaling" in name for name in users)

        self._add_rates(optimizer)
        self._state: list[Any] = []
        self._constants: dict[bytes, tuple[Any, Any]] = {}
        self._rows = {position: self._add_state(optimizer, position) for position in stepped}
        words = Counts().words(request.options.skip_spikes)
        self._counters = (
            paddle.zeros(words.shape, "int64")
            if request.options.skip_spikes is None
            else self._guard(optimizer, request.params[stepped[0]], "spikes", words)
        )
        any_double = any(dtype_of(request.params[position]) == "float64" for position in stepped)
        cells = [1 + len(clips) + len(grads)]
        sums = paddle.zeros(cells, "float64")
        self._norms = paddle.zeros(cells, "float64" if any_double else "float32")

        phases = MEASURE | DECIDE | APPLY if self._measures else APPLY
        if other_clip is not None:  # It may hide an overflow or make one.
            self._append(MEASURE, grads, sums, found_inf)
            grads, phases = other_clip(grads), DECIDE | APPLY
            self._append(MEASURE, grads, clipped := paddle.zeros(cells, "float64"), found_inf)
            found_inf = paddle.logical_or(found_inf, ~paddle.isfinite(clipped[:1]))
        self._append(phases, grads, sums, found_inf)

    def _add_rates(self, optimizer: Any) -> None:
        """A dynamic step multiplies the rate by the multiplier first, and then by the ratio."""
        request, rate = self._request, exact_rate(optimizer, self._key)
        multipliers, ratios = optimizer._multipliers
        by_multiplier = {
            factor: rate if factor == 1 else rate * paddle.full([], factor, "float64")
            for factor in dict.fromkeys(multipliers)
        }
        self._rates = [by_multiplier[multiplier] for multiplier in multipliers]
        self._settings = [
            number
            for group, ratio in zip(request.groups, ratios, strict=True)
            for number in group._replace(lr=ratio).row(FRAMEWORK, request.rule)
        ]

    def _add_state(self, optimizer: Any, position: int) -> dict[str, int]:
        """Returns the parameter's row of the plan, but for its gradient's dtype."""
        request, param = self._request, self._request.params[position]
        group = request.groups[request.group_of[position]]
        options, shape = request.options.of(group), tuple(param.shape)
        spec = StateSpec.anywhere(shape, dtype_of(param), options, request.rule, group)
        record = variables.of_parameter(optimizer, param, spec, group)
        scope = self._scope_of.get(id(group.clip), 0) * getattr(param, "need_clip", True)
        row = plan_row(request, position, spec, record, self._index) | {"scope": scope}
        if spec.rule_counts and "step" not in record:
            row["step_at"] = _core.IN_POWERS
        if isinstance(group.clip, AdaptiveClip):
            settings = dict(zip(AdaptiveClip.SETTINGS, group.clip._settings(), strict=True))
            words = np.array([settings.get(name, 0) for name in _core.CLIP_STATE_FIELDS], float)
            row["clip_at"] = self._index(self._guard(optimizer, param, "clip", words))
        return row

    def _guard(self, optimizer: Any, owner: Any, kind: str, settings: np.ndarray) -> Any:
        """Returns a guard's state. Each run writes the words of `settings` that are not 0 into it,
        so that a file does not bring its own."""
        if (key := settings.tobytes()) not in self._constants:
            self._constants[key] = paddle.assign(settings == 0), paddle.assign(settings)
        kept, values = self._constants[key]
        state = variables.of_guard(optimizer, owner, kind, settings)
        # After an `assign` to a variable, a later backward pass would not prune the program.
        paddle._C_ops.where_(kept, state, values)
        return state

    def _index(self, variable: Any) -> int:
        self._state.append(variable)
        return len(self._state) - 1

    def _append(self, phases: int, grads: list[Any], sums: Any, found_inf: Any) -> None:
        request, state = self._request, [*self._state, self._counters]
        present = [position for position in self._rows if grads[position] is not None]
        if not present:
            return
        rows = [self._rows[i] | {"grad_dtype": _DTYPES[dtype_of(grads[i])]} for i in present]
        words = _core.workspace_words(len(rows), sum(r["numel"] for r in rows), len(self._rates))
        tables = [int(row[name]) for row in rows for name in _core.PLAN_FIELDS]
        tables += [*ops.as_bits(self._settings), *(_DTYPES[dtype_of(value)] for value in state)]
        operands = (
            *(paddle.empty([words], "int64"), [grads[i] for i in present], sums, self._norms),
            *([request.params[i] for i in present], state, self._rates, found_inf),
            *(tables, list(map(name_of, request.params))),
        )
        numbers = [request.rule.code, 1 + len(self._scope_of), request.options.seed, self._key]
        numbers += [int(self._scale_moves), phases]
        outputs = ops.call("declared_step", None, operands, numbers, ops.ASK_PADDLE_FOR_STREAM)
        for result in outputs[0].get_defining_op().results():
            result.stop_gradient = True  # or another optimizer's backward pass would stop here

    # Values to fetch. Each is computed from the operator's inputs, which it has written.

    def _value(self, compute: Callable[[], Any]) -> Any:
        with paddle.static.program_guard(self.program):
            return compute()

    @cached_property
    def grad_norm(self) -> Any:
        return self._value(lambda: self._norms[0]) if self._measures else None

    @cached_property
    def grad_norms(self) -> Any:
        first = 1 + len(self._scope_of)
        return self._value(lambda: self._norms[first:]) if self._measures else None

    @cached_property
    def step_skipped(self) -> Any:
        return self._value(lambda: self._counters[INDEX["outcome"]].astype("bool"))

    def _count(self, name: str) -> Any:
        if self._request.options.skip_spikes is None:
            raise NotImplementedError(
                "a static program counts its skips only with skip_spikes, so that stock's files "
                "load; fetch step_skipped"
            )
        return self._value(lambda: self._counters[INDEX[name]])

    skipped_steps = cached_property(lambda self: self._count("skipped"))
    skipped_spikes = cached_property(lambda self: self._count("spikes"))
