"""`shard_optimizer` and `shard_scaler`, around our classes.

The wrapper that `shard_optimizer` returns runs stock's step on the attributes of the optimizer that
it holds, and never calls that optimizer's `step`. So for one of ours it is made a subclass, which
passes on the calls. The wrapper of any other optimizer stays as Paddle has it.
"""

from typing import Any, NoReturn

from paddle.distributed.auto_parallel import api

from twinstep.core.in_backward import refuse
from twinstep.core.optimizer import FusedOptimizer
from twinstep.paddle.auto_parallel.tensors import SHARDING_AXIS, refuse_old_paddle
from twinstep.paddle.optimizer.groups import parameters_of
from twinstep.paddle.optimizer.state.state_dict import without_tags

_PASSED_ON = (
    *("step", "minimize", "backward", "apply_gradients", "_apply_optimize", "clear_grad"),
    *("set_state_dict", "load_state_dict", "sharded_state_dict", "_create_accumulators"),
    *("set_lr", "_global_learning_rate", "_set_auxiliary_var", "_add_param_group"),
    "use_fusion_storage",
)


class _ShardOptimizer(api._ShardOptimizer):
    """It has the name of Paddle's class, since trainers look for that."""

    def __init__(self, optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        if optimizer._shards is not None:
            raise TypeError(
                "shard_optimizer cannot take an optimizer that was built with sharding=; leave "
                "that out, and pass ShardingStage1 or ShardingStage2 here"
            )
        if optimizer._in_backward is not None:
            refuse("shard_optimizer")
        super().__init__(optimizer, *arguments, **keywords)
        if type(self._shard_fn).__name__ in ("ShardingStage1", "ShardingStage2"):
            for param in parameters_of(optimizer):
                setattr(param, SHARDING_AXIS, self._sharding_axis)
        elif self._shard_fn is not None:
            refuse_old_paddle()

    def state_dict(self) -> dict[str, Any]:
        """Paddle's loader fails at a key that the checkpoint lacks, so this has only stock's keys,
        unless a guard or random rounding needs the tags."""
        inner = self._inner_opt
        state, formats = inner.state_dict(), inner._request().formats()
        if "guards" in inner._extras() or any(
            each.moment_dtype in ("bfloat16", "int8") or each.master_weights == "stochastic"
            for each in formats
        ):
            return state
        inner._powers_are_exposed = True
        return without_tags(state)

    def _enable_tensor_fusion(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "shard_optimizer's tensor fusion and sharding overlap are refused, since they step "
            "buffers in place of the parameters. ShardingStage1 works without them."
        )

    _enable_sharding_overlap = _enable_tensor_fusion


def _passing_on(name: str) -> property:
    """Gives the held optimizer's own method. Assignments go to that optimizer too, so a function
    that a program puts around a method of the wrapper would otherwise call itself."""
    return property(lambda self: getattr(self._inner_opt, name))


def _new_wrapper(kind: type, optimizer: Any = None, *_: Any, **__: Any) -> Any:
    is_ours = kind is api._ShardOptimizer and isinstance(optimizer, FusedOptimizer)
    return object.__new__(_ShardOptimizer if is_ours else kind)


Wrapper = _ShardOptimizer
for _name in _PASSED_ON:
    setattr(_ShardOptimizer, _name, _passing_on(_name))
api._ShardOptimizer.__new__ = staticmethod(_new_wrapper)


def unwrapped(optimizer: Any) -> Any:
    """Returns our optimizer for its wrapper, whose step is no more than that optimizer's."""
    return optimizer._inner_opt if type(optimizer) is _ShardOptimizer else optimizer


def is_shard_scalers_unscale(function: object) -> bool:
    """It only adds to stock's that all meshes skip together, as they do under our scaler anyway."""
    known = api.shard_scaler.__code__.co_consts if hasattr(api, "shard_scaler") else ()
    return any(
        getattr(function, "__code__", function) is code for code in known if code is not None
    )
