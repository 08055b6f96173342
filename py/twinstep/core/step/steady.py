"""A steady step: one that differs from the last only in its gradients and learning rates.

Nearly every step of a run is steady. After a backward pass nothing that a step touches is in the
cache, so each Python call costs several microseconds. A steady step therefore repeats the last
call of the operator, as long as a `Guard` and the operator's own checks find nothing changed.
"""

import numbers
from collections.abc import Sequence
from itertools import compress
from typing import Any

from twinstep._core import are_present
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.gradients.clip import GlobalNormClip
from twinstep.core.gradients.find import gradients_of
from twinstep.core.gradients.placement import takeovers
from twinstep.core.gradients.tensor_clips import AdaptiveClip
from twinstep.core.step.batch import Numbers, Operands
from twinstep.core.step.buffers import SettingsTable, stamps
from twinstep.core.step.guard import Guard
from twinstep.core.step.plan import Plan
from twinstep.core.step.request import Request, Scaling

_GRADS, _SCALE, _NOTICE = map(Operands._fields.index, ("grads", "scale", "notice"))
_STAMP = Numbers._fields.index("stamp")


def can_repeat(fw: Framework, plan: Plan, request: Request) -> bool:
    """Whether a lone call had no copies of tensors, nor settings that can change in place."""
    rates = [group.rate for group in request.groups if group.rate is not None]
    if plan.has_tied_weights or {*fw.devices(rates)} - {plan.batches[0].work.device}:
        return False
    kinds = {type(number) for group in request.groups for number in group.numbers}
    return not plan.staged and all(issubclass(kind, numbers.Real) for kind in kinds)


def watch_common(guard: Guard, request: Request) -> None:
    """Adds to an optimizer's guard what the engine itself reads from Python objects."""
    guard.contents(takeovers)
    guard.attribute(request.params, "need_clip")
    for clip in {id(g.clip): g.clip for g in request.groups if g.clip is not None}.values():
        guard.attributes(clip, ["__class__", "clip_norm", "eps", "should_comm_on_shard_dim"])
        if isinstance(clip, AdaptiveClip):
            guard.attributes(clip, AdaptiveClip.SETTINGS)
        guard.attributes(type(clip), ["__call__", "_dygraph_clip"])


class SteadyStep:
    """The last step's call of the operator, ready to be made again."""

    def __init__(
        self,
        fw: Framework,
        guard: Guard,
        plan: Plan,
        operands: Operands,
        numbers: Numbers,
        settings: SettingsTable,
        was_scaled: bool,
    ) -> None:
        (batch,) = plan.batches
        if not fw.ops_see_strides:
            guard.results(batch.weights, fw.is_contiguous)
        self.checks = guard.checks
        self.notice = batch.work.notice.flag
        self._fw, self._device, self._settings = fw, batch.work.device, settings
        self._params, self._present = plan.request.params, plan.present
        self._all_present, self._was_scaled = all(plan.present), was_scaled
        # The gradients are left out, so that the program can free them.
        lasting = operands._replace(grads=[], scale=None, found_inf=None, verdict=None)
        self._operands: list[object] = list(lasting)
        self._numbers = list(numbers)
        self._rates: Sequence[float] | None = None
        self._norms, self._prepared = operands.norms, plan.request.prepared
        scopes = enumerate(plan.clips, 1)
        self._clips = [(clip, scope) for scope, clip in scopes if isinstance(clip, GlobalNormClip)]

    def covers(self) -> bool:
        """Whether the same parameters have a gradient as in the last step."""
        return are_present(gradients_of(self._params)) == self._present

    def run(self, rates: Sequence[float] | None, scaling: Scaling | None) -> bool:
        """Steps and returns True, or else writes nothing. The caller has seen `checks` hold.

        `rates` are the groups' learning rates, or None if the checks cover them.
        """
        fw, grads = self._fw, gradients_of(self._params)
        if (scaling is not None) != self._was_scaled or are_present(grads) != self._present:
            return False
        given: list[Any] = grads if self._all_present else list(compress(grads, self._present))
        if not (fw.ops_see_strides or fw.ops_can_judge(given)):
            return False
        if rates is not None and rates != self._rates:
            self._rates = None
            if not self._settings.set_rates(rates):
                return False
            self._rates = rates
        operands = self._operands.copy()
        operands[_GRADS] = given
        if scaling is not None:
            if scaling.apart or scaling.prepared is not self._prepared:
                return False
            operands[_SCALE:_NOTICE] = scaling.scale, scaling.found_inf, scaling.verdict
        self._numbers[_STAMP] = next(stamps)
        try:
            fw.run("step", self._device, operands, self._numbers)
        except Refused:
            return False
        for clip, scope in self._clips:
            clip._note_norm(self._norms, scope)
        return True
