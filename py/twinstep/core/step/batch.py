"""One call of the operator `step`: its tensors, and how they are made ready for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress, filterfalse
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.strides import Order, Staging
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.total import merge_verdict, new_verdict
from twinstep.core.step.buffers import StepBuffers

PLAN_ROW = np.dtype([(name, np.int64) for name in _core.PLAN_FIELDS])  # a ts_plan_row

# What the calls of one step share. It starts with `grads`, which are by position, the `scaling`,
# the operator's `stamp` and `alarm_time`, and the empty containers `operands` and `afterwards`.
Step = SimpleNamespace
Call = Callable[[Step], object]


class Operands(NamedTuple):
    """The operator's tensors, in its order. `ts_step_args` in twinstep.h describes each."""

    workspace: Tensor
    grads: list[Tensor]
    sums: Tensor
    norms: Tensor
    weights: list[Tensor]
    state: list[Tensor]
    rates: list[Tensor]
    plan: Tensor
    settings: Tensor
    counters: Tensor
    scale: Tensor | None
    found_inf: Tensor | None
    verdict: Tensor | None
    alarm: Tensor | None
    notice: Tensor | None
    present: Tensor | None


_GRADS, _WEIGHTS, _RATES, _SCALE, _FOUND_INF, _VERDICT, _ALARM = map(
    Operands._fields.index, ("grads", "weights", "rates", "scale", "found_inf", "verdict", "alarm")
)


@dataclass(eq=False)
class Batch:
    """The parameters of one site that have a gradient."""

    fw: Framework
    work: StepBuffers
    chosen: list[bool]  # by position
    weights: list[Tensor]
    table: Tensor
    handles: list[Tensor]  # to the state that the table points into
    orders: list[tuple[int, Order]]  # the state that is not row-major, by index in `weights`

    def gather(self, lasting: Operands, is_staged: bool, step: Step) -> None:
        """Completes the operator's tensors with this step's."""
        fw, operands = self.fw, list[Any](lasting)
        operands[_GRADS] = grads = list(compress(step.grads, self.chosen))
        operands[_SCALE:_ALARM] = step.scaling[:3]
        if not (
            is_staged
            or fw.ops_see_strides
            or fw.ops_can_judge(grads + self.weights)
            or fw.ops_can_judge([*filterfalse(fw.is_sparse, grads), *self.weights])
        ):
            raise Refused("a tensor is not dense and contiguous")
        step.operands[self] = operands

    def gather_parameters(self, lasting: Operands, step: Step) -> None:
        """The same for `step_parameters`. In place of gradients, `lasting` has the parameters that
        are not in this batch."""
        fw, operands = self.fw, list[Any](lasting)
        operands[_SCALE:_ALARM] = step.scaling[:3]
        if fw.any_frozen(self.weights):
            raise Refused("a parameter has been frozen")
        operands[_WEIGHTS], operands[_GRADS] = fw.held(self.weights), fw.held(lasting.grads)
        step.operands[self] = operands

    def stage(self, writes_weights: bool, writes_grads: bool, step: Step) -> None:
        """Puts the weights and gradients into the order of their state, copying where it must."""
        fw, operands, staging = self.fw, step.operands[self], Staging(self.fw)
        weights, grads = list(self.weights), operands[_GRADS]
        sparse = {} if fw.all_dense(grads) else self._set_aside_sparse(grads)
        for i, order in self.orders:
            if not len(order) == weights[i].ndim == grads[i].ndim:
                raise Refused("a weight or a gradient has changed its shape")
            weights[i], grads[i] = fw.permute(weights[i], order), fw.permute(grads[i], order)
        operands[_WEIGHTS] = staging.contiguous(weights, True)
        grads = staging.contiguous(grads, writes_grads)
        operands[_GRADS] = (
            [sparse.get(i, grad) for i, grad in enumerate(grads)] if sparse else grads
        )
        step.afterwards += [staging.write_back] if writes_weights and staging.copies else []

    def _set_aside_sparse(self, grads: list[Any]) -> dict[int, Tensor]:
        """Leaves a dense tensor in the place of each. Rows need their weight to be row-major."""
        fw, sparse, ordered = self.fw, {}, dict(self.orders)
        kinds = fw.to_numpy(self.table).reshape(-1).view(PLAN_ROW)["sparse"]
        for i, grad in enumerate(grads):
            if fw.is_sparse(grad) and i not in ordered:
                sparse[i], grads[i] = grad, fw.empty([0], "float32", self.work.device)
            elif fw.is_sparse(grad) and kinds[i] == _core.SPARSE_KINDS["own rows"]:
                raise Refused("lazy_mode=True needs a contiguous weight for a sparse gradient")
            elif fw.is_sparse(grad) and kinds[i] == _core.SPARSE_KINDS["all rows"]:
                merged: Any = fw.with_values(grad, fw.merged_values(grad))
                grads[i] = merged.to_dense()  # Only torch's state can have an order.
        if not fw.all_dense(grads):
            raise Refused("a gradient is not dense")
        return sparse

    def fetch(self, step: Step) -> None:
        """Brings the rates and the scaler's tensors to this site's device."""
        fw, operands, device = self.fw, step.operands[self], self.work.device
        operands[_RATES] = [fw.convert(rate, None, device) for rate in operands[_RATES]]
        for index in (_SCALE, _FOUND_INF):
            if operands[index] is not None:
                operands[index] = fw.convert(operands[index], None, device)
        if (verdict := operands[_VERDICT]) is not None and fw.device(verdict) != device:
            operands[_VERDICT] = new_verdict(fw, device)
            step.afterwards.append(partial(merge_verdict, fw, verdict, operands[_VERDICT]))

    def run(self, op: str, numbers: tuple[int, ...], phases: int, step: Step) -> None:
        numbers = *numbers, step.stamp, step.alarm_time, phases
        self.fw.run(op, self.work.device, step.operands[self], numbers)
