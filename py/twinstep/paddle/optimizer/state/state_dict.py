"""Stock Paddle's optimizer state dict, to and from records.

Its keys hold parameter names and counters that depend on what else the process has built, and
Adam's has powers of the betas in place of step counts. Ours adds a tag for each parameter
(`extras.py`). Version 1 had one dict under the key "twinstep" instead.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from paddle import Tensor, bfloat16

from twinstep.core import old_formats
from twinstep.core.gradients.find import first_positions
from twinstep.core.step.request import Request
from twinstep.core.step.rules import POWER_KEYS, check_rule
from twinstep.core.step.spec import Record
from twinstep.paddle.auto_parallel import tensors as spread
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state import powers
from twinstep.paddle.optimizer.state.accumulators import Accumulators
from twinstep.paddle.optimizer.state.extras import (
    COUNT_AT,
    POSITION_AT,
    RUNNING_NORM_AT,
    Tag,
    as_array,
    checksum_of_names,
    with_running_norms,
)
from twinstep.paddle.optimizer.state.names import (
    MASTER_ENDING,
    StockNames,
    master_name,
    name_of,
    parameter_name,
)

_TAG = "twinstep"
_LONE_TAG = f"{_TAG}_0"
# Accumulators of stock rules that share a kind with one of ours, but are other rules.
_MORE_STATE = re.compile(r"_(moment2|inf_norm|beta1_pow_acc)_\d+$")

Saved = dict[str, dict[str, Any]]  # by name of the parameter, and then by kind


def is_trained(param: Tensor) -> bool:
    return not param.stop_gradient


def write(
    request: Request,
    records: Mapping[int, Record],
    extras: Mapping[str, Any],
    state: Accumulators,
    is_spread: bool = False,
) -> tuple[dict[str, Any], dict[int, Tensor]]:
    """Returns the state dict, which holds the records' own tensors, and its tags by position.

    With `is_spread` it is fit for Paddle's distributed checkpoint.
    """
    entries, masters, tags, names = dict[str, Tensor](), {}, {}, state.names
    kinds = {key: f"_{names.prefix}{kind}_0" for key, kind in names.by_key.items()}
    tag = Tag.of(extras, [name_of(param) for param in request.params])
    common, running = tag.words(), extras.get("guards", {}).get("running_norms", ())
    for position, param in enumerate(request.params):
        if (record := records.get(position, {})) or (running and running[position][1]):
            owner = name = state.name_of(param)
            if is_spread and "remainder" in record:  # the same bits, since no back end sends int16
                record = {**record, "remainder": _bits_as(record["remainder"], "bfloat16")}
            record = _laid_out(param, record)
            if "master" in record:
                masters[name], owner = record["master"], master_name(name)
            entries |= {owner + kinds[key]: record[key] for key in kinds if key in record}
            words = common.copy()
            words[POSITION_AT], words[COUNT_AT] = position, 1
            if running:
                words[RUNNING_NORM_AT:][:2].view(np.float64)[:] = running[position]
            # With or without a master, since tools find the name of a key's parameter before that.
            key = f"{master_name(name)}_{_TAG}_0"
            entries[key] = tags[position] = state.fill_tag(param, record, words)
    # A distributed checkpoint is loaded in place, into keys that a new optimizer must have too.
    is_needed = tag.skipped_steps or tag.seed or tag.shard or tag.guards
    if not tags and (is_needed or is_spread):
        entries[_LONE_TAG] = tags[-1] = FRAMEWORK.tensor_from(common, FRAMEWORK.host)
    for key, tensor in entries.items():
        tensor.name = key
    return entries | {"master_weights": masters} if masters else entries, tags


def _laid_out(param: Tensor, record: Record) -> Record:
    """As in stock, the powers are replicas. PaddleNLP takes plain ones for another stage's."""
    if not param.is_dist():
        return record
    mesh, laid_out = param.process_mesh, dict(record)
    for key in record.keys() - {"step"}:
        if key in POWER_KEYS:
            laid_out[key] = spread.from_local(record[key], [1], mesh, spread.replicated(mesh))
        else:
            laid_out[key] = spread.like_state(param, record[key])
        laid_out[key].name = record[key].name
    return laid_out


def _own_remainder(param: Tensor, saved: Tensor) -> Tensor:
    """Takes one that is shown as bfloat16, and sends it as int32, since a cast changes a NaN."""
    fw = FRAMEWORK
    wide = spread.mapped(saved, lambda part: fw.convert(_bits_as(part, "int16"), "int32", None))
    return fw.convert(spread.own_part(fw, param, wide), "int16", None)


def _bits_as(tensor: Tensor, dtype: str) -> Tensor:
    return FRAMEWORK.view(tensor.reshape([-1]).view(dtype), 0, tensor.shape)


def without_tags(state: Mapping[str, Any]) -> dict[str, Any]:
    """Only the entries that stock's state dict has too."""
    return {key: value for key, value in state.items() if not key.endswith(_LONE_TAG)}


def _by_parameter(state: Mapping[str, Any], names: StockNames, request: Request) -> Saved:
    kinds, prefix = "|".join([*names.kinds, _TAG]), names.prefix
    pattern = re.compile(rf"(.+?)(?:{MASTER_ENDING})?_(?:{re.escape(prefix)})?({kinds})_\d+")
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


def _add_tags(saved: Saved, extras: Mapping[str, Any], kinds: StockNames) -> None:
    """Gives a state dict of version 1 the tags that it would have today."""
    own = {"version": 1, "rule": old_formats.rule_name(extras), "skipped_steps": 0, "seed": 0}
    tag = Tag.of(own, list(extras.get("parameters", ())))
    for name, (position, step) in old_formats.paddle_steps(extras, saved).items():
        found = [as_array(saved[name][kind]) for kind in kinds.powers if kind in saved[name]]
        checksum = powers.checksum(found)
        saved[name][_TAG] = tag._replace(position=position, step=step, powers=checksum)


def read(
    request: Request, state: Mapping[str, Any], names: StockNames, is_spread: bool = False
) -> tuple[dict[int, Record], Mapping[str, Any] | None]:
    """The records by position, and the extras, of which a stock state dict has none."""
    saved, extras = _by_parameter(state, names, request), state.get(_TAG)
    tags = [stock[_TAG] for stock in saved.values() if _TAG in stock]
    if tags or _LONE_TAG in state:
        extras = (tags[0] if tags else Tag.read(_LONE_TAG, state[_LONE_TAG])).extras()
        check_rule(request.rule, extras["rule"])
    elif extras is not None:
        check_rule(request.rule, old_formats.rule_name(extras))
        _add_tags(saved, extras, names)
    # A tool that takes no nested dict holds each master under the name of its tensor.
    masters = {parameter_name(k): v for k, v in state.items() if parameter_name(str(k)) != str(k)}
    masters |= state.get("master_weights") or {}
    if not saved and not request.rule.required_arrays:  # Masters are all that stock's SGD has.
        saved = {name: {} for name in masters}
    position_of = _match(request, saved)
    records: dict[int, Record] = {}
    saved = {name: stock for name, stock in saved.items() if name in position_of}
    tag_at = {position_of[name]: stock[_TAG] for name, stock in saved.items() if _TAG in stock}
    extras = extras and with_running_norms(extras, tag_at, len(request.params))
    kinds = names.by_key
    for name, stock in saved.items():
        position, tag = position_of[name], stock.get(_TAG)
        if spread.is_elsewhere(param := request.params[position]):
            continue
        record = {key: stock[kind] for key, kind in kinds.items() if kind in stock}
        counts = powers.counts_of(request, position, tag and (tag.step, tag.powers), record)
        if names.powers and not counts:
            missing = next(kind for kind in names.powers if kind not in stock)
            raise ValueError(f"the state of {name!r} has no {missing}")
        arrays = {key: value for key, value in record.items() if key not in POWER_KEYS}
        arrays["master"] = masters.get(name)
        records[position] = counts | {
            key: _own_remainder(param, value)
            if is_spread and key == "remainder" and getattr(value, "dtype", None) == bfloat16
            else spread.own_part(FRAMEWORK, param, value)
            for key, value in arrays.items()
        }
    return records, extras


def _match(request: Request, saved: Saved) -> dict[str, int]:
    """Ours go by name if this optimizer has all the saved names. A model that was built again has
    other names, some of which may be the same by chance, and then they go by position."""
    tags: dict[str, Tag] = {name: stock[_TAG] for name, stock in saved.items() if _TAG in stock}
    if len(tags) != len(saved) or not tags:
        return _match_stock(request, list(saved))
    names = [name_of(param) for param in request.params]
    by_name, by_position = first_positions(names), {n: tag.position for n, tag in tags.items()}
    counts, count = {tag.parameters for tag in tags.values()}, len(names)
    # They do not fit if a tool has put them together from several optimizers.
    fit = counts == {count} and len({*by_position.values()} & {*range(count)}) == len(tags)
    agree = {tag.names for tag in tags.values()} == {checksum_of_names(names)}
    pairs = [(name, names[position]) for name, position in by_position.items()] if fit else []
    if tags.keys() <= by_name.keys() and (agree or not fit or not _have_shifted(pairs, names)):
        return by_name
    if not fit and all(name_of(p) in tags for p in request.params if is_trained(p)):
        return by_name  # As with stock, the state of other parameters is left out.
    if not fit:
        raise ValueError(f"the state dict is for {max(counts)} parameters, but there are {count}")
    return by_position


def _creation_order(name: str) -> tuple[list[str], list[int]]:
    """linear_12.w_0 is (["linear_", ".w_", ""], [12, 0])."""
    return re.split(r"\d+", name), [int(digits) for digits in re.findall(r"\d+", name)]


def _have_shifted(pairs: Sequence[tuple[str, str]], names: Iterable[str]) -> bool:
    """Whether the new name in each pair is what a process with more layers before would give.

    `names` are all of the optimizer's, which must have had a counter of at least 0 back then.
    """
    shifts: dict[tuple[str, ...], int] = {}
    for old, new in pairs:
        (words, before), (new_words, after) = _creation_order(old), _creation_order(new)
        shift = sum(after) - sum(before)
        if words != new_words or shifts.setdefault(tuple(words), shift) != shift:
            return False
    orders = map(_creation_order, names)
    return all(sum(counters) >= shifts.get(tuple(words), 0) for words, counters in orders)


def _match_stock(request: Request, saved: Sequence[str]) -> dict[str, int]:
    """By name if the names are ours. A model that was built again has other counters in its
    names, but makes its parameters in the same order."""
    position_of = first_positions(name_of(param) for param in request.params)
    trained = [name for name, i in position_of.items() if is_trained(request.params[i])]
    if set(saved) <= set(trained) or set(trained) <= set(saved):
        return position_of
    theirs, ours = sorted(saved, key=_creation_order), sorted(trained, key=_creation_order)
    if [_creation_order(n)[0] for n in theirs] == [_creation_order(n)[0] for n in ours]:
        pairs = list(zip(theirs, ours, strict=True))
        if not position_of.keys() >= set(saved) or _have_shifted(pairs, position_of):
            return {old: position_of[new] for old, new in pairs}
    if strangers := [name for name in theirs if name not in position_of]:
        raise ValueError(
            f"cannot tell whose state {strangers[0]!r} is: this optimizer has no parameter of that "
            f"name, and its {len(ours)} trainable ones do not line up with the {len(theirs)} "
            "saved. Build the model under paddle.utils.unique_name.guard() to get the same names."
        )
    return position_of


def sharded(
    state: Mapping[str, Any], weights: Mapping[str, Any], names: StockNames
) -> dict[str, Any]:
    """A state dict under the model's structured names, as stock's `sharded_state_dict` gives it.

    `weights` is the model's. The entries share the memory of those in `state`.
    """
    from paddle.distributed import ShardedWeight  # which Paddle has had since 3.2
    from paddle.distributed.flex_checkpoint.dcp import utils

    # A tied weight has its state under the first of its names.
    structured = {w.local_tensor.name: name for name, w in sorted(weights.items(), reverse=True)}
    entries = [(name, "w_0", master) for name, master in state.get("master_weights", {}).items()]
    pattern = re.compile(rf"(.+?)(?:{MASTER_ENDING})?_((?:{'|'.join([*names.kinds, _TAG])})_\d+)")
    matches = ((pattern.fullmatch(key), tensor) for key, tensor in state.items())
    entries += [(match[1], match[2], tensor) for match, tensor in matches if match]
    found = {}
    for name, kind, tensor in entries:
        weight, key = weights[structured[name]], f"{structured[name]}.{kind}"
        shape = tuple(tensor.shape)
        whole = kind.startswith((*names.powers, _TAG))
        place = (shape, (0,)) if whole else (weight.global_shape, weight.global_offset)
        if tensor.is_dist() and not whole:  # Under a sharding stage it is not cut as the weight is.
            layout = tensor.process_mesh, spread.placements_of(tensor)
            place = shape, utils.compute_local_shape_and_global_offset(list(shape), *layout)[1]
        found[key] = ShardedWeight(key, tensor, shape, *place)
    return found
