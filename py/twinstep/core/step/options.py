"""An optimizer's settings, in terms that do not depend on the framework."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from twinstep import _core
from twinstep.core import checks
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.clip import limit_and_eps
from twinstep.core.matrices.settings import Matrices, Piece
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.rules import Setting, UpdateRule

FORMAT_KEYS = ("master_weights", "moment_dtype")  # the options that a group may have for itself


def _checked_format(fw: Framework, master_weights: Any, moment_dtype: Any) -> tuple[Any, Any]:
    """None stays None."""
    masters = (None, True, False, "remainder", "stochastic")
    if moment_dtype is not None:
        moments = ("float32", "bfloat16", "int8")
        moment_dtype = checks.choice("moment_dtype", fw.dtype_name(moment_dtype), moments)
    return checks.choice("master_weights", master_weights, masters), moment_dtype


@dataclass(frozen=True)
class Options:
    """The keyword arguments that twinstep adds to the stock optimizers."""

    master_weights: bool | str = True
    moment_dtype: str = "float32"
    skip_nonfinite: bool | None = None
    capturable: bool = False
    seed: int = 0
    offload_state: bool = False
    skip_spikes: SpikeRule | None = None
    step_in_backward: bool = False

    @classmethod
    def parse(
        cls,
        fw: Framework,
        master_weights: Any,
        moment_dtype: Any,
        skip_nonfinite: Any,
        capturable: Any,
        seed: Any,
        offload_state: Any = False,
        skip_spikes: Any = None,
        step_in_backward: Any = False,
    ) -> "Options":
        if not isinstance(skip_spikes, SpikeRule | None):
            kind = type(skip_spikes).__name__
            raise TypeError(f"skip_spikes must be a SpikeRule, such as SpikeRule(), got {kind}")
        masters, moments = _checked_format(fw, master_weights, moment_dtype)
        return cls(
            True if masters is None else masters,
            moments or "float32",
            None if skip_nonfinite is None else checks.flag("skip_nonfinite", skip_nonfinite),
            checks.flag("capturable", capturable),
            checks.whole_number("seed", seed, 0, 2**63 - 1),
            checks.flag("offload_state", offload_state),
            skip_spikes,
            checks.flag("step_in_backward", step_in_backward),
        )

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._by_name().items())

    def _by_name(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def _with(self, fw: Framework, key: str, value: Any) -> "Options":
        return self.parse(fw, **self._by_name() | {key: value})

    def refuse_in_group(self, fw: Framework, group: Mapping[str, Any]) -> None:
        for key in set(OPTION_NAMES) - {"capturable", "seed", *FORMAT_KEYS}:
            # ZeroRedundancyOptimizer copies the constructor's keywords into every group.
            if key in group and self._with(fw, key, group[key]) != self:
                raise ValueError(f"{key} belongs to the whole optimizer, not to one group")

    def of(self, group: "Group") -> "Options":
        """Returns these options with the group's own format of state, as far as it has one."""
        own = {key: value for key in FORMAT_KEYS if (value := getattr(group, key)) is not None}
        return replace(self, **own) if own else self

    def master_of(self, dtype: str) -> str:
        """Returns a key of `_core.MASTERS`. Only bfloat16 has the compact modes."""
        if dtype not in ("float16", "bfloat16") or self.master_weights is False:
            return "none"
        compact = isinstance(self.master_weights, str) and dtype == "bfloat16"
        return str(self.master_weights) if compact else "full"

    def measures(self, must_measure: bool) -> bool:
        """Whether a step takes the norm. It `must_measure` if it has a clip or a scaler."""
        if self.skip_spikes is not None and self.skip_nonfinite is False:
            raise ValueError("skip_nonfinite=False cannot be combined with skip_spikes")
        if must_measure and self.skip_nonfinite is False:
            raise ValueError(
                "skip_nonfinite=False cannot be combined with a grad_clip or a GradScaler: "
                "a gradient that is not finite can be neither clipped nor unscaled"
            )
        return must_measure or bool(self.skip_nonfinite or self.skip_spikes)


OPTION_NAMES = tuple(field.name for field in fields(Options))


class Group(NamedTuple):
    """What some parameters share in one step. Numbers may still be unchecked, or tensors."""

    lr: Any
    own: tuple[Any, ...]  # the rule's settings, in its order
    arrays: int  # how many of the rule's arrays of state each parameter needs
    decay: Any = 0.0  # decoupled weight decay
    penalty: Any = 0.0  # weight decay that is added to the gradient
    l1: bool = False  # whether the penalty multiplies the weight's sign, and not the weight
    factor: Any = 1.0  # multiplies the gradient after the clip; -1 maximizes
    clip: Any = None  # has a `clip_norm`, and is fused
    rate: Tensor | None = None  # multiplies lr, and is read on the device
    written: bool = False  # whether a step that only prepares unscales and clips in place
    counts_steps: bool = False  # whether to count steps, even if the rule can do without
    matrices: Matrices | None = None  # for a rule that has two stages
    master_weights: bool | str | None = None  # where they differ from the optimizer's
    moment_dtype: str | None = None
    sparse: str = "all rows"  # what a sparse gradient steps: a key of `_core.SPARSE_KINDS`

    @property
    def is_lazy(self) -> bool:
        return self.sparse == "own rows"

    def with_lazy_mode(self, lazy_mode: Any) -> "Group":
        lazy_mode = lazy_mode is not None and checks.flag("lazy_mode", lazy_mode)
        if lazy_mode and self.matrices is not None:
            raise ValueError("lazy_mode=True cannot be combined with Muon, which mixes all rows")
        return self._replace(sparse="own rows") if lazy_mode else self

    def with_format(self, fw: Framework, settings: Mapping[str, Any]) -> "Group":
        """Adds the format of state that one of a framework's groups asks for."""
        if settings.keys().isdisjoint(FORMAT_KEYS):
            return self
        masters, moments = _checked_format(fw, *map(settings.get, FORMAT_KEYS))
        return self._replace(master_weights=masters, moment_dtype=moments)

    @property
    def numbers(self) -> tuple[Any, ...]:
        return self.lr, *self.own, self.decay, self.penalty, self.factor

    def row(self, fw: Framework, rule: UpdateRule) -> tuple[float, ...]:
        """Returns the checked numbers as a `ts_settings`.

        A schedule may round or overshoot to below zero, and stock steps on. So only `check_new`
        refuses a negative rate or decay.
        """
        limit, eps = (math.inf, 0.0) if self.clip is None else limit_and_eps(self.clip)
        row = dict.fromkeys(_core.SETTINGS_FIELDS, 0.0)
        row.update(
            lr=_number(fw, self.lr, _RATE),
            decay=_number(fw, self.decay, _DECAY),
            l2=_number(fw, self.penalty, _DECAY),
            sign=_number(fw, self.factor, _FACTOR),
            clip_limit=limit,
            clip_eps=eps,
        )
        for index, (value, setting) in enumerate(zip(self.own, rule.settings, strict=True)):
            row[f"own[{index}]"] = _number(fw, value, setting)
        return tuple(row.values())

    def pieces(self, fw: Framework, name: str, param: Tensor) -> list[Piece]:
        """Returns the parameter's matrices, if the rule needs any. Raises if it has none."""
        if self.matrices is None:
            return []
        fw.cut_of(name, param)  # which refuses a part that no rank could make whole
        return self.matrices.pieces(name, param.shape, fw.linear_output_axis)

    def check_new(self, fw: Framework, rule: UpdateRule) -> None:
        """Checks what a constructor demands."""
        for value, setting in (
            (self.lr if self.rate is None else self.rate, _RATE),
            *zip(self.own, rule.settings, strict=True),
            (self.decay, _DECAY),
            (self.penalty, _DECAY),
        ):
            _number(fw, value, setting._replace(low=setting.low_at_first))
        self.row(fw, rule)


_RATE, _DECAY, _FACTOR = map(Setting, ("the learning rate", "weight_decay", "rescale_grad"))


def _number(fw: Framework, value: Any, setting: Setting) -> float:
    label, low, high, _ = setting
    if type(value) is float and low < value < high:
        return value
    return checks.real(label, fw.number(label, value), "[)" if low == 0 else "()", low, high)
