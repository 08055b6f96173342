"""The process-wide modes of Paddle's auto parallelism."""

import sys
from typing import Any

import paddle.distributed  # noqa: F401  (which loads the modules)

_PACKAGE = "paddle.distributed.auto_parallel"
AUTO_DP = sys.modules.get(f"{_PACKAGE}.auto_dp_utils")  # None in a release without that mode


def asks(module: str, function: str) -> Any:
    """Calls one of Paddle's questions. A release that lacks it also lacks the mode."""
    question = getattr(sys.modules.get(f"{_PACKAGE}.{module}"), function, None)
    return question and question()


def refuse_auto_dp(what: str) -> None:
    if asks("auto_dp_utils", "in_auto_dp_mode"):
        raise NotImplementedError(
            f"{what} is refused under enable_auto_dp(), where only an optimizer's step adds up the "
            "ranks' gradients. Give one of twinstep's optimizers a grad_clip, or use "
            "shard_dataloader."
        )
