"""Collects and clears gradients as stock Paddle's optimizers do."""

from itertools import compress
from typing import Any

import numpy as np
import paddle

from twinstep._core import are_present, attributes
from twinstep.core.gradients.find import Grads, gradients_of, placed
from twinstep.core.step.engine import OtherClip
from twinstep.core.step.request import Request
from twinstep.core.step.rules import PREPARE
from twinstep.paddle.auto_parallel.steps import reduced_gradients
from twinstep.paddle.clip import Pairs
from twinstep.paddle.framework import FRAMEWORK


def for_step(optimizer: Any, request: Request, given: Pairs | None = None) -> Grads:
    """Returns the `given` gradients, or else the parameters' own. A frozen one gets none."""
    params: list[paddle.Tensor] = request.params
    grads: list[paddle.Tensor] = gradients_of(params) if given is None else placed(params, given)
    if any(attributes(params, "stop_gradient", False)):
        grads = [None if p.stop_gradient else g for p, g in zip(params, grads, strict=True)]
    if any(map(paddle.Tensor.is_dist, compress(grads, are_present(grads)))):
        return reduced_gradients(optimizer, params, grads)
    return grads


def on_dense(request: Request, clip: OtherClip) -> OtherClip:
    """Gives a clip dense copies of sparse gradients, on which even stock's ClipGradByValue fails.

    Under `lazy_mode` the result is sparse again. A CombinedOptimizer's members read the parameters'
    own gradients, so there the clipped rows are put back into those.
    """

    def clip_copies(grads: Grads) -> Grads:
        given: list[Any] = list(grads)
        sparse = {i: g for i, g in enumerate(given) if g is not None and g.is_selected_rows()}
        rows = {i: np.unique(np.int64(g.rows()), return_index=True) for i, g in sparse.items()}
        for position, grad in sparse.items():
            numbers, firsts = rows[position]
            shape = request.params[position].shape
            given[position] = _moved(FRAMEWORK.merged_values(grad), firsts, shape, numbers)
        clipped: list[Any] = list(clip(given))
        for position, grad in sparse.items():
            is_lazy = request.groups[request.group_of[position]].is_lazy
            if clipped[position] is not None and (is_lazy or request.rule is PREPARE):
                numbers, firsts = rows[position]
                values = _moved(clipped[position], numbers, grad.shape, firsts)
                target = grad if request.rule is PREPARE else _copy(grad)
                clipped[position] = FRAMEWORK.with_values(target, values)
        return clipped

    return clip_copies


def _copy(grad: paddle.Tensor) -> paddle.Tensor:
    """Paddle cannot clone SelectedRows, but it can multiply them by one."""
    with FRAMEWORK.working_on(grad.place):
        return paddle.scale(grad) if grad.shape[0] else grad


def _moved(source: paddle.Tensor, taken: np.ndarray, shape: Any, to: np.ndarray) -> paddle.Tensor:
    """Returns zeros of this shape, with the `taken` rows of the source at the rows `to`."""
    place, dtype = FRAMEWORK.device(source), FRAMEWORK.dtype(source)
    if not taken.size:
        return FRAMEWORK.filled(shape, 0, dtype, place)
    index = np.zeros(shape[0], np.int64)  # On a CPU, `scatter` takes no bfloat16.
    index[to] = np.arange(1, to.size + 1)
    with FRAMEWORK.working_on(place):
        rows = paddle.gather(source, FRAMEWORK.tensor_from(taken, place))
        rows = paddle.concat([FRAMEWORK.filled([1, *shape[1:]], 0, dtype, place), rows])
        return paddle.gather(rows, FRAMEWORK.tensor_from(index, place))


def zero_on_own_places(params: list[paddle.Tensor]) -> None:
    """Stock would write the zeros from the current GPU, wherever the gradients are."""
    params = [param for param in params if not param.stop_gradient]
    places = FRAMEWORK.devices(params)
    for place in set(places):
        with FRAMEWORK.working_on(place):
            for param, own in zip(params, places, strict=True):
                if own == place:
                    param.clear_gradient(True)
