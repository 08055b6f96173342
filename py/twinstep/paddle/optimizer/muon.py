"""Muon."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import WeightDecayRegularizer
from typing_extensions import override

from twinstep.core.matrices.settings import (
    CLASSIC,
    SETTING_NAMES,
    Matrices,
    adopt_group,
    without_arrays,
)
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group
from twinstep.core.step.rules import MUON
from twinstep.core.zero.options import Sharding
from twinstep.paddle.optimizer.base import Number
from twinstep.paddle.optimizer.groups import IsDecayed, Kind, RateOf
from twinstep.paddle.optimizer.lion import DecaysLikeAdamW
from twinstep.paddle.optimizer.state.names import StockNames

_AS_IN_TORCH = {"epsilon": "eps", "use_nesterov": "nesterov"}


class FusedMuon(DecaysLikeAdamW):
    """Muon, which moves each matrix along its orthogonalized momentum.

    >>> import paddle
    >>> weight = paddle.create_parameter([2, 2], "float32")
    >>> weight.set_value(paddle.zeros([2, 2]))
    >>> optimizer = FusedMuon(1.0, [weight], ns_coefficients=(1.5, -0.5, 0), ns_steps=20)
    >>> weight.grad = paddle.to_tensor([[0.0, 5.0], [-0.1, 0.0]])
    >>> optimizer.step()
    >>> weight.round().tolist()
    [[0.0, -1.0], [1.0, 0.0]]

    After `parameters` it has the arguments of `torch.optim.Muon`. With `products="exact"` the bits
    are the same on every device; "fast" promises none. A group's `output_axis`, `split` and
    `stacked` say where the matrices of its parameters are. See docs/muon.md.
    """

    _update_rule = MUON
    _stock_names = StockNames({"momentum_buffer": "momentum_buffer"})
    _settings = tuple(f"_{n}" for n in ("weight_decay", "momentum", "nesterov", *SETTING_NAMES))

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        parameters: Sequence[Any] | None = None,
        weight_decay: Number | None = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | np.ndarray = CLASSIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        products: str = "exact",
        output_axis: int | None = None,
        split: int | Sequence[int] | None = None,
        stacked: bool = False,
        lr_ratio: RateOf | None = None,
        apply_decay_param_fun: IsDecayed | None = None,
        grad_clip: Any = None,
        multi_precision: bool | None = None,
        name: str | None = None,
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
        ns_coefficients = without_arrays(ns_coefficients)
        weight_decay = 0.0 if weight_decay is None else weight_decay
        self._start(locals())

    @override
    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        adopt_group(param_group)
        super()._add_param_group(param_group)

    @override
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        def setting(name: str) -> Any:
            return settings.get(name, getattr(self, f"_{name}"))

        decay = self._decay(settings, kind)
        if kind.penalty(self).coefficient or isinstance(decay, WeightDecayRegularizer):
            raise ValueError(
                "Muon takes no regularizer such as L2Decay, since its decay is decoupled as "
                "AdamW's is. Give weight_decay a number."
            )
        for key in settings.keys() & _AS_IN_TORCH:
            raise ValueError(f"a group has {key!r}, which FusedMuon spells {_AS_IN_TORCH[key]!r}")
        own = setting("momentum"), float(bool(setting("nesterov")))
        group = Group(lr, own, arrays=1, decay=decay, matrices=Matrices.parse(setting))
        return group.with_lazy_mode(settings.get("lazy_mode"))
