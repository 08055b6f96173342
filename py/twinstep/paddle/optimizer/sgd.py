"""Stochastic gradient descent, with or without momentum."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import WeightDecayRegularizer

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import SGD
from twinstep.core.zero.options import Sharding
from twinstep.paddle import stock
from twinstep.paddle.optimizer.base import PaddleOptimizer, as_clip, checked_rate
from twinstep.paddle.optimizer.groups import Kind, lazy_mode_of
from twinstep.paddle.optimizer.state.names import StockNames


def sgd_group(optimizer: Any, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
    """Reads the settings of an SGD, ours or stock."""
    penalty, l1 = kind.penalty(optimizer)
    group = Group(lr, (0.0, 0.0, 0.0), arrays=0, penalty=penalty, l1=l1)
    return group.with_lazy_mode(lazy_mode_of(optimizer, settings))


def momentum_group(optimizer: Any, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
    """Stock's kernel adds L2 decay to the rescaled gradient. L1 decay is added before it."""
    momentum = settings.get("momentum", optimizer._momentum)
    nesterov = float(bool(settings.get("use_nesterov", optimizer._use_nesterov)))
    factor = settings.get("rescale_grad", optimizer._rescale_grad)
    penalty, l1 = kind.penalty(optimizer)
    if l1 or kind.regularizer is None:
        penalty = penalty * factor
    method = settings.get("regularization_method", optimizer._regularization_method)
    if kind.regularizer is None and method == "l2_decay":
        if l1:
            raise ValueError(
                "a group has L2 decay, beside the optimizer's L1Decay; the fused step adds "
                "one of the two, so give each group its own weight_decay"
            )
        penalty += settings.get("regularization_coeff", optimizer._regularization_coeff)
    group = Group(lr, (momentum, 0.0, nesterov), arrays=1, penalty=penalty, l1=l1, factor=factor)
    return group.with_lazy_mode(lazy_mode_of(optimizer, settings))


class FusedSGD(PaddleOptimizer, stock.SGD):
    """`paddle.optimizer.SGD`, with unscaling, the overflow check and clipping folded in.

    >>> import paddle
    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.set_value(paddle.zeros([2]))
    >>> optimizer = FusedSGD(0.5, [weight], grad_clip=2.5)
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.tolist(), optimizer.grad_norm.item()
    ([-0.75, -1.0], 5.0)
    """

    _update_rule = SGD
    _stock_names = StockNames({})
    _settings = ("_lazy_mode",)
    _read_group = sgd_group

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Sequence[Any] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: Any = None,
        multi_precision: bool | None = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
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
            stock.SGD.__init__(
                *(self, checked_rate(learning_rate), parameters, weight_decay),
                *(as_clip(grad_clip), self._multi_precision, name),
            )
            self._lazy_mode = checks.flag("lazy_mode", lazy_mode)


class FusedMomentum(PaddleOptimizer, stock.Momentum):
    """`paddle.optimizer.Momentum`, with unscaling, the overflow check and clipping folded in.

    >>> import paddle
    >>> weight = paddle.create_parameter([1], "float32")
    >>> weight.set_value(paddle.zeros([1]))
    >>> optimizer = FusedMomentum(1.0, 0.5, [weight])
    >>> weight.grad = paddle.ones([1])
    >>> optimizer.step()
    >>> optimizer.step()
    >>> weight.item()
    -2.5

    `use_multi_tensor` is accepted and has no effect.
    """

    _update_rule = SGD
    _stock_names = StockNames({"momentum_buffer": "velocity"})
    _settings = (
        *("_momentum", "_use_nesterov", "_rescale_grad", "_lazy_mode"),
        *("_regularization_method", "_regularization_coeff"),
    )
    _read_group = momentum_group

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Sequence[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: Any = None,
        multi_precision: bool | None = None,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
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
            stock.Momentum.__init__(
                *(self, checked_rate(learning_rate), momentum, parameters, use_nesterov),
                *(weight_decay, as_clip(grad_clip), self._multi_precision, rescale_grad),
                name=name,
            )
            self._lazy_mode = checks.flag("lazy_mode", lazy_mode)
