"""Gradient norms and clipping."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import paddle

from twinstep import _core
from twinstep.core.gradients import clip
from twinstep.core.gradients.tensor_clips import AdaptiveClip, AnyOwnNormClip, OwnNormClip
from twinstep.core.step.clip_each import clip_each
from twinstep.paddle import ops
from twinstep.paddle.auto_parallel.modes import AUTO_DP, refuse_auto_dp
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.to_static import runs_eagerly

Parameters: TypeAlias = paddle.Tensor | Iterable[paddle.Tensor]
Pairs = list[tuple[Any, Any]]


class ClipGradByGlobalNorm(clip.GlobalNormClip, paddle.nn.ClipGradByGlobalNorm):
    """Multiplies gradients by `min(1, clip_norm / (norm + eps))`, with one L2 norm over them all.

    Pass it as `grad_clip=` to any optimizer. Ours fold it into their step.

    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> clip = ClipGradByGlobalNorm(2.5)
    >>> paddle.optimizer.SGD(parameters=[weight], grad_clip=clip).step()
    >>> clip.grad_norm.item(), weight.grad.tolist()
    (5.0, [1.5, 2.0])

    A parameter with `need_clip=False` is left out. If the norm is not finite, the gradients are
    left alone.
    """

    _fw = FRAMEWORK
    should_comm_on_shard_dim = False  # auto-parallel sets it when each rank holds a shard

    @property
    def grad_norm(self) -> Any:
        """The norm of what this clip last covered, before clipping. None before its first use."""
        if not paddle.in_dynamic_mode():
            raise NotImplementedError("in a static program, fetch the optimizer's grad_norm")
        return super().grad_norm

    @runs_eagerly
    @paddle.no_grad()
    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        self._refuse_shards()
        params = [p for p, _ in params_grads]
        grads = self._clip(params, [g for _, g in params_grads])
        return [(p, g) for p, g in zip(params, grads, strict=True) if g is not None]

    def _pir_clip(self, params_grads: Pairs) -> Pairs:
        self._refuse_shards()
        if self._mp_groups:
            raise NotImplementedError("process_group is for dynamic mode")
        pairs = [(p, g) for p, g in params_grads if g is not None]
        if not all(g.is_dense_tensor_type() and not g.is_dist() for _, g in pairs):
            raise NotImplementedError(
                "in a static program, twinstep clips dense gradients only, and not those of "
                "paddle.distributed.to_static"
            )
        # It clips copies, since stock's leaves its inputs alone.
        pairs = [(p, g.clone() if getattr(p, "need_clip", True) else g) for p, g in pairs]
        grads = [g for p, g in pairs if getattr(p, "need_clip", True)]
        if not grads:
            return pairs
        elements = sum(math.prod(p.shape) for p, _ in pairs)
        cells, any_double = 1 + len(grads), any(g.dtype.name == "FLOAT64" for g in grads)
        tensors = (
            paddle.empty([_core.workspace_words(len(grads), elements, 1)], "int64"),
            grads,
            paddle.empty([cells], "float64"),
            paddle.empty([cells], "float64" if any_double else "float32"),
        )
        phases = _core.MEASURE | _core.DECIDE | _core.APPLY
        numbers = (2.0, *clip.limit_and_eps(self), 0, 0, phases)
        ops.call("declared_clip", None, tensors, numbers, ops.ASK_PADDLE_FOR_STREAM)
        # The inputs, which the operator has written. Computing on its outputs corrupts them.
        return pairs

    def _refuse_shards(self) -> None:
        if self.should_comm_on_shard_dim:
            raise NotImplementedError(
                "twinstep's clip is refused under auto-parallel tensor fusion, whose buffers do "
                "not say which ranks hold the rest. Turn that off, or use "
                "paddle.nn.ClipGradByGlobalNorm."
            )

    def _static_clip(self, *arguments: Any) -> Any:
        raise NotImplementedError(
            "twinstep's clip runs in dynamic mode and in PIR programs, not in legacy static graphs"
        )

    _process_context = _create_operators = _static_clip


AnyOwnNormClip.register(paddle.nn.ClipGradByNorm)


class ClipGradByNorm(OwnNormClip, paddle.nn.ClipGradByNorm):
    """Multiplies each gradient by `min(1, clip_norm / norm)`, with its own L2 norm.

    Pass it as `grad_clip=` to any optimizer, in dynamic mode. Ours fold it into their step.

    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> paddle.optimizer.SGD(parameters=[weight], grad_clip=ClipGradByNorm(2.5)).step()
    >>> weight.grad.tolist()
    [1.5, 2.0]
    """

    _fw = FRAMEWORK

    @runs_eagerly
    @paddle.no_grad()
    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        return self._clip_gradients(params_grads)

    def _clip_gradients(self, params_grads: Pairs) -> Pairs:
        """Stock's subclasses override this method as well."""
        params = [p for p, _ in params_grads]
        grads = clip_each(FRAMEWORK, self, params, [g for _, g in params_grads])
        return [(p, g) for p, g in zip(params, grads, strict=True) if g is not None]

    def _pir_clip(self, *arguments: Any) -> Any:
        raise NotImplementedError("twinstep's ClipGradByNorm runs in dynamic mode only")

    _static_clip = _process_context = _create_operators = _pir_clip


class ClipGradByAdaptiveNorm(AdaptiveClip, paddle.nn.clip.ClipGradBase):
    """A global clip that also holds each gradient to `ratio` times the peak of its recent norms.

    The second limit starts after a tensor's first `warmup_steps`. It is a variant of AdaGC.

    >>> from twinstep.paddle import FusedSGD
    >>> weight = paddle.create_parameter([1], "float32", is_bias=True)
    >>> clip = ClipGradByAdaptiveNorm(ratio=2.0, warmup_steps=1)
    >>> optimizer = FusedSGD(1.0, [weight], grad_clip=clip)
    >>> for size in (0.5, 64.0):
    ...     weight.grad = paddle.to_tensor([size])
    ...     optimizer.step()
    >>> weight.item()
    -1.5
    """

    _fw = FRAMEWORK
    _dygraph_clip = _pir_clip = _static_clip = AdaptiveClip._refuse_alone


# Those that our optimizers fold into their step.
CLIPS = (
    *(ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByAdaptiveNorm),
    *(paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm),
)


def _dynamic_only(name: str) -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(f"{name} can only run in dynamic mode")
    if getattr(AUTO_DP, "_enable_auto_dp_mode", False):  # Asking Paddle takes eight calls.
        refuse_auto_dp(name)


@runs_eagerly
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    process_group: Any = None,
) -> paddle.Tensor:
    """`paddle.nn.utils.clip_grad_norm_`, with a true norm.

    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> clip_grad_norm_(weight, 1.0).item()
    5.0
    """
    _dynamic_only("clip_grad_norm_")
    return clip.clip_grad_norm(
        FRAMEWORK, parameters, max_norm, norm_type, error_if_nonfinite, process_group
    )


@runs_eagerly
def grad_norm(
    parameters: Parameters,
    norm_type: float = 2.0,
    *,
    per_tensor: bool = False,
    process_group: Any = None,
) -> paddle.Tensor:
    """The norm of the parameters' gradients, or one for each parameter. It changes nothing.

    >>> weight = paddle.create_parameter([2], "float32")
    >>> weight.grad = paddle.to_tensor([3.0, 4.0])
    >>> grad_norm([weight], 1).item()
    7.0
    """
    _dynamic_only("grad_norm")
    return clip.grad_norm(FRAMEWORK, parameters, norm_type, per_tensor, process_group)
