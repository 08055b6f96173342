"""The persistent variables of a static step.

`paddle.static.load` demands every persistent variable of a program from the file. So wherever stock
has the same format of state, we make exactly stock's variables, under stock's names.
"""

from typing import Any

import numpy as np

from twinstep import _core
from twinstep.core.step.options import Group
from twinstep.core.step.rules import POWER_KEYS
from twinstep.core.step.spec import StateSpec
from twinstep.paddle import stock
from twinstep.paddle.optimizer.state import powers

_OWN = "twinstep_v1"  # begins the kind of each variable that stock lacks, and holds its version
_LARGEST_BETA = 1 - 2.0**-22  # above which two counts of steps can have the same float32 power


def _accumulator(
    optimizer: Any, owner: Any, kind: str, dtype: str, shape: Any, fill: float = 0.0
) -> Any:
    """A second step of the same parameter shares the first one's."""
    known = optimizer._accumulators.get(optimizer._names().prefix + kind, {})
    if owner.name in known:
        return known[owner.name]
    return stock.Optimizer._add_accumulator(optimizer, kind, owner, dtype, fill, list(shape))


def of_parameter(optimizer: Any, param: Any, spec: StateSpec, group: Group) -> dict[str, Any]:
    """Returns a parameter's record. It has no "step" if the powers hold the count."""
    names, record, owner = optimizer._stock_names, {}, param
    for key, dtype in reversed(spec.tensors.items()):  # The master owns the others.
        if key == "master":
            record[key] = owner = stock.Optimizer._create_master_weight(optimizer, param)
        else:
            record[key] = _accumulator(optimizer, owner, names.of_tensors[key], dtype, spec.shape)
    if spec.is_packed:
        size = _core.packed_bytes(spec.numel, len(spec.arrays))
        record[spec.arrays[0]] = _accumulator(optimizer, owner, f"{_OWN}_packed", "uint8", [size])
    betas = powers.betas_of(group) if names.powers else []
    if spec.rounds_at_random or (spec.counts_steps and max(betas, default=1) > _LARGEST_BETA):
        return record | {"step": _accumulator(optimizer, owner, f"{_OWN}_step", "int64", [1])}
    dtype = powers.dtype_for(spec.dtype)
    for key, kind, beta in zip(POWER_KEYS, names.powers, betas, strict=False):
        record[key] = _accumulator(optimizer, owner, kind, dtype, [1], beta)
    return record


def of_guard(optimizer: Any, owner: Any, kind: str, like: np.ndarray) -> Any:
    return _accumulator(optimizer, owner, f"{_OWN}_{kind}", like.dtype.name, like.shape)
