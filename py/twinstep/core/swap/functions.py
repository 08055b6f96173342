"""Our clip functions in place of stock's. They keep no state, so each call is decided anew."""

import inspect
from collections.abc import Callable
from typing import Any

from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.swap import report
from twinstep.core.swap.stand_in import is_refusal, refuse_main_grads, refuse_repeats


def ours_or_stock(
    fw: Framework,
    ours: Callable[..., Tensor],
    name: str,
    stock: Callable[..., Tensor],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """The first argument is tensors. Both functions get them as a list, which can be read twice."""
    first = None if arguments else next(iter(inspect.signature(ours).parameters))
    if first is not None and first not in keywords:
        return stock(**keywords)  # which says what is missing
    given, *rest = arguments if first is None else [keywords.pop(first)]
    tensors: list[Any] = [given] if fw.is_tensor(given) else list(given)
    try:
        refuse_repeats(tensors)
        refuse_main_grads(tensors)
        if fw.any_sharded(tensors):  # Programs go on to call `full_tensor` on the norm.
            raise TypeError("the tensors are spread over ranks, and so is stock's norm")
        norm = ours(tensors, *rest, **keywords)
    except Exception as error:
        if not is_refusal(error):
            raise
        report.left(name, report.cause(error))
    else:
        report.replaced(name, "twinstep's")
        return norm
    return stock(tensors, *rest, **keywords)
