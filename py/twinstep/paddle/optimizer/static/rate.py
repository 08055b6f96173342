"""The learning rate of a static step.

Stock's float32 variable decides, so files, schedules and writes to it work as with stock. Where it
holds the rounded value of the optimizer's own rate, the step takes that in float64, as a dynamic
step does.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.optimizer.lr import LRScheduler

from twinstep.core import checks
from twinstep.paddle import ops, stock


class _Publisher:
    """Stands for a program's schedule, which the executor calls before each run. It also serves
    the program's earlier schedule, since the executor knows of only one. With the `key` of one of
    our steps, it posts the rate for the operator `declared_rate`."""

    def __init__(self, schedule: Any, key: int | None, earlier: Callable[[], None] | None) -> None:
        vars(self).update(_schedule=schedule, _key=key, _earlier=earlier)

    def __call__(self) -> float:
        if self._earlier is not None:
            self._earlier()
        if self._key is None:
            return float(self._schedule())
        rate = checks.real("the learning rate", float(self._schedule()), "()", -math.inf)
        ops.post_rate(self._key, rate)
        return rate

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The executor demands an LRScheduler."""
        return type(self._schedule)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is one of the schedule."""
        return copy.copy, (self._schedule,)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_schedule"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._schedule, name, value)


def _writer(schedule: Callable[[], float], variable: Any) -> Callable[[], None]:
    name, dtype = variable.name, convert_dtype(variable.dtype)

    def write() -> None:
        tensor = paddle.static.global_scope().find_var(name).get_tensor()
        place = tensor._place()
        typed = (
            paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()
        )
        tensor.set(np.array(float(schedule()), dtype), typed)

    return write


def _schedule_of(program: Any) -> Any:
    if "lr_scheduler" not in vars(program):
        raise AttributeError("this program has no lr_scheduler")
    return vars(program)["lr_scheduler"]


def _set_schedule(program: Any, schedule: Any) -> None:
    """A later stock optimizer assigns its own schedule, which would stop ours for good."""
    old = vars(program).get("lr_scheduler")
    if type(old) is _Publisher and type(schedule) is not _Publisher:
        schedule = _Publisher(schedule, None, _writer(old, program.lr_var))
    vars(program)["lr_scheduler"] = schedule


# For a program without one of our schedules, it acts as the plain attribute does.
_SCHEDULE = property(_schedule_of, _set_schedule, lambda program: vars(program).pop("lr_scheduler"))


def exact_rate(optimizer: Any, key: int) -> Any:
    main, rate = paddle.static.default_main_program(), optimizer._learning_rate
    earlier = _writer(main.lr_scheduler, main.lr_var) if hasattr(main, "lr_scheduler") else None
    if optimizer._global_learning_rate() is None:
        stock.Optimizer._create_global_learning_rate(optimizer)
    stocks = optimizer._global_learning_rate()
    if isinstance(rate, LRScheduler):
        type(main).lr_scheduler = _SCHEDULE
        main.lr_scheduler = _Publisher(rate, key, earlier)
        main.lr_var, main.lr_name = stocks, stocks.name
        exact = paddle.zeros([1, 1], "float64")
        ops.call("declared_rate", None, [exact], [key], ops.ASK_PADDLE_FOR_STREAM)
        exact = exact.reshape([])
    else:
        exact = paddle.full([], rate, "float64")
    stocks = stocks.reshape([])  # A write can leave it with the shape [1].
    return paddle.where(stocks == exact.astype(stocks.dtype), exact, stocks.astype("float64"))
