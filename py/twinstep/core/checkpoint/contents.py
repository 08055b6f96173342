"""What a checkpoint file holds. A file is understood fully, or it is refused."""

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from twinstep.core import checks, old_formats
from twinstep.core.checkpoint import tensor_file
from twinstep.core.checkpoint.settings import SavedGroup, SavedSettings, number_names
from twinstep.core.checkpoint.tensor_file import Stored
from twinstep.core.ema.counts import SavedCounts
from twinstep.core.matrices.settings import Iteration, Layout
from twinstep.core.optimizer import STATE_VERSION
from twinstep.core.scaler.rule import ScaleRule, Snapshot
from twinstep.core.stability.saved import SavedGuards
from twinstep.core.step.rules import PREPARE, RULES, SGD, UpdateRule

# Files in version 1 name no update rule. Version 3 adds guards and combined optimizers, and version
# 4 the settings, the checksum, Muon's matrices and a WeightEMA's averages.
VERSION = 4
_FRAMEWORKS = ("torch", "paddle")
_ENTRIES = ("version", "framework", "tied", "linear", "optional")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# The parts of a parameter's state that are one number, whatever its shape, and their dtypes.
CLIP_STATE = ("running_norm", "norms_seen")  # the adaptive clip's state
SCALARS = {"step": "int64"} | dict.fromkeys(CLIP_STATE, "float64")
AVERAGE = "average"  # a WeightEMA's
NOT_OF_A_RULE = ("model", AVERAGE, *CLIP_STATE)
FOREIGN = "foreign."  # starts each part of the state that none of our rules keeps
_ONLY_DTYPE = SCALARS | {"master": "float32"}


def _entries(
    what: str, value: object, required: Collection[str], optional: Collection[str] = ()
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    if absent := [key for key in required if key not in value]:
        raise ValueError(f"{what} has no {absent[0]!r}")
    if unknown := value.keys() - {*required, *optional}:
        raise ValueError(f"{what} has the unknown entry {min(unknown)!r}")
    return value


def _names(what: str, value: object, known: Collection[str]) -> set[str]:
    if not isinstance(value, list):
        raise ValueError(f"{what!r} is not a list")
    for name in value:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"{what!r} lists {name!r}, for which there is no tensor")
    return set(value)


def _rule_of(entry: object) -> UpdateRule:
    name = old_formats.rule_name(entry if isinstance(entry, dict) else {})
    return RULES[checks.choice("its update rule", name, tuple(RULES))]


def _extras(saved: dict[str, Any], version: object) -> dict[str, Any]:
    return {
        "version": checks.format_version("its optimizer state", version, STATE_VERSION),
        "rule": _rule_of(saved).name,
        "skipped_steps": checks.whole_number("skipped_steps", saved["skipped_steps"]),
        "seed": checks.whole_number("seed", saved["seed"], 0, 2**63 - 1),
    }


def _member(entry: object, version: object) -> dict[str, Any]:
    """Checks a member's entry: the extras of one of ours, or a foreign one's class and groups."""
    if not (isinstance(entry, dict) and "foreign" in entry):
        return _extras(
            _entries("a member", entry, ("rule", "skipped_steps", "seed"), ["settings"]), version
        )
    groups = _entries("a member", entry, ("foreign", "groups"), ["settings"])["groups"]
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise ValueError("a member's 'groups' is not a list of JSON objects")
    return entry


def _settings(entry: dict[str, Any], known: Collection[str]) -> SavedSettings | None:
    """Returns the settings in an optimizer's or a member's entry. Older files have none."""
    if "settings" not in entry:
        return None
    saved, groups = _entries("'settings'", entry["settings"], SavedSettings._fields), []
    rule = _rule_of(entry)
    for group in saved["groups"]:
        groups.append(SavedGroup(**_entries("a group", group, SavedGroup._fields)))
        _names("names", group["names"], known)
        names = [*number_names(rule), *Iteration._fields * rule.has_two_stages]
        _entries("a group's 'values'", group["values"], names, ["lazy_mode"])
    return SavedSettings(groups, dict(saved["own"]))


def _layout(entry: object) -> Layout:
    saved = dict(_entries("an entry of 'matrices'", entry, Layout._fields))
    outputs = tuple(checks.whole_number("outputs", size) for size in saved.pop("outputs"))
    return Layout(outputs=outputs, **{key: checks.whole_number(key, saved[key]) for key in saved})


class Contents:
    """The tensors of a file, mapped into memory, and what its header says of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        tensors, metadata, _ = self._mapped = tensor_file.read(path)
        if "twinstep" not in metadata:
            raise ValueError(f"{path} is a safetensors file, but not a twinstep checkpoint")
        self.parts: dict[str, dict[str, Stored]] = {}  # by name, then by "model", "step" and so on
        self.extras: dict[str, Any] | None = None  # the optimizer's state beside its tensors
        self.members: list[dict[str, Any]] = []  # the same for each of a CombinedOptimizer's
        self.settings: list[SavedSettings | None] = []  # the optimizer's, or else each member's
        self.remainders: set[str] = set()
        self.scaler: Snapshot | None = None
        self.ema: SavedCounts | None = None
        try:
            about = json.loads(metadata["twinstep"])
            version = about.get("version") if isinstance(about, dict) else None
            if checks.whole_number("its version", version, 1) <= VERSION:
                self._read_parts(tensors, _rule_of(about.get("optimizer")))
                self._read_about(about)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} has a damaged or unknown twinstep header: {error}") from None
        self._version = checks.format_version(str(path), version, VERSION)

    def verify(self) -> str:
        """Reads the whole file, and returns its checksum. Older files have none to compare."""
        found, saved = self._mapped.checksum(), self._mapped.metadata.get("crc32")
        if found != saved and (saved is not None or self._version > 3):
            raise ValueError(
                f"{self.path} is damaged: its checksum is {found}, but it was saved with {saved}"
            )
        return found

    def _read_parts(self, tensors: dict[str, Stored], rule: UpdateRule) -> None:
        rules = RULES.values() if rule is PREPARE else [rule]
        arrays = dict.fromkeys(array for each in rules for array in each.arrays)
        known = ("model", *SCALARS, *arrays, "master", AVERAGE)
        for key, stored in tensors.items():
            part, slash, name = key.partition("/")
            if not slash or not (part in known or part.startswith(FOREIGN)):
                raise ValueError(f"it holds {key!r}, but the known parts are {', '.join(known)}")
            self.parts.setdefault(name, {})[part] = stored
        for name, parts in self.parts.items():
            ours = [p for p in parts if p not in NOT_OF_A_RULE and not p.startswith(FOREIGN)]
            step = [] if SGD.record_keys.issuperset(ours) else ["step"]  # SGD can do without
            for part in ("model", *step, *rule.required_arrays) if ours else ["model"]:
                if part not in parts:
                    raise ValueError(f"{name!r} has optimizer state, but no {part!r}")
            for part, (dtype, array) in parts.items():
                dtypes = [only] if (only := _ONLY_DTYPE.get(part)) else [*_FLOATS]
                dtypes += [parts["model"].dtype] * (part == AVERAGE)
                shape = () if part in SCALARS else parts["model"].array.shape
                if (
                    part != "model"
                    and not part.startswith(FOREIGN)
                    and (dtype not in dtypes or array.shape != shape)
                ):
                    raise ValueError(f"the {part} of {name!r} is {dtype} {list(array.shape)}")

    def _read_about(self, about: dict[str, Any]) -> None:
        _entries("it", about, _ENTRIES, ("optimizer", "scaler", "ema", "matrices"))
        self.framework = checks.choice("its framework", about["framework"], _FRAMEWORKS)
        if not isinstance(tied := about["tied"], dict):
            raise ValueError("'tied' is not a JSON object")
        _names("tied", list(tied.values()), self.parts)
        if both := [name for name in tied if name in self.parts and tied[name] != name]:
            raise ValueError(f"{both[0]!r} is tied to another tensor, and stored too")
        self.stored_as: dict[str, str] = {name: name for name in self.parts} | tied
        self.weights = {name: self.parts[n]["model"] for name, n in self.stored_as.items()}
        self.linear = _names("linear", about["linear"], self.weights)
        self.optional = _names("optional", about["optional"], self.weights)
        layouts = _entries("'matrices'", about.get("matrices", {}), (), self.parts)
        self.matrices = {name: _layout(entry) for name, entry in layouts.items()}

        if "optimizer" in about:
            self._read_optimizer(about["optimizer"])
        elif any(parts.keys() - {"model", AVERAGE} for parts in self.parts.values()):
            raise ValueError("it holds optimizer state, but has no 'optimizer'")
        if "ema" in about:
            self.ema = SavedCounts.checked(_entries("'ema'", about["ema"], SavedCounts._fields))
        elif any(AVERAGE in parts for parts in self.parts.values()):
            raise ValueError("it holds averages, but has no 'ema'")
        self.has_scaler = "scaler" in about  # It is null if the scaler was disabled.
        if about.get("scaler") is not None:
            saved = _entries("'scaler'", about["scaler"], Snapshot.__dataclass_fields__)
            rule = ScaleRule(
                **_entries("the scaler's 'rule'", saved["rule"], ScaleRule.__dataclass_fields__)
            )
            self.scaler = dataclasses.replace(Snapshot(**saved), rule=rule).checked({})

    def _read_optimizer(self, entry: object) -> None:
        required = ("version", "skipped_steps", "seed", "remainders")
        saved = _entries("'optimizer'", entry, required, ["rule", "guards", "members", "settings"])
        self.extras = _extras(saved, saved["version"])
        if "guards" in saved:  # The running norms are tensors, so that they go by name.
            guards = _entries("'guards'", saved["guards"], ("skipped_spikes", "recent_norms"))
            self.extras["guards"] = SavedGuards.checked(guards | {"running_norms": []}, 0)._asdict()
        members = saved.get("members", [])
        if not isinstance(members, list) or bool(members) != (_rule_of(saved) is PREPARE):
            raise ValueError("'members' must be a list, which only a CombinedOptimizer has")
        self.members = [_member(member, saved["version"]) for member in members]
        self.settings = [_settings(each, self.parts) for each in members or [saved]]
        joined = {
            name
            for name, parts in self.parts.items()
            if "master" in parts and parts["model"].dtype == "bfloat16"
        }
        self.remainders = _names("remainders", saved["remainders"], joined)
