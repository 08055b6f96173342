"""Drives the FP8 layers of either framework from NumPy. Weights are [outputs, inputs] here."""

import numpy as np
import pytest

from helpers import array, normal

X, GRAD = normal((16, 32), 1, 2), normal((16, 16), 2, 0.01)
# On a GPU, a product without an FP8 kernel warns.
MAY_LACK_A_KERNEL = pytest.mark.filterwarnings("ignore:fp8.Linear multiplies in")


def quantizer(d, fp8_format="e4m3", scale=None, **recipe):
    q = d.ts.fp8.Quantizer(d.ts.fp8.DelayedScaling(**recipe), fp8_format, device=d.place())
    if scale is not None:
        d.fw.assign(q.scale, d.tensor(scale))
    return q


def advance(d, q, *amaxes):
    """One step, with a micro-batch for each amax."""
    for amax in amaxes:
        q.quantize(d.tensor(array([0, -amax])))
    d.ts.fp8.update_scales(q)


def turn(d, weight):
    return weight if d.name == "torch" else weight.T


def stock_linear(d, inputs=32, outputs=16, seed=0, bias=True):
    layer = d.lib.nn.Linear(inputs, outputs, **{"bias" if d.name == "torch" else "bias_attr": bias})
    d.move(layer)
    with d.fw.no_grad():
        d.fw.assign(layer.weight, d.tensor(turn(d, normal((outputs, inputs), seed))))
        if bias:
            d.fw.assign(layer.bias, d.tensor(normal(outputs, seed + 100)))
    return layer


def linear(d, inputs=32, outputs=16, seed=0, bias=True, **recipe):
    recipe = d.ts.fp8.DelayedScaling(**{"amax_history_len": 4} | recipe)
    return d.ts.fp8.convert(stock_linear(d, inputs, outputs, seed, bias), recipe)


def mlp(d, seed=0):
    return d.lib.nn.Sequential(
        linear(d, 16, 32, seed), d.lib.nn.ReLU(), linear(d, 32, 16, seed + 1)
    )


def set_trainable(tensor, trainable=True):
    if hasattr(tensor, "stop_gradient"):
        tensor.stop_gradient = not trainable
    else:
        tensor.requires_grad_(trainable)
    return tensor


def run(d, model, x, grad):
    """Forward and backward. Returns the output and the input's gradient."""
    x = set_trainable(d.tensor(x))
    y = model(x)
    y.backward(d.tensor(grad))
    return d.numpy(y), d.numpy(x.grad)


def state(d, model):
    """All histories and scales."""
    return {name: d.numpy(buffer) for name, buffer in model.named_buffers()}


def load(model, values):
    (model.set_state_dict if hasattr(model, "set_state_dict") else model.load_state_dict)(values)


def clear_grads(model):
    for param in model.parameters():
        if hasattr(param, "clear_gradient"):  # Paddle 2.6 cannot assign None
            param.clear_gradient(False)
        else:
            param.grad = None


def amax(x):
    return np.abs(x).max().item()
