"""The arguments of one call of the operator `step`."""

from dataclasses import dataclass
from typing import NamedTuple, cast

from twinstep._core import are_present
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.strides import Order, Staging
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.find import Grads
from twinstep.core.step.buffers import StepBuffers
from twinstep.core.step.request import Request


class Operands(NamedTuple):
    """The operator's tensors, in its order. `ts_step_args` in twinstep.h describes each."""

    workspace: Tensor
    grads: list[Tensor]
    sums: Tensor
    norms: Tensor
    weights: list[Tensor]
    buffers: list[Tensor]
    rates: list[Tensor]
    plan: Tensor
    settings: Tensor
    counters: Tensor
    scale: Tensor | None
    found_inf: Tensor | None
    verdict: Tensor | None
    notice: Tensor
    present: Tensor | None


class Numbers(NamedTuple):
    """The operator's numbers, which follow its tensors."""

    rule: int
    scopes: int
    stamp: int
    seed: int
    phases: int


@dataclass
class Batch:
    """The parameters of one site that have a gradient."""

    work: StepBuffers
    state: list[Tensor]  # the flat buffers that the table points into
    positions: list[int]
    weights: list[Tensor]
    table: Tensor
    orders: list[tuple[int, Order]]  # the weights that are not row-major, by index in `weights`
    staged: bool  # whether some tensor needs a contiguous copy
    writes_grads: bool

    def operands(
        self, fw: Framework, request: Request, grads: Grads, settings: Tensor, staging: Staging
    ) -> Operands:
        """Returns the operator's tensors, without a scaler's. `grads` are by position."""
        work = self.work
        weights, own_grads = self._contiguous(fw, grads, staging)
        given, rates = [group.rate for group in request.groups], []
        if any(are_present(given)):
            none = fw.empty([0], "float64", work.device)
            rates = [none if r is None else fw.convert(r, None, work.device) for r in given]
        return Operands(
            workspace=work.workspace,
            grads=own_grads,
            sums=work.sums,
            norms=work.norms,
            weights=weights,
            buffers=self.state,
            rates=rates,
            plan=self.table,
            settings=settings,
            counters=work.counters,
            scale=None,
            found_inf=None,
            verdict=None,
            notice=work.notice.tensor,
            present=None,
        )

    def _contiguous(
        self, fw: Framework, all_grads: Grads, staging: Staging
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the weights and gradients, contiguous and in the order of their state."""
        whole = len(self.positions) == len(all_grads)
        grads = cast(list[Tensor], all_grads if whole else [all_grads[i] for i in self.positions])
        weights = self.weights
        if fw.ops_see_strides and not self.staged and not self.orders:
            return weights, grads
        if self.staged and not fw.all_dense(grads):
            raise Refused("a gradient is not dense")
        if self.orders:
            weights, grads = list(weights), list(grads)
            for i, order in self.orders:
                if not len(order) == weights[i].ndim == grads[i].ndim:
                    raise Refused("a weight or a gradient has changed its shape")
                weights[i], grads[i] = fw.permute(weights[i], order), fw.permute(grads[i], order)
        return staging.contiguous(weights, True), staging.contiguous(grads, self.writes_grads)
