"""The learning rate of a static step, in float64 as a dynamic step has it.

Stock's variable is float32, and stays in the program so that files have stock's contents.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.optimizer.lr import LRScheduler

from twinstep.paddle import stock

_Target = tuple[Any, Callable[[], float]]  # a variable, and the schedule that it follows


class _Publisher:
    """Stands for a program's schedule, which the executor calls before each run. It then writes the
    variables that the executor would not, since that knows of only one."""

    def __init__(self, schedule: LRScheduler, stocks: Any, targets: list[_Target]) -> None:
        typed = [(variable.name, convert_dtype(variable.dtype), rate) for variable, rate in targets]
        vars(self).update(_schedule=schedule, _stocks=stocks.name, _targets=typed)

    def __call__(self) -> float:
        scope = paddle.static.global_scope()
        place = scope.find_var(self._stocks).get_tensor()._place()
        for name, dtype, rate in self._targets:
            scope.find_var(name).get_tensor().set(np.array(float(rate()), dtype), _typed(place))
        return float(self._schedule())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The executor demands an LRScheduler."""
        return type(self._schedule)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_schedule"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._schedule, name, value)


def _typed(place: Any) -> Any:
    return paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()


def exact_rate(optimizer: Any) -> Any:
    """A constant rate is the optimizer's, unless a load or the program has put another into stock's
    variable."""
    main, rate = paddle.static.default_main_program(), optimizer._learning_rate
    earlier = [(main.lr_var, main.lr_scheduler)] if hasattr(main, "lr_scheduler") else []
    if optimizer._global_learning_rate() is None:
        stock.Optimizer._create_global_learning_rate(optimizer)
    stocks = optimizer._global_learning_rate()
    if not isinstance(rate, LRScheduler):
        exact = paddle.full(stocks.shape, rate, "float64")
        return paddle.where(stocks == exact.astype(stocks.dtype), exact, stocks.astype("float64"))
    exact = _unsaved_variable(float(rate()))
    main.lr_scheduler = _Publisher(rate, stocks, [*earlier, (exact, rate)])
    main.lr_var, main.lr_name = stocks, stocks.name
    return exact


def _unsaved_variable(first: float) -> Any:
    """A parameter that is not persistent stays out of files, and is freed after each run."""
    name = paddle.utils.unique_name.generate("twinstep_rate")
    with paddle.static.program_guard(startup := paddle.static.default_startup_program()):
        (value := paddle.full([], first, "float64")).persistable = True
        paddle._pir_ops.set_parameter(value, name)
    paddle.static.default_main_program().set_parameters_from(startup)
    variable = paddle._pir_ops.parameter(name)
    variable.persistable, variable.stop_gradient = False, True
    return variable
