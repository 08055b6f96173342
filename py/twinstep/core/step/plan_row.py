"""One parameter's row of the plan. `ts_plan_row` in twinstep.h describes its columns."""

from collections.abc import Callable
from typing import Any

from twinstep import _core
from twinstep.core.gradients.tensor_clips import kind_of
from twinstep.core.step.request import Request
from twinstep.core.step.rules import MASTER_KEYS, POWER_KEYS
from twinstep.core.step.spec import Record, StateSpec

_EMPTY_ROW = {name: _core.NONE if "_at" in name else 0 for name in _core.PLAN_FIELDS}


def plan_row(
    request: Request, position: int, spec: StateSpec, record: Record, index_of: Callable[[Any], int]
) -> dict[str, int]:
    """Returns the columns that follow from the request and the state, with the others empty.
    `index_of` adds an entry of the record to the operator's list of state."""
    number, placement = request.group_of[position], request.placement
    group = request.groups[number]
    row = _EMPTY_ROW | {
        "slot": position,
        "row": number,
        "numel": spec.numel,
        "shape": _core.shape_code(spec.shape),
        "weight_dtype": _core.FLOAT_DTYPES[spec.dtype],
        "master": _core.MASTERS[spec.master],
        "arrays": group.arrays,
        "l1": group.l1,
        "origin": placement.origins[position] if placement else 0,
        "counted": _core.COUNTED[placement.where_counted(position) if placement else "everywhere"],
        "clip": _core.CLIP_KINDS["prepared" if request.prepared else kind_of(group.clip)],
        "written": group.written,
        "master_wins": request.master_wins,
        "sparse": _core.SPARSE_KINDS[group.sparse],
    }
    arrays = spec.arrays[: min(group.arrays, 1) if spec.is_packed else group.arrays]
    columns = {name: f"array_at[{index}]" for index, name in enumerate(arrays)}
    columns |= {name: f"power_at[{index}]" for index, name in enumerate(POWER_KEYS)}
    columns |= dict.fromkeys(MASTER_KEYS, "master_at") | {"step": "step_at"}
    return row | {columns[key]: index_of(value) for key, value in record.items() if key in columns}
