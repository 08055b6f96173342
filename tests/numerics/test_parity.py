"""The first promise: the same bytes in both frameworks, on every back end, and as specified."""

import functools

import numpy as np
import pytest

import twinstep
from emulated_gpu import EmulatedGpu
from helpers import assert_same_bits, get_driver, normal, relative_error, with_grads
from twinstep.tools import reference
from twinstep.tools.check.scenario import CONFORMANCE, Scenario, first_difference

LONG = Scenario(1000)


class Mirrored:
    """A driver that holds each matrix transposed, and all groups and parameters in reverse."""

    def __init__(self, d):
        self.d = d

    def __getattr__(self, name):
        return getattr(self.d, name)

    def parameter(self, values):
        return self.d.parameter(values.T)

    def set_grads(self, params, grads):
        self.d.set_grads(params, [None if grad is None else grad.T for grad in grads])

    def numpy(self, tensor):
        return self.d.numpy(tensor).T

    def state(self, optimizer, param):
        return {name: array.T for name, array in self.d.state(optimizer, param).items()}

    def optimizer(self, groups, kind, **settings):
        groups = [group | {"params": group["params"][::-1]} for group in groups[::-1]]
        return self.d.optimizer(groups, kind, **settings)


def test_a_thousand_steps_in_both_frameworks_with_weights_transposed_and_reversed(device):
    in_torch = LONG.play(get_driver("torch", device))
    assert first_difference(in_torch, LONG.expected()) is None
    in_paddle = LONG.play(Mirrored(get_driver("paddle", device)))
    assert first_difference(in_torch, in_paddle) is None


def test_the_long_run_has_skips_and_a_moving_scale():
    log = LONG.expected()
    assert len({entry["the count of skips"] for entry in log}) > 80
    assert len({entry["the scale"] for entry in log}) > 4


@pytest.mark.parametrize("title", CONFORMANCE)
def test_conformance(d, title):
    scenario = CONFORMANCE[title]
    assert first_difference(scenario.play(d), scenario.expected()) is None


@pytest.mark.parametrize("threads", [1, 2, 3, 4])
@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
def test_instruction_sets_and_threads(cpu, instruction_set, threads):
    if instruction_set not in twinstep.instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    twinstep.set_instruction_set(instruction_set)
    twinstep.set_num_threads(threads)
    for title, scenario in CONFORMANCE.items():
        if threads == 1 or title.startswith("large"):  # small runs use one thread anyway
            assert first_difference(scenario.play(cpu), scenario.expected()) is None, title
    is_default = instruction_set == twinstep.instruction_sets()[0]  # which the first test has run
    if (threads, cpu.name) in [(1, "torch"), (4, "paddle")] and not is_default:
        assert first_difference(LONG.play(cpu), LONG.expected()) is None


@pytest.mark.parametrize(
    ("name", "seed", "most_blocks"),
    [("torch", 0, 1), ("paddle", 2, 3), ("torch", 3, 16), ("paddle", 4, 2**31 - 1)],
)
def test_emulated_grids_and_orders(name, seed, most_blocks):
    """No framework sees the grid, so they take turns. `test_conformance` emulates both."""
    cpu = get_driver(name)
    with EmulatedGpu(seed=seed, most_blocks=most_blocks) as gpu:
        for title, scenario in CONFORMANCE.items():
            assert first_difference(scenario.play(cpu), scenario.expected()) is None, title
        assert max(launch.blocks for launch in gpu.launches()) <= most_blocks


def test_the_comparison_sees_one_flipped_bit(cpu, monkeypatch):
    real = cpu.parameter

    def flip_last_bit(weight):
        if weight.shape == (8, 3):
            weight = weight.copy()
            weight.view(np.uint32)[7, 2] ^= 1
        return real(weight)

    monkeypatch.setattr(cpu, "parameter", flip_last_bit)
    scenario = CONFORMANCE["mixed dtypes"]
    assert first_difference(scenario.play(cpu), scenario.expected()) == "weight 6 after step 1"


def test_the_comparison_sees_missing_barriers(cpu):
    scenario = CONFORMANCE["mixed dtypes"]
    with EmulatedGpu(seed=1, skip_barriers=1):
        try:
            assert first_difference(scenario.play(cpu), scenario.expected()) is not None
        except RuntimeError as error:  # threads that disagree on being last wait for ever
            assert "launch failure" in str(error)


def test_flush_to_zero_has_no_effect(cpu, torch_cpu):
    torch = torch_cpu.lib
    grad = np.full(100_000, 1e-20, np.float32)  # its square is subnormal
    expected = reference.Optimizer([reference.Parameter(np.zeros_like(grad), eps=0.0)])
    expected.step([grad])
    assert expected.params[0].state["exp_avg_sq"].all()
    (param,) = with_grads(cpu, grad)
    optimizer = cpu.optimizer([param], "Adam", eps=0.0)
    assert torch.set_flush_denormal(True)
    try:
        optimizer.step()
        assert (torch.tensor(1e-20) ** 2).item() == 0, "the caller's mode must come back"
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(cpu.numpy(param), expected.params[0].weight)


def test_the_fused_step_equals_unscale_then_clip_then_step(d):
    grads = [normal((70, 131), 1, 300.0), normal(9, 2, 300.0)]
    fused, apart = with_grads(d, *grads), with_grads(d, *grads)
    scaler = d.scaler(init_scale=1000.0)  # no power of two, so that unscaling rounds
    scaler.step(d.optimizer(fused, grad_clip=d.ts.ClipGradByGlobalNorm(1.0, eps=1e-6)))
    optimizer = d.optimizer(apart)
    scaler.unscale_(optimizer)
    assert d.ts.clip_grad_norm_(apart, 1.0).item() > 1
    scaler.step(optimizer)
    assert_same_bits([d.numpy(p) for p in fused], [d.numpy(p) for p in apart])
    assert_same_bits([d.numpy(p.grad) for p in fused], grads)


SIZES = (512, 67, 5)


def _grads(step):
    return [normal(size, [step, size]) for size in SIZES]


@functools.cache
def _textbook_adamw(limit):
    """1,000 default steps in float64."""
    w = np.concatenate([normal(size, size) for size in SIZES]).astype(np.float64)
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t in range(1, 1001):
        g = np.concatenate(_grads(t)).astype(np.float64)
        g *= min(1, limit / np.linalg.norm(g))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w -= 1e-3 * (0.01 * w + m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8))
    return w


def _train(d, stock, clipped, dtype="float32"):
    params = [d.parameter(normal(size, size).astype(dtype)) for size in SIZES]
    by_hand = clipped and stock and d.name == "torch"
    clips = d.lib.nn if stock else d.ts
    settings = {"grad_clip": clips.ClipGradByGlobalNorm(1.0)} if clipped and not by_hand else {}
    optimizer = d.optimizer(params, stock=stock, **settings)
    for t in range(1, 1001):
        d.set_grads(params, [grad.astype(dtype) for grad in _grads(t)])
        if by_hand:
            d.lib.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
    return [d.numpy(p) for p in params]


@pytest.mark.parametrize("limit", [np.inf, 1.0])
def test_accuracy_against_float64_and_stock(cpu, limit):
    ours, stock = (_train(cpu, stock, limit < np.inf) for stock in (False, True))
    exact = [_textbook_adamw(limit)]
    assert relative_error(ours, exact) <= 1e-6
    assert relative_error(ours, stock) <= {"torch": 2e-5, "paddle": 3e-6}[cpu.name]
    assert relative_error(ours, exact) < relative_error(stock, exact)


def test_float64_parameters_compute_in_float64(cpu):
    assert relative_error(_train(cpu, False, True, "float64"), [_textbook_adamw(1.0)]) <= 1e-14
