"""Adam and AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle  # noqa: F401  (for the examples)
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import WeightDecayRegularizer

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import ADAM
from twinstep.core.zero.options import Sharding
from twinstep.paddle import stock
from twinstep.paddle.optimizer.base import Number, PaddleOptimizer, as_clip, checked_rate
from twinstep.paddle.optimizer.groups import IsDecayed, Kind, RateOf, lazy_mode_of
from twinstep.paddle.optimizer.state.names import StockNames


def checked_function(name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    return function


def adam_group(optimizer: Any, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
    """Reads the settings of an Adam, ours or stock, from a group or else from the optimizer."""
    own = (
        settings.get("beta1", optimizer._beta1),
        settings.get("beta2", optimizer._beta2),
        settings.get("epsilon", optimizer._epsilon),
    )
    penalty, l1 = kind.penalty(optimizer)
    arrays = 3 if getattr(optimizer, "_amsgrad", False) else 2  # Stock has it since Paddle 3.
    group = Group(lr, own, arrays, penalty=penalty, l1=l1)
    return group.with_lazy_mode(lazy_mode_of(optimizer, settings))


def adamw_group(optimizer: Any, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
    """Adds AdamW's decoupled decay to what `adam_group` reads."""
    decay = settings.get("weight_decay", optimizer._weight_decay) if kind.is_decayed else 0.0
    return adam_group(optimizer, settings, kind, lr)._replace(decay=decay)


class _AdamRule(PaddleOptimizer):
    """What FusedAdam and FusedAdamW share. Neither stock class derives from the other."""

    _update_rule = ADAM
    _stock_names = StockNames(
        {"exp_avg": "moment1", "exp_avg_sq": "moment2", "max_exp_avg_sq": "moment2_max"},
        powers=("beta1_pow_acc", "beta2_pow_acc"),
    )
    _settings = ("_beta1", "_beta2", "_epsilon", "_amsgrad", "_weight_decay", "_lazy_mode")
    _beta1: Any
    _beta2: Any
    _epsilon: Any
    _amsgrad: bool
    _read_group = adam_group


class FusedAdam(_AdamRule, stock.Adam):
    """`paddle.optimizer.Adam`, with unscaling, the overflow check and clipping folded in.

    >>> weight = paddle.create_parameter([2], "float32")
    >>> from twinstep.paddle import ClipGradByGlobalNorm
    >>> optimizer = FusedAdam(0.5, parameters=[weight], grad_clip=ClipGradByGlobalNorm(1.0))
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), optimizer.step_skipped.item()
    (5.0, False)

    `use_multi_tensor` is accepted and has no effect.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: Number = 1e-8,
        parameters: Sequence[Any] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool | None = None,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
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
        with self._around_stock_constructor(locals()):
            stock.Adam.__init__(
                *(self, checked_rate(learning_rate), beta1, beta2, epsilon, parameters),
                *(weight_decay, as_clip(grad_clip), lazy_mode, self._multi_precision),
                name=name,
            )
            self._amsgrad = checks.flag("amsgrad", amsgrad)


class FusedAdamW(_AdamRule, stock.AdamW):
    """`paddle.optimizer.AdamW`: FusedAdam with decoupled weight decay.

    >>> weight = paddle.create_parameter([1], "float32")
    >>> weight.set_value(paddle.ones([1]))
    >>> optimizer = FusedAdamW(0.5, parameters=[weight], weight_decay=0.5)
    >>> weight.grad = paddle.zeros([1])
    >>> optimizer.step()
    >>> weight.item()
    0.75
    """

    _read_group = adamw_group

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: Number = 1e-8,
        parameters: Sequence[Any] | None = None,
        weight_decay: Number = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: RateOf | None = None,
        apply_decay_param_fun: IsDecayed | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool | None = None,
        amsgrad: bool = False,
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
        with self._around_stock_constructor(locals()):
            decay = checks.real("weight_decay", self._fw.number("weight_decay", weight_decay))
            stock.AdamW.__init__(
                *(self, checked_rate(learning_rate), beta1, beta2, epsilon, parameters, decay),
                grad_clip=as_clip(grad_clip),
                lazy_mode=lazy_mode,
                multi_precision=self._multi_precision,
                name=name,
            )
            # The stock constructor refuses lr_ratio on a CPU.
            self._lr_ratio = checked_function("lr_ratio", lr_ratio)
            self._apply_decay_param_fun = checked_function(
                "apply_decay_param_fun", apply_decay_param_fun
            )
            self._amsgrad = checks.flag("amsgrad", amsgrad)
