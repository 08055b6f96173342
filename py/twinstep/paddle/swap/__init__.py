"""What `patch()` puts in place of Paddle's classes and functions."""

from collections.abc import Callable, Iterator
from typing import Any

from twinstep.core.swap import report
from twinstep.core.swap.functions import ours_or_stock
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
def _clip_grad_norm(name: str, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    if isinstance(given[0] if given else named.get("parameters"), Iterator):
        report.left(name, "given an iterator and not a list, it takes the norm and clips nothing")
        return stock(*given, **named)
    return ours_or_stock(FRAMEWORK, clip.clip_grad_norm_, name, stock, *given, **named)


FUNCTIONS = {"nn.utils.clip_grad_norm_": _clip_grad_norm}
