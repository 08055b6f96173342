"""What the step of one of our optimizers does for auto-parallel parameters, around the engine."""

from typing import Any

import paddle
from paddle import Tensor

from twinstep.core.gradients.find import Grads
from twinstep.core.step.request import Request
from twinstep.core.step.rules import PREPARE
from twinstep.paddle.auto_parallel import tensors
from twinstep.paddle.auto_parallel.modes import asks, refuse_auto_dp
from twinstep.paddle.framework import FRAMEWORK


def checked(optimizer: Any, request: Request) -> Request:
    """Refuses the modes that hide the gradients, and adds what `shard_optimizer` asks for."""
    if asks("fully_shard_fusion", "get_fsdp_context") is not None:
        raise NotImplementedError(
            "auto-parallel fully_shard is refused with enable_tensor_fusion_and_overlap=True, "
            "which steps buffers in place of the parameters. Pass False, or use ShardingStage3."
        )
    optimizer._is_spread = tensors.any_among(request.params)
    if not optimizer._is_spread:
        refuse_auto_dp("a model without auto-parallel parameters")
    elif request.rule is PREPARE:
        refuse_auto_dp("a CombinedOptimizer")
    optimizer._adopt_loaded_powers(request)
    # In dynamic mode, stock divides by this count only to align itself with a static program.
    count = vars(optimizer).get("gradient_accumulation_steps", 1)
    if count > 1 and asks("api", "in_auto_parallel_align_mode"):
        return request._replace(
            groups=[g._replace(factor=g.factor / count) for g in request.groups]
        )
    return request


def flag_of(found_inf: Tensor) -> Tensor:
    """A stock scaler's flag is auto-parallel if the gradients are."""
    flag = tensors.whole_of(FRAMEWORK, found_inf)
    return flag if FRAMEWORK.numel(flag) else paddle.zeros([1], "bool")


def reduced_gradients(optimizer: Any, params: list[Tensor], grads: list[Any]) -> Grads:
    """Returns gradients that are laid out as the state is, and None for those that are not here.

    The parameters' own stay as they are, so a backward pass can go on adding to them.
    """
    pairs = zip(params, grads, strict=True)
    here = list({id(p): (p, g) for p, g in pairs if _is_here(g)}.values())
    if asks("auto_dp_utils", "in_auto_dp_mode"):
        paddle.distributed.auto_parallel.auto_dp_utils._convert_fake_replicate_grad_to_partial(here)
    found = {id(param): tensors.reduced(FRAMEWORK, param, grad) for param, grad in here}
    if not optimizer._is_spread:  # Plain parameters have met auto-parallel inputs, through a cast.
        found = {key: tensors.whole_of(FRAMEWORK, grad) for key, grad in found.items()}
    return [grad if _is_here(grad := found.get(id(param))) else None for param in params]


def _is_here(grad: Tensor | None) -> bool:
    return grad is not None and not tensors.is_elsewhere(grad)


def finish(optimizer: Any, params: list[Tensor]) -> None:
    """Comes after every step, even a skipped one, since the host does not know which that is."""
    for param in {id(param): param for param in params}.values():
        if not param.stop_gradient:
            tensors.gather_slices(FRAMEWORK, param)
    free_main_gradients(optimizer, params)


def free_main_gradients(optimizer: Any, params: list[Tensor]) -> None:
    """The hooks of stages 2 and 3 add to `main_grad`, which stock's step frees and nothing else."""
    stage = type(getattr(optimizer, "_shard_fn", None)).__name__
    for param in params:
        is_hooked = stage in ("ShardingStage2", "ShardingStage3")
        if (is_hooked or hasattr(param, "_need_shard_auto")) and hasattr(param, "main_grad"):
            param.main_grad = None
