"""Our clip, in dynamic mode."""

from typing import Any

import paddle
from typing_extensions import override

from twinstep.core.swap.stand_in import StandIn, refuse_repeats, stands_in_for
from twinstep.paddle import clip


@stands_in_for(paddle.nn.ClipGradByGlobalNorm, clip.ClipGradByGlobalNorm)
class ClipGradByGlobalNorm(StandIn, clip.ClipGradByGlobalNorm):
    @override
    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        if not paddle.in_dynamic_mode() or stock.get("should_comm_on_shard_dim"):
            raise NotImplementedError("it is for a static or an auto-parallel program")
        cls._ours.__init__(made, *map(stock.get, ("clip_norm", "group_name", "auto_skip_clip")))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "should_comm_on_shard_dim" and value:
            raise NotImplementedError("auto-parallel sharding needs its norm over the ranks")
        super().__setattr__(name, value)

    @override
    def _pir_clip(self, params_grads: clip.Pairs) -> clip.Pairs:
        raise NotImplementedError("it is used in a static program")

    @override
    def _dygraph_clip(self, params_grads: clip.Pairs) -> clip.Pairs:
        refuse_repeats([param for param, _ in params_grads])
        return super()._dygraph_clip(params_grads)
