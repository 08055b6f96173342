"""What state a parameter needs, and the check of state that comes from elsewhere."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from twinstep.core import checks
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.memory.deferred import Deferred, tensor_of
from twinstep.core.step.options import Group, Options
from twinstep.core.step.rules import COUNT_KEYS, MASTER_KEYS, POWER_KEYS, UpdateRule

# One parameter's state by name: the `COUNT_KEYS` that it has, the rule's arrays, and "master" or
# "remainder". An array is a tensor, or is `Deferred`.
Record = Mapping[str, Any]

_MASTER_ARRAYS = {"full": {"master": "float32"}, "remainder": {"remainder": "int16"}}


class StateSpec(NamedTuple):
    """Everything that decides what state a parameter needs."""

    shape: tuple[int, ...]
    dtype: str
    device: Device
    master: str
    moment_dtype: str
    arrays: tuple[str, ...]  # the names of the rule's arrays
    offload: int | None  # the GPU's number, if the arrays and the master are in pinned memory
    rule_counts: bool  # whether the rule needs a count of steps

    @classmethod
    def of(
        cls,
        fw: Framework,
        name: str,
        param: Tensor,
        options: Options,
        rule: UpdateRule,
        group: Group,
    ) -> "StateSpec":
        if not fw.all_dense([param]):
            raise TypeError(f"{name} is {fw.why_not_dense(param)}; twinstep steps dense tensors")
        fw.check_float(name, param)
        dtype, device, shape = fw.dtype(param), fw.device(param), tuple(param.shape)
        fw.check_device(device)
        gpu = fw.gpu_number(device) if options.offload_state and 0 not in shape else None
        return cls.anywhere(shape, dtype, options, rule, group)._replace(device=device, offload=gpu)

    @classmethod
    def anywhere(
        cls, shape: tuple[int, ...], dtype: str, options: Options, rule: UpdateRule, group: Group
    ) -> "StateSpec":
        """For a weight that has no device yet."""
        moments = "float64" if dtype == "float64" else options.moment_dtype
        master, arrays = options.master_of(dtype), rule.arrays[: group.arrays]
        counts = rule.needs_step or group.counts_steps
        return cls(shape, dtype, cast(Device, None), master, moments, arrays, None, counts)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        return self.moment_dtype == "int8" and bool(self.arrays) and self.numel > 0

    @property
    def rounds_at_random(self) -> bool:
        narrow = bool(self.arrays) and self.moment_dtype in ("bfloat16", "int8")
        return narrow or self.master == "stochastic"

    @property
    def counts_steps(self) -> bool:
        """Random bits depend on the count too."""
        return self.rule_counts or self.rounds_at_random

    @property
    def tensors(self) -> dict[str, str]:
        """The dtype of each plain tensor of the weight's shape, by its name."""
        moments = self.moment_dtype.replace("int8", "bfloat16")
        arrays = {} if self.is_packed else dict.fromkeys(self.arrays, moments)
        return arrays | _MASTER_ARRAYS.get(self.master, {})


class StateRequest(NamedTuple):
    """A parameter, and the state that it needs."""

    name: str  # for errors
    param: Tensor
    spec: StateSpec
    weight: Tensor  # the parameter, or this rank's part of it
    group: Group

    def keeping(self, rule: UpdateRule, record: Record) -> "StateRequest":
        """A parameter that needs no arrays for now keeps those that it has, as with stock."""
        if self.spec.arrays:
            return self
        arrays = tuple(name for name in rule.arrays if record.get(name) is not None)
        return self._replace(spec=self.spec._replace(arrays=arrays))


def checked_count(fw: Framework, name: str, step: Any) -> float:
    """Returns a count of steps. A program that scales or averages counts may leave a fraction."""
    return checks.real(f"the step of {name}", fw.number("step", step), "[]", 0, 2**53)


def require_keys(rule: UpdateRule, name: str, record: Record) -> None:
    needs_step = rule.needs_step and not record.keys() >= {*POWER_KEYS}
    for key in ("step",) * needs_step + rule.required_arrays:
        if key not in record:
            raise ValueError(f"the state of {name} has no {key!r}; is it from {rule.title}?")


def checked_array(fw: Framework, wanted: StateRequest, key: str, value: Any) -> Tensor | Deferred:
    """Returns this rank's part of an array, if it fits the parameter."""
    label, shape = f"{key!r} of {wanted.name}", wanted.spec.shape
    if isinstance(value, Deferred) and value.shape == shape:
        return value
    value = tensor_of(value)
    if isinstance(value, np.ndarray):
        value = fw.from_numpy(value.copy())
    elif fw.is_tensor(value):
        value = fw.local(fw.reduced(wanted.param, value))
    if not fw.is_tensor(value) or not fw.all_dense([value]):
        raise TypeError(f"{label} must be a dense tensor, got {type(value).__name__}")
    fw.check_device(fw.device(value))
    if tuple(value.shape) != shape:
        raise ValueError(f"{label} must have shape {list(shape)}, got {list(value.shape)}")
    if key != "remainder":
        fw.check_float(label, value)
    elif fw.dtype(value) != "int16":
        raise TypeError(f"{label} must be int16, got {fw.dtype(value)}")
    return value


def check_record(fw: Framework, rule: UpdateRule, wanted: StateRequest, record: Record) -> Record:
    """Returns a record that is to be loaded, if it fits the parameter."""
    name, spec = wanted.name, wanted.spec
    record = {key: value for key, value in record.items() if value is not None}
    require_keys(rule, name, record)
    for key in () if record.keys().isdisjoint(rule.arrays) else spec.arrays:
        if key not in record:
            raise ValueError(f"the state of {name} has no {key!r}, which {rule.option} needs")
    for key, mode in (("remainder", "full"), ("master", "remainder")):
        if key in record and spec.master == mode:
            raise ValueError(
                f"the state of {name} has a {key}, which this optimizer's master_weights does not "
                "use; save_checkpoint and load_checkpoint convert between the two"
            )
    checked_count(fw, name, record.get("step", 0))
    keys = [key for key in (*rule.arrays, *MASTER_KEYS) if key in record]
    counts = {key: record[key] for key in COUNT_KEYS if key in record}
    return counts | {key: checked_array(fw, wanted, key, record[key]) for key in keys}
