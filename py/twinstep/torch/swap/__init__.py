"""What `patch()` puts in place of torch's classes and functions."""

from functools import partial
from typing import Any

import torch

from twinstep.core import checks
from twinstep.core.gradients.passes import Gradients
from twinstep.core.swap.functions import ours_or_stock
from twinstep.torch import clip
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.swap.optimizers import SGD, Adam, AdamW
from twinstep.torch.swap.scalers import CudaGradScaler, GradScaler


@torch.no_grad()
def _total_norm(
    tensors: list[Any],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """`torch.nn.utils.get_total_norm`, through which Accelerate clips."""
    order = checks.norm_order(norm_type)
    norm: torch.Tensor = Gradients(FRAMEWORK, tensors, tensors, False).norm(order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the total norm of order {order} is non-finite ({norm.item()})")
    return norm


STAND_INS = {
    "optim.Adam": Adam,
    "optim.AdamW": AdamW,
    "optim.SGD": SGD,
    "amp.GradScaler": GradScaler,
    "cuda.amp.GradScaler": CudaGradScaler,
}
FUNCTIONS = {
    "nn.utils.clip_grad_norm_": partial(ours_or_stock, FRAMEWORK, clip.clip_grad_norm_),
    "nn.utils.get_total_norm": partial(ours_or_stock, FRAMEWORK, _total_norm),
}
