"""Stock Paddle's optimizer state dict, to and from records.

Its keys hold parameter names and counters that depend on what else the process has built, and
Adam's has powers of the betas in place of step counts. Ours adds a tag for each parameter
(`extras.py`). Version 1 had one dict under the key "twinstep" instead.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.utils.dlpack import from_dlpack, to_dlpack

from twinstep.core.gradients.find import first_positions
from twinstep.core.notices import warn
from twinstep.core.step.request import Request
from twinstep.core.step.rules import UNNAMED_RULE, check_rule
from twinstep.core.step.state import Record
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state.extras import (
    Tag,
    as_array,
    checksum_of_names,
    with_running_norms,
)
from twinstep.paddle.optimizer.state.names import StockNames

_TAG = "twinstep"
_LONE_TAG = f"{_TAG}_0"
_MASTER = r"_fp32_master_\d+"
# Accumulators of stock rules that share a kind with one of ours, but are other rules.
_MORE_STATE = re.compile(r"_(moment2|inf_norm|beta1_pow_acc)_\d+$")
_SMALLEST_NORMAL = 2.0**-126

Saved = dict[str, dict[str, Any]]  # by name of the parameter, and then by kind


def name_of(param: Tensor) -> str:
    return param.name


def is_trained(param: Tensor) -> bool:
    return not param.stop_gradient


def master_name(name: str) -> str:
    return f"{name}_fp32_master_0"


def parameter_name(owner: str) -> str:
    """An accumulator's owner is a parameter or its master."""
    return re.sub(f"{_MASTER}$", "", owner)


def standalone(view: Tensor, name: str) -> Tensor:
    """The same memory, as a tensor that does not know of the flat buffer around it. Otherwise
    `paddle.save` would copy the whole buffer once for each entry."""
    with FRAMEWORK.working_on(view.place):  # Paddle 2.6 copies it, to the current place
        tensor = from_dlpack(to_dlpack(view)) if FRAMEWORK.numel(view) else view.detach()
    tensor.name = name
    return tensor


def _betas(request: Request, position: int, names: StockNames) -> list[float]:
    own = request.groups[request.group_of[position]].own[: len(names.powers)]
    return [float(FRAMEWORK.number("beta", beta)) for beta in own]


def accumulators(
    request: Request, position: int, record: Record, names: StockNames
) -> dict[str, Tensor]:
    """One parameter's record in stock's terms, but for its master."""
    found = {stock: record[ours] for ours, stock in names.of_tensors.items() if ours in record}
    dtype = np.float64 if "float64" in map(FRAMEWORK.dtype, found.values()) else np.float32
    step = int(record["step"].item())
    for kind, beta in zip(names.powers, _betas(request, position, names), strict=True):
        power = np.array([float(dtype(beta)) ** (step + 1)], dtype)
        found[kind] = FRAMEWORK.copy(FRAMEWORK.from_numpy(power))
    return found


def record_of(stock: Mapping[str, Any], master: Any, names: StockNames) -> dict[str, Any]:
    """The reverse of `accumulators`, but for the step count."""
    record = {ours: stock[kind] for ours, kind in names.of_tensors.items() if kind in stock}
    return record if master is None else record | {"master": master}


def _checksum(stock: Mapping[str, Any], names: StockNames) -> int:
    powers = (as_array(stock[kind]).tobytes() for kind in names.powers if kind in stock)
    return zlib.crc32(b"".join(powers))


def write(
    request: Request, records: Mapping[int, Record], extras: Mapping[str, Any], names: StockNames
) -> tuple[dict[str, Any], dict[int, Any]]:
    """Also returns each parameter's tag and powers, by its id. They share the entries' memory."""
    counts = {}
    entries, masters, taken = dict[str, Tensor](), {}, set()
    tag = Tag.of(extras, [name_of(param) for param in request.params])
    for position, record in records.items():
        name = name_of(request.params[position])
        if name in taken:  # Paddle lets parameters share a name
            name += f"@{position}"
        taken.add(owner := name)
        if "master" in record:
            masters[name] = standalone(record["master"], owner := master_name(name))
        stock = accumulators(request, position, record, names)
        entries |= {f"{owner}_{names.prefix}{kind}_0": tensor for kind, tensor in stock.items()}
        step, powers = int(record["step"].item()), _checksum(stock, names)
        own = tag.at(position, extras)._replace(step=step, powers=powers)
        # With or without a master, since tools find the name of a key's parameter before that.
        entries[f"{master_name(name)}_{_TAG}_0"] = tensor = own.tensor()
        counts[id(request.params[position])] = tensor, {k: stock[k] for k in names.powers}
    if not records and (tag.skipped_steps or tag.seed or tag.shard or tag.guards):
        entries[_LONE_TAG] = tag.tensor()
    state: dict[str, Any] = {key: standalone(tensor, key) for key, tensor in entries.items()}
    return state | {"master_weights": masters} if masters else state, counts


def without_tags(state: Mapping[str, Any]) -> dict[str, Any]:
    """Only the entries that stock's state dict has too."""
    return {key: value for key, value in state.items() if not key.endswith(_LONE_TAG)}


def _by_parameter(state: Mapping[str, Any], names: StockNames, request: Request) -> Saved:
    kinds, prefix = "|".join([*names.kinds, _TAG]), names.prefix
    pattern = re.compile(rf"(.+?)(?:{_MASTER})?_(?:{re.escape(prefix)})?({kinds})_\d+")
    saved: Saved = {}
    own, first_owner = set(map(name_of, request.params)), dict[int, str]()
    for key, value in state.items():
        if match := pattern.fullmatch(str(key)):
            # paddle.Model.load adds each entry once more, with letters after its parameter's name.
            owner = first_owner.setdefault(id(value), match[1])
            if match[1].startswith(f"{owner}_") and match[1] not in own:
                continue
            value = Tag.read(key, value) if match[2] == _TAG else value
            saved.setdefault(match[1], {})[match[2]] = value
    if any(_TAG in stock for stock in saved.values()):  # which names its rule
        return saved
    # Beside the rule's keys others do no harm, since paddle.Model adds its own.
    known = ("master_weights", "LR_Scheduler", _TAG, _LONE_TAG, "StructuredToParameterName@@")
    others = [str(k) for k in state if k not in known and not pattern.fullmatch(str(k))]
    others = [key for key in others if parameter_name(key) == key]  # not masters
    if saved:
        others = [] if names.powers else [k for k in others if _MORE_STATE.search(k)]
    if others:
        raise ValueError(
            f"the state dict has a key {others[0]!r}; is it from {request.rule.title}?"
        )
    return saved


def _tag_version_1(saved: Saved, extras: Mapping[str, Any], kinds: StockNames) -> None:
    """A state dict that has no state may have been laid under stock's, whose steps then count."""
    names = list(extras.get("parameters", ()))
    tag = Tag.of({"version": 1, "rule": UNNAMED_RULE.name, "skipped_steps": 0, "seed": 0}, names)
    steps = zip(names, extras.get("steps", ()), strict=True)
    for position, (name, step) in enumerate(steps):
        if step != -1:
            if name not in saved:
                raise ValueError(f"the state dict is incomplete for {name!r}")
            saved[name][_TAG] = tag._replace(
                position=position, step=step, powers=_checksum(saved[name], kinds)
            )


def read(
    request: Request, state: Mapping[str, Any], names: StockNames
) -> tuple[dict[int, Record], Mapping[str, Any] | None]:
    """The records by position, and the extras, of which a stock state dict has none."""
    saved, extras = _by_parameter(state, names, request), state.get(_TAG)
    tags = [stock[_TAG] for stock in saved.values() if _TAG in stock]
    if tags or _LONE_TAG in state:
        extras = (tags[0] if tags else Tag.read(_LONE_TAG, state[_LONE_TAG])).extras()
        check_rule(request.rule, extras["rule"])
    elif extras is not None:
        check_rule(request.rule, UNNAMED_RULE.name)
        _tag_version_1(saved, extras, names)
    # A tool that takes no nested dict holds each master under the name of its tensor.
    masters = {parameter_name(k): v for k, v in state.items() if parameter_name(str(k)) != str(k)}
    masters |= state.get("master_weights") or {}
    if not saved and not request.rule.required_arrays:  # Masters are all that stock's SGD has.
        saved = {name: {} for name in masters}
    position_of = _match(request, saved)
    records: dict[int, Record] = {}
    tag_at = {position_of[name]: stock[_TAG] for name, stock in saved.items() if _TAG in stock}
    extras = extras and with_running_norms(extras, tag_at, len(request.params))
    for name, stock in saved.items():
        position = position_of[name]
        step = step_of(request, position, stock.get(_TAG), stock, names)
        records[position] = record_of(stock, masters.get(name), names) | {"step": step}
    return records, extras


def step_of(
    request: Request, position: int, tag: Tag | None, stock: Mapping[str, Any], names: StockNames
) -> int | None:
    """Powers that differ from the tag's were laid over it, from a stock state dict."""
    if tag is not None and tag.powers == _checksum(stock, names):
        return tag.step
    return recover_step(request, position, stock, names)


def _match(request: Request, saved: Saved) -> dict[str, int]:
    """Ours go by name if all names agree. A model that was built again has other names, some of
    which may be the same by chance, and then they go by position."""
    tags: dict[str, Tag] = {name: stock[_TAG] for name, stock in saved.items() if _TAG in stock}
    if len(tags) != len(saved) or not tags:
        return _match_stock(request, list(saved))
    names = [name_of(param) for param in request.params]
    by_name, by_position = first_positions(names), {n: tag.position for n, tag in tags.items()}
    counts, count = {tag.parameters for tag in tags.values()}, len(names)
    # They do not fit if a tool has put them together from several optimizers.
    fit = counts == {count} and len({*by_position.values()} & {*range(count)}) == len(tags)
    agree = {tag.names for tag in tags.values()} == {checksum_of_names(names)}
    if tags.keys() <= by_name.keys() and (agree or not fit):
        return by_name
    if not fit:
        raise ValueError(f"the state dict is for {max(counts)} parameters, but there are {count}")
    return by_position


def _creation_order(name: str) -> tuple[list[str], list[int]]:
    """linear_12.w_0 is (["linear_", ".w_", ""], [12, 0])."""
    return re.split(r"\d+", name), [int(digits) for digits in re.findall(r"\d+", name)]


def _match_stock(request: Request, saved: Sequence[str]) -> dict[str, int]:
    """By name if the names are ours. A model that was built again has other counters in its
    names, but makes its parameters in the same order."""
    position_of = first_positions(name_of(param) for param in request.params)
    trained = [name for name, i in position_of.items() if is_trained(request.params[i])]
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


def recover_step(
    request: Request, position: int, stock: Mapping[str, Any], names: StockNames
) -> int | None:
    """Each power is a running float32 product, beta ** (step + 1), until it underflows."""
    if not names.powers:
        return None
    name, betas = name_of(request.params[position]), tuple(_betas(request, position, names))
    counts: list[int] = []
    for key, beta in sorted(zip(names.powers, betas, strict=True), key=lambda pair: -pair[1]):
        if key not in stock:
            raise ValueError(f"the state of {name!r} has no {key}")
        array = as_array(stock[key])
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


def sharded(
    state: Mapping[str, Any], weights: Mapping[str, Any], names: StockNames
) -> dict[str, Any]:
    """A state dict under the model's structured names, as stock's `sharded_state_dict` gives it.

    `weights` is the model's. The entries share the memory of those in `state`.
    """
    from paddle.distributed import ShardedWeight  # which Paddle has had since 3.2

    # A tied weight has its state under the first of its names.
    structured = {w.local_tensor.name: name for name, w in sorted(weights.items(), reverse=True)}
    entries = [(name, "w_0", master) for name, master in state.get("master_weights", {}).items()]
    pattern = re.compile(rf"(.+?)(?:{_MASTER})?_((?:{'|'.join([*names.kinds, _TAG])})_\d+)")
    matches = ((pattern.fullmatch(key), tensor) for key, tensor in state.items())
    entries += [(match[1], match[2], tensor) for match, tensor in matches if match]
    found = {}
    for name, kind, tensor in entries:
        weight, key = weights[structured[name]], f"{structured[name]}.{kind}"
        shape = tuple(tensor.shape)
        whole = kind.startswith((*names.powers, _TAG))
        place = (shape, (0,)) if whole else (weight.global_shape, weight.global_offset)
        found[key] = ShardedWeight(key, tensor, shape, *place)
    return found
