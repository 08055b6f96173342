"""DistributedFusedAdam: FusedAdamW with `sharding=`, under apex's name and arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep.core import checks
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import OPTION_NAMES, Group
from twinstep.core.zero.forwards import ForwardsToShards
from twinstep.core.zero.options import Sharding
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.adam import FusedAdamW
from twinstep.paddle.optimizer.base import Number
from twinstep.paddle.optimizer.groups import Kind


class DistributedFusedAdam(ForwardsToShards, FusedAdamW):
    """FusedAdamW with gradients averaged over the ranks, and state and gradients sharded.

    It takes the place of DataParallel, and works in a single process too:

    >>> weight = paddle.create_parameter([2], "float32")
    >>> optimizer = DistributedFusedAdam(parameters=[weight], grad_clip=1.0)
    >>> (weight * paddle.to_tensor([3.0, 4.0])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.grad_norm.item()
    5.0
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: Number = 1e-8,
        parameters: Sequence[Any] | None = None,
        weight_decay: Number = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[paddle.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool | None = None,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        master_weights: bool | str | None = None,
        moment_dtype: Any = None,
        offload_state: bool = False,
        skip_nonfinite: bool | None = None,
        skip_spikes: SpikeRule | None = None,
        capturable: bool = False,
        seed: int = 0,
        adam_w_mode: bool = True,
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        bucket_cap_mb: float = 25,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        average_grad_sync: bool = True,
        grad_sync_dtype: Any = None,
        param_sync_dtype: Any = None,
        model: paddle.nn.Layer | None = None,
    ) -> None:
        given = locals()
        with FRAMEWORK.ranks(process_group).jointly():
            self._adam_w_mode = checks.flag("adam_w_mode", adam_w_mode)
            FusedAdamW.__init__(
                *(self, learning_rate, beta1, beta2, epsilon, parameters, weight_decay),
                *(use_lowprecision_moment, lr_ratio, apply_decay_param_fun, grad_clip, lazy_mode),
                *(multi_precision, amsgrad, name),
                sharding=Sharding.among(given),
                **{keyword: given[keyword] for keyword in OPTION_NAMES if keyword in given},
            )

    @override
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        group = super()._read_group(settings, kind, lr)
        if self._adam_w_mode:
            return group
        return group._replace(decay=0.0, penalty=group.penalty or group.decay)
