"""Collects and clears gradients as stock Paddle's optimizers do."""

from itertools import compress
from typing import Any

import paddle

from twinstep._core import are_present, attributes
from twinstep.core.gradients.find import Grads, gradients_of, placed
from twinstep.core.step.request import Request
from twinstep.paddle.auto_parallel.steps import reduced_gradients
from twinstep.paddle.clip import Pairs
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.groups import groups_of


def for_step(optimizer: Any, request: Request, given: Pairs | None = None) -> Grads:
    """Returns dense gradients, from the `given` pairs or else from the parameters.

    A frozen parameter gets none. Stock treats the rows that a sparse gradient lacks as zeros,
    unless it is lazy.
    """
    params: list[paddle.Tensor] = request.params
    grads: list[paddle.Tensor] = gradients_of(params) if given is None else placed(params, given)
    if any(attributes(params, "stop_gradient", False)):
        grads = [None if p.stop_gradient else g for p, g in zip(params, grads, strict=True)]
    if all(map(paddle.Tensor.is_dense, compress(grads, are_present(grads)))):
        return grads
    if any(map(paddle.Tensor.is_dist, compress(grads, are_present(grads)))):
        return reduced_gradients(optimizer, params, grads)
    if any(group.get("lazy_mode", optimizer._lazy_mode) for group in groups_of(optimizer)):
        raise ValueError(
            "lazy_mode=True is refused with sparse gradients: the fused step updates every row"
        )
    return [
        _dense(param, grad) if grad is not None and grad.is_selected_rows() else grad
        for param, grad in zip(params, grads, strict=True)
    ]


def _dense(param: paddle.Tensor, grad: paddle.Tensor) -> paddle.Tensor:
    merged = FRAMEWORK.merge_sparse(grad)
    size, dtype = FRAMEWORK.numel(param), FRAMEWORK.dtype(grad)
    with FRAMEWORK.working_on(param.place):
        dense = FRAMEWORK.full(size, 0, dtype, param.place).reshape(param.shape)
        if rows := merged.rows():
            index = paddle.to_tensor(rows, place=param.place)
            dense = paddle.scatter(dense, index, FRAMEWORK.sparse_values(merged))
    return dense


def write_rows_back(merged: paddle.Tensor | None, dense: paddle.Tensor | None) -> None:
    """Gives a sparse gradient the values of its dense copy. Any other gradient has no copy."""
    if dense is not None and merged is not None and merged.is_selected_rows() and merged.rows():
        with FRAMEWORK.working_on(dense.place):
            rows = paddle.gather(dense, paddle.to_tensor(merged.rows(), place=dense.place))
        FRAMEWORK.assign(FRAMEWORK.sparse_values(merged), rows)


def zero_on_own_places(params: list[paddle.Tensor]) -> None:
    """Stock would write the zeros from the current GPU, wherever the gradients are."""
    params = [param for param in params if not param.stop_gradient]
    places = FRAMEWORK.devices(params)
    for place in set(places):
        with FRAMEWORK.working_on(place):
            for param, own in zip(params, places, strict=True):
                if own == place:
                    param.clear_gradient(True)
