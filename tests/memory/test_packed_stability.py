"""The updates of 8-bit moments, beside those of float32 moments on the same gradients.

Both frameworks have the same bits, so one of them is enough.
"""

import numpy as np
import pytest

from helpers import array, relative_error, values, with_grads

SIZE = 4096
SIX_DECADES = 10 ** np.random.default_rng(0).uniform(-6, 0, SIZE)


def updates(d, gradient, steps, kind="AdamW", **settings):
    """For float32 and for int8: each step's update in units of the rate, and the last state."""
    found = []
    for moment_dtype in ("float32", "int8"):
        random, each = np.random.default_rng(1), []
        (param,) = with_grads(d, np.zeros(SIZE, np.float32))
        optimizer = d.optimizer(
            [param], kind, lr=1.0, weight_decay=0.0, moment_dtype=moment_dtype, **settings
        )
        for step in range(steps):
            d.fw.clear(param.detach())
            d.fw.assign(param.grad, d.fw.from_numpy(array(gradient(step, random))))
            optimizer.step()
            each.append(d.numpy(param))
        state = {
            key: np.array(values(d, d.tensor(v))) for key, v in d.state(optimizer, param).items()
        }
        found.append((np.array(each), state))
    return found


def noise(scale):
    return lambda step, random: random.normal(size=SIZE) * scale


@pytest.mark.parametrize("scale", [1e-2, 1e-7])
def test_ordinary_and_tiny_gradients(torch_cpu, scale):
    (exact, _), (ours, _) = updates(torch_cpu, noise(scale), 600)
    assert 0.01 < relative_error(ours, exact) < 0.07


def test_six_decades_in_one_block(torch_cpu):
    (exact, _), (ours, _) = updates(torch_cpu, noise(SIX_DECADES), 600)
    assert abs(ours).max() <= 1.5 * abs(exact).max()
    smallest = SIX_DECADES < 1e-5
    assert relative_error(ours[:, smallest], exact[:, smallest]) < 0.2


def test_sparse_gradients(torch_cpu):
    def sparse(step, random):
        return random.normal(size=SIZE) * 1e-2 * (random.random(SIZE) < 0.01)

    (exact, _), (ours, _) = updates(torch_cpu, sparse, 600)
    assert abs(ours).max() <= 1.1 * abs(exact).max()
    assert relative_error(ours, exact) < 0.15


def test_half_a_block_is_idle_for_3000_steps(torch_cpu):
    idle = np.arange(SIZE) % 32 < 16

    def gradient(step, random):
        return random.normal(size=SIZE) * 1e-2 * (~idle | (step < 100))

    (exact, exact_state), (ours, state) = updates(torch_cpu, gradient, 3100)
    ratio = state["exp_avg_sq"][idle] / exact_state["exp_avg_sq"][idle]
    assert 0.8 < np.median(ratio) < 1.2  # It decays as it should.
    assert abs(ours[-2000:, idle]).max() < 1e-6  # What is left of m moves no weight.
    assert abs(ours).max() <= 1.5 * abs(exact).max()


@pytest.mark.parametrize("scale", [1e-2, SIX_DECADES], ids=["ordinary", "six decades"])
def test_the_rules_with_one_moment(torch_cpu, scale):
    (exact, _), (ours, _) = updates(torch_cpu, noise(scale), 400, "Momentum", momentum=0.9)
    assert relative_error(ours, exact) < 0.04
    (exact, _), (ours, _) = updates(torch_cpu, noise(scale), 400, "Lion")
    assert 0 < (ours != exact).mean() < (0.09 if scale is SIX_DECADES else 0.035)


def test_amsgrad(torch_cpu):
    (exact, _), (ours, _) = updates(torch_cpu, noise(1e-2), 600, amsgrad=True)
    assert relative_error(ours, exact) < 0.07
