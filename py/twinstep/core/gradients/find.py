"""Finds the gradients of parameters."""

from collections.abc import Generator, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any, cast

from twinstep._core import are_present, attributes
from twinstep.core.framework.base import Framework
from twinstep.core.framework.strides import is_expanded
from twinstep.core.framework.tensors import Tensor
from twinstep.core.notices import warn

Grads = list[Tensor | None]


def parameter_list(fw: Framework, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if fw.is_tensor(parameters):
        return [cast(Tensor, parameters)]
    if not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be tensors, got {type(parameters).__name__}")
    params = list(parameters)
    if not params and isinstance(parameters, Generator):
        warn("`parameters` is an empty generator; has it been used up?")
    for kind in set(map(type, params)):
        if not issubclass(kind, fw.tensor):
            raise TypeError(f"parameters must be tensors, got {kind.__name__}")
    return params


def first_positions(keys: Iterable[Hashable]) -> dict[Any, int]:
    """Where each key first stands. A parameter may be listed twice, and counts at the first."""
    return {key: position for position, key in reversed(list(enumerate(keys)))}


def gradients_of(params: list[Tensor]) -> Grads:
    """`main_grad` where a parameter has one, else `grad`."""
    main = attributes(params, "main_grad", None)
    if not any(are_present(main)):
        return attributes(params, "grad", None)
    return [p.grad if grad is None else grad for p, grad in zip(params, main, strict=True)]


def placed(params: list[Tensor], given: Iterable[tuple[Tensor, Tensor | None]]) -> Grads:
    """The gradients of some of the parameters, each at its parameter's position."""
    grad_of = {id(param): grad for param, grad in given}
    if grad_of.keys() - set(map(id, params)):
        raise ValueError("got a gradient for a parameter that is not this optimizer's")
    return list(map(grad_of.get, map(id, params)))


def without_missing(grads: Grads) -> list[Tensor]:
    present = are_present(grads)
    given: list[Any] = grads if all(present) else list(compress(grads, present))
    return given


def need_clip(params: list[Tensor]) -> list[bool]:
    return attributes(params, "need_clip", True)


def writable(fw: Framework, params: Sequence[Tensor], grads: Grads) -> Grads:
    """Gradients that hold each element once: sparse ones merged, partial ones reduced, and those
    that autograd expanded copied. The list itself, if they all did."""
    given = without_missing(grads)
    if (fw.all_dense(given) and all(map(fw.is_contiguous, given))) or fw.are_reduced(params, grads):
        return grads

    def each_once(param: Tensor, grad: Tensor) -> Tensor:
        if fw.all_dense([grad]):
            return fw.copy(grad) if is_expanded(fw, grad) else grad
        if fw.local(grad) is grad:
            return fw.with_values(grad, fw.merged_values(grad))
        return fw.reduced(param, grad)

    # A parameter that is listed twice must not get two copies, which would both count.
    pairs = {id(p): (p, g) for p, g in zip(params, grads, strict=True) if g is not None}
    better = {key: each_once(*pair) for key, pair in pairs.items()}
    return [better.get(id(param)) for param in params]


def replace_gradients(fw: Framework, params: list[Tensor], old: Grads, new: Grads) -> None:
    for param, before, after in zip(params, old, new, strict=True) if new is not old else ():
        if after is before:
            continue
        if getattr(param, "main_grad", None) is None:
            fw.drop_gradient(param)  # or Paddle would copy into the old one's strides
            param.grad = after
        else:
            param.main_grad = after


def own_gradients(fw: Framework, params: list[Tensor]) -> Grads:
    """The parameters' gradients, made `writable` where they are."""
    grads = gradients_of(params)
    if (better := writable(fw, params, grads)) is grads:
        return grads
    replace_gradients(fw, params, grads, better)
    return gradients_of(params)


def last_nonfinite(fw: Framework, grads: Sequence[Any]) -> int | None:
    """Returns the position of the last plain gradient that is not finite. This waits for a GPU."""
    plain = ((i, g) for i, g in enumerate(grads) if g is not None and fw.all_dense([g]))
    return max((i for i, grad in plain if not grad.isfinite().all()), default=None)
