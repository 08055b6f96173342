"""The specification of sparse gradients: the sum of repeated rows, and `lazy_mode`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinstep.tools.reference import Array, Optimizer, narrow, widen


class Rows(NamedTuple):
    """A sparse gradient: row numbers in any order and with repeats, and a row of values each."""

    numbers: Array
    values: Array

    @np.errstate(all="ignore")
    def dense(self, shape: Sequence[int]) -> Array:
        """Each sum starts at zero, takes its terms in their order, and is then rounded."""
        terms = widen(self.values)
        sums = np.zeros(shape, terms.dtype)
        for number, term in zip(self.numbers, terms, strict=True):
            sums[number] += term
        return narrow(sums, self.values.dtype)


def step(
    optimizer: Optimizer,
    grads: Sequence[Array | Rows | None],
    scale: float = 1.0,
    lazy: bool = False,
) -> bool:
    """Steps as on dense gradients. If `lazy`, the rows that a sparse one lacks are put back."""
    pairs = list(zip(optimizer.params, grads, strict=True))
    before = [(p.weight, {"master": widen(p.weight)} | p.state) for p in optimizer.params]
    dense = [g.dense(p.weight.shape) if isinstance(g, Rows) else g for p, g in pairs]
    if optimizer.step(dense, scale):
        return True
    for (p, grad), (weight, state) in zip(pairs, before, strict=True):
        if lazy and isinstance(grad, Rows):
            others = np.setdiff1d(np.arange(len(weight)), grad.numbers)
            p.weight[others] = weight[others]
            for name, array in p.state.items():
                array[others] = state[name][others] if name in state else 0
    return False
