"""What state a parameter needs and has, and the check of state that comes from elsewhere."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core import checks
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import Order
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.memory.deferred import Deferred, tensor_of
from twinstep.core.memory.offload import Offload
from twinstep.core.memory.packed import PackedMoments
from twinstep.core.step.options import Options
from twinstep.core.step.rules import MASTER_KEYS, UpdateRule

# One parameter's state by name: "step", the rule's arrays, and "master" or "remainder". An array is
# a tensor, or is `Deferred`.
Record = Mapping[str, Any]


class StateSpec(NamedTuple):
    """Everything that decides what state a parameter needs."""

    shape: tuple[int, ...]
    dtype: str
    device: Device
    master: str
    moment_dtype: str
    arrays: tuple[str, ...]  # the names of the rule's arrays
    offload: Offload | None

    @classmethod
    def of(
        cls, fw: Framework, name: str, param: Tensor, options: Options, arrays: tuple[str, ...]
    ) -> "StateSpec":
        if not fw.all_dense([param]):
            raise TypeError(f"{name} is {fw.why_not_dense(param)}; twinstep steps dense tensors")
        fw.check_float(name, param)
        dtype, device = fw.dtype(param), fw.device(param)
        fw.check_device(device)
        moments = "float64" if dtype == "float64" else options.moment_dtype
        gpu = fw.gpu_number(device) if options.offload_state else None
        offload = None if gpu is None else Offload(fw, gpu)
        master = options.master_of(dtype)
        return cls(tuple(param.shape), dtype, device, master, moments, arrays, offload)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def shape_in(self, order: Order | None) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in order) if order else self.shape

    @property
    def padded(self) -> int:
        return -(-self.numel // _core.STATE_ALIGN) * _core.STATE_ALIGN

    @property
    def moment_storage(self) -> tuple[str, int]:
        """The dtype of the buffer that holds the rule's arrays, and their elements in it."""
        if self.moment_dtype == "int8":
            return "uint8", _core.packed_bytes(self.numel, len(self.arrays))
        return self.moment_dtype, len(self.arrays) * self.padded


class Region(NamedTuple):
    """A place in a flat buffer."""

    buffer: Tensor
    offset: int


@dataclass(eq=False)
class ParamState:
    """One parameter's state. Its arrays follow the memory order that the parameter had at first."""

    param: Tensor
    spec: StateSpec
    order: Order | None
    header: Region
    moments: Region
    master: Region | None
    views: dict[str, Any]  # a Record of tensors, and of `Stowed` arrays
    packed: PackedMoments | None

    def region_of(self, key: str) -> Region:
        """Where one of the views lies."""
        if key == "step":
            return self.header
        return self.master if self.master and key in MASTER_KEYS else self.moments


class StateRequest(NamedTuple):
    """A parameter, and the state that it needs."""

    name: str  # for errors
    param: Tensor
    spec: StateSpec
    weight: Tensor  # the parameter, or this rank's part of it

    def keeping(self, rule: UpdateRule, record: Record) -> "StateRequest":
        """A parameter that needs no arrays for now keeps those that it has, as with stock."""
        if self.spec.arrays:
            return self
        arrays = tuple(name for name in rule.arrays if record.get(name) is not None)
        return self._replace(spec=self.spec._replace(arrays=arrays))


def check_record(fw: Framework, rule: UpdateRule, wanted: StateRequest, record: Record) -> Record:
    """Returns the record with its values as tensors, if it fits the parameter."""
    name, _, spec, _ = wanted
    record = {key: value for key, value in record.items() if value is not None}
    for key in ("step",) * rule.needs_step + rule.required_arrays:
        if key not in record:
            raise ValueError(f"the state of {name} has no {key!r}; is it from {rule.title}?")
    has_arrays = not record.keys().isdisjoint(rule.arrays)
    for key in spec.arrays if has_arrays else ():
        if key not in record:
            raise ValueError(f"the state of {name} has no {key!r}, which {rule.option} needs")
    for key, mode in (("remainder", "full"), ("master", "remainder")):
        if key in record and spec.master == mode:
            raise ValueError(
                f"the state of {name} has a {key}, which this optimizer's master_weights does not "
                "use; save_checkpoint and load_checkpoint convert between the two"
            )

    # Where stock counts no steps, its arrays show only that there has been one.
    step = fw.number("step", record.get("step", int(has_arrays)))
    step = checks.whole_number(f"the step of {name}", step)
    checked: dict[str, Any] = {"step": fw.from_numpy(np.array([step], np.int64)).reshape([])}
    for key in (*rule.arrays, *MASTER_KEYS):
        if key not in record:
            continue
        value, label = record[key], f"{key!r} of {name}"
        if isinstance(value, Deferred) and value.shape == spec.shape:
            checked[key] = value
            continue
        value = tensor_of(value)
        if isinstance(value, np.ndarray):
            value = fw.from_numpy(value.copy())
        elif fw.is_tensor(value):
            value = fw.local(fw.reduced(wanted.param, value))
        if not fw.is_tensor(value) or not fw.all_dense([value]):
            raise TypeError(f"{label} must be a dense tensor, got {type(value).__name__}")
        fw.check_device(fw.device(value))
        if tuple(value.shape) != spec.shape:
            raise ValueError(f"{label} must have shape {list(spec.shape)}, got {list(value.shape)}")
        if key != "remainder":
            fw.check_float(label, value)
        elif fw.dtype(value) != "int16":
            raise TypeError(f"{label} must be int16, got {fw.dtype(value)}")
        checked[key] = value
    return checked
