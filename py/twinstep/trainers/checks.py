"""What every adapter demands, in either framework."""

import dataclasses
import sys
from types import ModuleType
from typing import Any

from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.zero.shards import refuse_trainer


def instance(value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"this fuse() takes a {_name(kind)}, got {_name(type(value))}")


def package_of(value: Any, name: str, *packages: str) -> ModuleType:
    """For a class that is published under several package names. None of them is imported here."""
    for package in filter(None, map(sys.modules.get, packages)):
        if isinstance(value, getattr(package, name)):
            return package
    raise TypeError(f"this fuse() takes a {packages[0]}.{name}, got {_name(type(value))}")


def optimizer(value: Any) -> None:
    if not isinstance(value, FusedOptimizer):
        raise TypeError(
            "a fused trainer needs one of twinstep's optimizers, such as FusedAdamW, got "
            + _name(type(value))
        )
    if value.shards is not None:
        refuse_trainer("a trainer")


def always_measure(value: FusedOptimizer) -> None:
    """Steps will take the norm and skip if it is not finite, unless the user has said not to."""
    if value._options.skip_nonfinite is None:
        value._options = dataclasses.replace(value._options, skip_nonfinite=True)


def scaler(value: Any, kind: type, scales_loss: bool, setting: str) -> None:
    """`setting` is what makes this trainer scale its loss."""
    if value is None:
        return
    instance(value, kind)
    if not scales_loss:
        raise ValueError(f"this trainer does not scale its loss, so a scaler needs {setting}")


def parallelism(is_served: bool, found: str) -> None:
    if not is_served:
        raise NotImplementedError(
            "fuse() is for one device, DistributedDataParallel or FSDP2, and this trainer uses "
            + found
        )


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
