"""Gives parameters sparse gradients of any dtype, and reads them."""

import numpy as np

from helpers import array, normal
from twinstep.tools.reference.sparse import Rows


def rows(numbers, values):
    return Rows(np.array(numbers, np.int64), array(values))


def random_rows(shape, count, seed, dtype="float32", std=1.0):
    """They come from the first two thirds of the table, so they repeat and leave some out."""
    numbers = np.random.default_rng(seed).integers(0, 2 * shape[0] // 3, count)
    return Rows(numbers, normal((count, *shape[1:]), seed, std, dtype))


def give(d, params, grads):
    for param, grad in zip(params, grads, strict=True):
        if not isinstance(grad, Rows):
            d.set_grads([param], [grad])
        elif d.name == "torch":
            parts = d.tensor(grad.numbers[None]), d.tensor(grad.values), param.shape
            d.set_grads([param], [d.lib.sparse_coo_tensor(*parts, check_invariants=False)])
        else:
            _give_selected_rows(d, param, grad)


def _give_selected_rows(d, param, grad):
    """Only a backward pass makes SelectedRows, and on a CPU not in float16. So this edits one."""
    other = d.parameter([[0]])
    with d.fw.working_on(d.place()):
        d.lib.nn.functional.embedding(d.tensor(np.int64([0])), other, sparse=True).backward()
        d.fw.drop_gradient(param)
        param.grad = other.grad
    own, given = param.grad, d.tensor(grad.values)  # Paddle's views do not keep them alive.
    selected = own.get_selected_rows()
    selected.set_rows(grad.numbers.tolist())
    selected.set_height(param.shape[0])
    selected.get_tensor()._share_data_with(given.get_tensor())


def dense_gradient(d, param):
    grad = param.grad
    numbers = np.int64(grad.rows()) if d.name == "paddle" else d.numpy(grad._indices())[0]
    return Rows(numbers, d.numpy(d.fw.sparse_values(grad))).dense(tuple(param.shape))
