"""Stock Paddle's optimizer state dict, to and from records.

Its keys hold parameter names and counters that depend on what else the process has built, and it
has powers of the betas in place of step counts. Ours adds the names in order, and the counts.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle.utils.dlpack import from_dlpack, to_dlpack

from twinstep.core.framework import Tensor
from twinstep.core.notices import warn
from twinstep.core.parameters import first_positions
from twinstep.core.plan import Request
from twinstep.core.state import MOMENTS, Record
from twinstep.paddle.framework import FRAMEWORK

_STOCK_MOMENTS = dict(zip(MOMENTS, ("moment1", "moment2", "moment2_max"), strict=True))
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_ARRAYS = _STOCK_MOMENTS | {"remainder": "remainder"}
_KEY = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_({'|'.join([*_ARRAYS.values(), *_POWERS])})_\d+")
_SMALLEST_NORMAL = 2.0**-126


def _standalone(view: Tensor) -> Tensor:
    """The same memory, as a tensor that does not know of the flat buffer around it. Otherwise
    `paddle.save` would copy the whole buffer once for each entry."""
    return from_dlpack(to_dlpack(view)) if FRAMEWORK.numel(view) else view


def _betas(request: Request, position: int) -> tuple[float, ...]:
    return request.groups[request.group_of[position]].row(FRAMEWORK)[1:3]


def write(
    request: Request, records: Mapping[int, Record], extras: Mapping[str, Any]
) -> dict[str, Any]:
    names = [param.name for param in request.params]
    state: dict[str, Any] = {}
    masters, steps, prefixes = {}, [-1] * len(names), set()
    for position, record in records.items():
        if names[position] in prefixes:  # Paddle lets parameters share a name
            names[position] += f"@{position}"
        prefix = name = names[position]
        prefixes.add(name)
        steps[position] = step = int(record["step"].item())
        if "master" in record:
            masters[name] = _standalone(record["master"])
            prefix = masters[name].name = f"{name}_fp32_master_0"
        for ours, stock in _ARRAYS.items():
            if ours in record:
                state[f"{prefix}_{stock}_0"] = _standalone(record[ours])
        dtype = np.float64 if FRAMEWORK.dtype(record[MOMENTS[0]]) == "float64" else np.float32
        for stock, beta in zip(_POWERS, _betas(request, position), strict=True):
            power = np.array([float(dtype(beta)) ** (step + 1)], dtype)
            state[f"{prefix}_{stock}_0"] = FRAMEWORK.from_numpy(power)
    if masters:
        state["master_weights"] = masters
    state["twinstep"] = {**extras, "parameters": names, "steps": steps}
    return state


def read(request: Request, state: Mapping[str, Any]) -> dict[int, Record]:
    saved: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _KEY.fullmatch(str(key)):
            saved.setdefault(match[1], {})[match[2]] = value
    # Beside Adam's keys others do no harm: paddle.Model adds its own.
    known = ("master_weights", "LR_Scheduler", "twinstep", "StructuredToParameterName@@")
    if not saved and (others := [key for key in state if key not in known]):
        raise ValueError(f"the state dict has a key {others[0]!r}; is it from Adam or AdamW?")

    extras = state.get("twinstep")
    names = [param.name for param in request.params]
    if extras is None:
        position_of, steps = _match_stock(request, list(saved)), {}
    else:
        listed = list(extras.get("parameters", ()))
        if len(listed) != len(names):
            raise ValueError(
                f"the state dict is for {len(listed)} parameters, but there are {len(names)}"
            )
        same_names = len(set(names)) == len(names) and set(listed) == set(names)
        order = names if same_names else listed
        position_of = first_positions(order)
        steps = {
            name: step for name, step in zip(listed, extras["steps"], strict=True) if step != -1
        }
        if steps.keys() != saved.keys():
            raise ValueError(
                f"the state dict is incomplete for {min(steps.keys() ^ saved.keys())!r}"
            )

    records: dict[int, Record] = {}
    for name, stock in saved.items():
        position = position_of[name]
        record = {ours: stock[key] for ours, key in _ARRAYS.items() if key in stock}
        if name in state.get("master_weights", {}):
            record["master"] = state["master_weights"][name]
        step = steps[name] if extras else _recover_step(name, stock, _betas(request, position))
        records[position] = record | {"step": step}
    return records


def _creation_order(name: str) -> tuple[list[str], list[int]]:
    """linear_12.w_0 is (["linear_", ".w_", ""], [12, 0])."""
    return re.split(r"\d+", name), [int(digits) for digits in re.findall(r"\d+", name)]


def _match_stock(request: Request, saved: Sequence[str]) -> dict[str, int]:
    """By name if the names are ours. A model that was built again has other counters in its
    names, but makes its parameters in the same order."""
    position_of = first_positions(param.name for param in request.params)
    trained = [name for name, i in position_of.items() if not request.params[i].stop_gradient]
    if set(saved) <= set(trained):
        return position_of
    theirs, ours = sorted(saved, key=_creation_order), sorted(trained, key=_creation_order)
    if [_creation_order(n)[0] for n in theirs] == [_creation_order(n)[0] for n in ours]:
        return {old: position_of[new] for old, new in zip(theirs, ours, strict=True)}
    if strangers := [name for name in theirs if name not in position_of]:
        raise ValueError(
            f"cannot tell whose state {strangers[0]!r} is: this optimizer has no parameter of that "
            f"name, and its {len(ours)} trainable ones do not line up with the {len(theirs)} "
            "saved. Build the model under paddle.utils.unique_name.guard() to get the same names."
        )
    return position_of


def _recover_step(name: str, stock: Mapping[str, Any], betas: Sequence[float]) -> int:
    """Each power is a running float32 product, beta ** (step + 1), until it underflows."""
    counts: list[int] = []
    for key, beta in sorted(zip(_POWERS, betas, strict=True), key=lambda pair: -pair[1]):
        if key not in stock:
            raise ValueError(f"the state of {name!r} has no {key}")
        value = stock[key]
        array = FRAMEWORK.to_numpy(value) if FRAMEWORK.is_tensor(value) else np.asarray(value)
        power, rounded = float(array.item()), float(array.dtype.type(beta))
        if 0 < rounded < 1 and not power < _SMALLEST_NORMAL:
            steps = math.log(power) / math.log(rounded) - 1
            counts.append(round(steps))
            if not (steps > -0.1 and abs(steps - counts[0]) < 0.25):
                raise ValueError(
                    f"cannot recover the step count of {name!r}: its {key} of {power} does not fit "
                    f"this optimizer's betas, {betas}"
                )
    if counts or max(betas) == 0:
        return max(counts, default=0)
    warn(
        "the stock state's beta powers have underflowed, so its step count is known only to be "
        "large. Training continues correctly from the lowest count that fits."
    )
    return math.ceil(math.log(_SMALLEST_NORMAL) / math.log(max(betas)))
