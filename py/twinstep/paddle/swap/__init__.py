"""What `patch()` puts in place of Paddle's classes."""

from collections.abc import Callable, Iterator
from typing import Any

from twinstep.core.swap import report
from twinstep.core.swap.stand_in import clip_or_stock
from twinstep.paddle import clip
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.swap.clips import ClipGradByGlobalNorm
from twinstep.paddle.swap.optimizers import SGD, Adam, AdamW, Momentum
from twinstep.paddle.swap.scalers import GradScaler
from twinstep.paddle.to_static import runs_eagerly

STAND_INS = {
    "optimizer.Adam": Adam,
    "optimizer.AdamW": AdamW,
    "optimizer.SGD": SGD,
    "optimizer.Momentum": Momentum,
    "amp.GradScaler": GradScaler,
    "nn.ClipGradByGlobalNorm": ClipGradByGlobalNorm,
}


@runs_eagerly
def clip_grad_norm_(stock: Callable[..., Any], /, parameters: Any, *more: Any, **named: Any) -> Any:
    if isinstance(parameters, Iterator):
        why = "given an iterator, stock takes the norm and clips nothing; a list would be clipped"
        report.left("paddle.nn.utils.clip_grad_norm_", why)
        return stock(parameters, *more, **named)
    return clip_or_stock(FRAMEWORK, clip.clip_grad_norm_, stock, parameters, *more, **named)
