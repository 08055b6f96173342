"""Lion."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import LION
from twinstep.core.zero.options import Sharding
from twinstep.paddle import stock
from twinstep.paddle.optimizer.adam import checked_function
from twinstep.paddle.optimizer.base import Number, PaddleOptimizer, as_clip, checked_rate
from twinstep.paddle.optimizer.groups import IsDecayed, Kind, RateOf, lazy_mode_of
from twinstep.paddle.optimizer.state.names import StockNames


class _AdamWGroups(stock.Optimizer):
    """As with AdamW, a group's `weight_decay` does not become a regularizer of its parameters."""

    _add_param_group = stock.AdamW._add_param_group


class DecaysLikeAdamW(PaddleOptimizer, _AdamWGroups):
    """The base of the optimizers that have decoupled decay, and that Paddle has no class for."""

    _weight_decay: Number

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Does a constructor's work. Each of `_settings` takes the argument of its name."""
        with self._around_stock_constructor(arguments):
            stock.Optimizer.__init__(
                *(self, checked_rate(arguments["learning_rate"]), arguments["parameters"], None),
                *(as_clip(arguments["grad_clip"]), arguments["name"]),
            )
            for name in self._settings:
                setattr(self, name, arguments[name.removeprefix("_")])
            for name in ("lr_ratio", "apply_decay_param_fun"):
                setattr(self, f"_{name}", checked_function(name, arguments[name]))

    def _decay(self, settings: Mapping[str, Any], kind: Kind) -> Number:
        decay = settings.get("weight_decay")  # Stock's base gives None to a group that has none.
        return (self._weight_decay if decay is None else decay) if kind.is_decayed else 0.0


class FusedLion(DecaysLikeAdamW):
    """Lion, which moves each weight by the learning rate, against the sign of its momentum.

    >>> import paddle
    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.set_value(paddle.zeros([2]))
    >>> optimizer = FusedLion(0.25, parameters=[weight])
    >>> weight.grad = paddle.to_tensor([3.0, -0.001])
    >>> optimizer.step()
    >>> weight.tolist()
    [-0.25, 0.25]

    It has FusedAdamW's arguments but for `epsilon` and `amsgrad`, and its decay is decoupled too.
    """

    _update_rule = LION
    _stock_names = StockNames({"exp_avg": "moment1"})
    _settings = ("_beta1", "_beta2", "_weight_decay", "_lazy_mode")
    _beta1: Number
    _beta2: Number

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-4,
        beta1: Number = 0.9,
        beta2: Number = 0.99,
        parameters: Sequence[Any] | None = None,
        weight_decay: Number = 0.0,
        use_lowprecision_moment: bool = False,
        lr_ratio: RateOf | None = None,
        apply_decay_param_fun: IsDecayed | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool | None = None,
        name: str | None = None,
        *,
        master_weights: bool | str | None = None,
        moment_dtype: Any = None,
        offload_state: bool = False,
        step_in_backward: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        capturable: bool = False,
        seed: int = 0,
        process_group: Any = None,
        sharding: Sharding | None = None,
    ) -> None:
        self._start(locals())

    @override
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        betas = settings.get("beta1", self._beta1), settings.get("beta2", self._beta2)
        decay = self._decay(settings, kind)
        penalty, l1 = kind.penalty(self)
        group = Group(lr, betas, arrays=1, decay=decay, penalty=penalty, l1=l1, counts_steps=True)
        return group.with_lazy_mode(lazy_mode_of(self, settings))
