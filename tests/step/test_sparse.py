"""Sparse gradients: against the specification, beside stock, and with the other features."""

import copy

import numpy as np
import pytest

import twinstep
from emulated_gpu import EmulatedGpu
from helpers import INF, array, assert_same_bits, load_state, normal, optimizer_of, snapshot, values
from sparse_helpers import dense_gradient, give, random_rows, rows
from twinstep.tools import reference
from twinstep.tools.reference import sparse
from twinstep.tools.reference.sparse import Rows

SHAPES = [(40, 70), (7,), (300, 1), (9, 128)]  # The vector has a dense gradient.
# The class, its settings, and those of the specification.
RULES = {
    "SGD": ("SGD", {}, reference.sgd, {}),
    "SGD with decay": ("SGD", {"weight_decay": 0.1}, reference.sgd, {"l2": 0.1}),
    "Momentum": ("Momentum", {}, reference.sgd, {"momentum": 0.9}),
    "AdamW": ("AdamW", {"amsgrad": True}, reference.adam, {"decay": 0.01, "amsgrad": True}),
    "Lion": ("Lion", {}, reference.lion, {"betas": (0.9, 0.99)}),
}


def gradients(step, dtype="float32", counts=(30, 700, 0, 1, 257)):
    count = counts[step % len(counts)]
    return [
        random_rows(shape, count, step + i, dtype) if shape[1:] else normal(shape, step, 1, dtype)
        for i, shape in enumerate(SHAPES)
    ]


def compare_with_specification(d, rule, lazy, dtype="float32", **formats):
    kind, settings, formula, spelled = RULES[rule]
    weights, clip = [normal(s, 9, 1, dtype) for s in SHAPES], reference.Clip(2.0)
    expected = [reference.Parameter(w, 0.125, clip=clip, **spelled) for w in weights]
    model = reference.Optimizer(expected, rule=formula, **formats)
    params, scaler = list(map(d.parameter, weights)), d.scaler(init_scale=8.0, backoff_factor=0.5)
    limit = d.ts.ClipGradByGlobalNorm(2.0, eps=0.0)
    optimizer = d.optimizer(
        params, kind, lr=0.125, grad_clip=limit, lazy_mode=lazy, **settings, **formats
    )
    for step in range(5):
        grads = gradients(step, dtype)
        if step == 3:
            grads[2].values[0] = array(INF, dtype)
        give(d, params, grads)
        # Paddle 2.6 takes a gradient without rows for none.
        grads = [None if p.grad is None else grad for p, grad in zip(params, grads, strict=True)]
        scaler.step(optimizer)
        scaler.update()
        assert sparse.step(model, grads, 4.0 if step > 3 else 8.0, lazy) == (step == 3)
        if dtype != "float64":  # whose last bit follows the order of the sum
            assert_same_bits(d.numpy(optimizer.grad_norm), model.grad_norm)
    for actual, p in zip(snapshot(d, optimizer, params), expected, strict=True):
        wanted = {"weight": p.weight, **p.state}
        if dtype == "float64":
            for name, value in wanted.items():
                np.testing.assert_allclose(actual[name], value, rtol=1e-12, atol=1e-15)
        else:
            assert_same_bits({name: actual[name] for name in wanted}, wanted)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_tables_beside_a_dense_weight_have_the_bits_of_the_specification(d, rule, lazy):
    if d.name == "torch" and rule in ("AdamW", "Lion") and not lazy:  # Stock's refuses too.
        with pytest.raises(TypeError, match="lazy_mode=True"):
            compare_with_specification(d, rule, lazy)
    else:
        compare_with_specification(d, rule, lazy)


@pytest.mark.parametrize(
    ("dtype", "lazy", "formats"),
    [
        ("float16", True, {}),
        ("float64", True, {}),
        ("bfloat16", True, {"master_weights": "remainder"}),
        ("bfloat16", True, {"master_weights": "stochastic", "moment_dtype": "bfloat16"}),
        ("bfloat16", False, {"moment_dtype": "int8"}),
    ],
)
def test_each_format(d, dtype, lazy, formats):
    compare_with_specification(d, "AdamW" if lazy else "Momentum", lazy, dtype, **formats)


def test_offloaded_state(cpu):
    with EmulatedGpu(seed=1) as gpu, gpu.offloading(cpu.fw):
        assert_same_bits(trained(cpu, offload_state=True), trained(cpu))


def test_threads_change_no_bit(cpu):
    weight, grad = normal((3000, 70)), random_rows((3000, 70), 4000, 0)
    model = reference.Optimizer([reference.Parameter(weight)])
    sparse.step(model, [grad], lazy=True)
    twinstep.set_num_threads(3)
    give(cpu, params := [cpu.parameter(weight)], [grad])
    cpu.optimizer(params, "Adam", lazy_mode=True).step()
    assert_same_bits(cpu.numpy(params[0]), model.params[0].weight)


def trained(d, step=lambda optimizer, params: optimizer.step(), kind="AdamW", **options):
    params = [d.parameter(normal(shape)) for shape in SHAPES]
    optimizer = optimizer_of(d, params, kind, **{"lazy_mode": True} | options)
    for number in range(3):
        give(d, params, gradients(number))
        step(optimizer, params)
    return snapshot(d, optimizer, params)


def test_a_combined_optimizer(d):
    assert_same_bits(trained(d, combined=True, grad_clip=1.0), trained(d, grad_clip=1.0))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("combined", [False, True])
def test_a_clip_that_cannot_be_fused(cpu, combined, lazy):
    def halve(params):
        for param in params:
            param.grad = param.grad * 0.5

    clip, expected = halve, [[1 if lazy else 0], [-1.5], [0]]
    if cpu.name == "paddle":
        clip = cpu.lib.nn.ClipGradByValue(1.5)
    params, scaler = [cpu.parameter([[1], [0], [0]])], cpu.scaler(init_scale=4.0)
    settings = {"lr": 1.0, "weight_decay": 1.0, "lazy_mode": lazy}
    optimizer = optimizer_of(cpu, params, "SGD", combined, grad_clip=clip, **settings)
    give(cpu, params, [rows([1, 1], [[4], [8]])])
    scaler.step(optimizer)
    assert values(cpu, params[0]) == expected


def test_such_a_clip_leaves_a_lazy_gradient_as_it_was_in_paddle(paddle_cpu):
    d, params = paddle_cpu, [paddle_cpu.parameter([[0], [0]])]
    clip = d.lib.nn.ClipGradByValue(1.5)
    give(d, params, [rows([1, 1], [[1], [2]])])
    d.optimizer(params, "SGD", lr=1.0, grad_clip=clip, lazy_mode=True).step()
    assert values(d, params[0]) == [[0], [-1.5]]
    assert dense_gradient(d, params[0]).tolist() == [[0], [3]]


def test_unscale_and_a_stand_alone_clip(d):
    params = [d.parameter([[0], [0], [0]]), d.parameter([0])]
    optimizer, scaler = d.optimizer(params, "SGD", lr=1.0), d.scaler(init_scale=4.0)
    give(d, params, [rows([2, 0, 2], [[4], [0], [8]]), [16]])
    scaler.unscale_(optimizer)
    assert dense_gradient(d, params[0]).tolist() == [[0], [0], [3]]
    assert d.ts.grad_norm(params, per_tensor=True).tolist() == [3, 4]
    assert d.ts.clip_grad_norm_(params, 2.5).item() == 5
    scaler.step(optimizer)
    np.testing.assert_allclose(d.numpy(params[0]), [[0], [0], [-1.5]], rtol=1e-6)


def test_two_tables_whose_gradients_share_their_values_are_clipped_once_in_torch(torch_cpu):
    d, params = torch_cpu, [torch_cpu.parameter([[0], [0]]) for _ in range(2)]
    found = [d.lib.nn.functional.embedding(d.lib.tensor([1]), p, sparse=True) for p in params]
    (found[0] + found[1]).backward(d.tensor([[8]]))
    d.ts.clip_grad_norm_(params, 2 * 2**0.5)
    assert [dense_gradient(d, p).tolist() for p in params] == [[[0], [pytest.approx(2)]]] * 2


def test_rows_that_overflow_only_in_their_sum_skip_the_step(d):
    params = [d.parameter([[0], [0]])]
    optimizer = d.optimizer(params, "SGD", skip_nonfinite=True)
    give(d, params, [rows([1, 1], [[3e38], [3e38]])])
    optimizer.step()
    assert (optimizer.step_skipped.item(), values(d, params[0])) == (True, [[0], [0]])


def test_a_row_beyond_the_table_is_refused_before_any_write(cpu):
    params = [cpu.parameter([0]), cpu.parameter([[0], [0]])]
    give(cpu, params, [[1], rows([0, 2], [[1], [1]])])
    with pytest.raises(ValueError, match="has row 2, but its weight has 2 rows"):
        cpu.optimizer(params, "SGD").step()
    assert [values(cpu, param) for param in params] == [[0], [[0], [0]]]


def test_a_negative_row_is_ignored(d):
    params = [d.parameter([[0], [0]])]
    optimizer = d.optimizer(params, "SGD", lr=1.0, grad_clip=9.0)
    give(d, params, [rows([-1, 1, -1], [[INF], [2], [5]])])
    optimizer.step()
    assert (optimizer.grad_norm.item(), values(d, params[0])) == (2, [[0], [-2]])


def test_lazy_mode_of_one_group_may_change(cpu):
    params = [cpu.parameter([[1], [1]]) for _ in range(2)]
    groups = [{"params": params[:1], "lazy_mode": True}, {"params": params[1:]}]
    optimizer = cpu.optimizer(groups, "SGD", lr=0.5, weight_decay=1.0)
    give(cpu, params, [rows([0], [[0]])] * 2)
    optimizer.step()
    assert [values(cpu, param) for param in params] == [[[0.5], [1]], [[0.5], [0.5]]]
    groups = optimizer.param_groups if cpu.name == "torch" else optimizer._param_groups
    groups[0]["lazy_mode"] = False
    optimizer.step()
    assert values(cpu, params[0]) == [[0.25], [0.5]]


def test_lazy_adam_resumes_from_a_state_dict(cpu):
    def reload(optimizer, params):
        optimizer.step()
        load_state(optimizer, copy.deepcopy(optimizer.state_dict()))

    assert_same_bits(trained(cpu, reload), trained(cpu))


def test_float16_rows_are_unscaled_in_float32_for_a_hook_in_torch(torch_cpu):
    d, params, seen = torch_cpu, [torch_cpu.parameter(np.float16([[0], [0]]))], []
    optimizer, scaler = d.optimizer(params, "SGD", lr=2.0**20), d.scaler(init_scale=2.0**30)
    optimizer.register_step_pre_hook(lambda *_: seen.append(dense_gradient(d, params[0]).tolist()))
    give(d, params, [Rows(np.int64([1, 1]), np.float16([[1], [1]]))])
    scaler.step(optimizer)
    assert (seen, values(d, params[0])) == ([[[0], [2.0**-29]]], [[0], [-(2.0**-9)]])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_rows_reach_a_custom_clip_unscaled_in_paddle(paddle_cpu, dtype, lazy):
    d, params = paddle_cpu, [paddle_cpu.parameter(array([[0], [0]], dtype))]

    class Passing(d.lib.nn.ClipGradByValue):
        def _dygraph_clip(self, pairs):
            return pairs

    optimizer = d.optimizer(params, "SGD", lr=2.0**20, grad_clip=Passing(1.0), lazy_mode=lazy)
    give(d, params, [Rows(np.int64([1, 1]), array([[1], [1]], dtype))])
    d.scaler(init_scale=2.0**30).step(optimizer)
    assert (values(d, params[0]), d.fw.dtype(params[0].grad)) == ([[0], [-(2.0**-9)]], dtype)


def test_a_copy_stays_lazy(cpu):
    params = [cpu.parameter([[1], [1]])]
    params, optimizer = copy.deepcopy((params, cpu.optimizer(params, "AdamW", lazy_mode=True)))
    give(cpu, params, [rows([0], [[1]])])
    optimizer.step()
    assert values(cpu, params[0]) == [[pytest.approx(0.999, abs=1e-4)], [1]]


def test_lazy_mode_refuses_8_bit_moments_and_muon_by_name(cpu):
    params = [cpu.parameter([[0]])]
    optimizer = cpu.optimizer(params, "Adam", lr=1.0, lazy_mode=True, moment_dtype="int8")
    cpu.set_grads(params, [[[1]]])
    optimizer.step()  # With a dense gradient the keyword has no effect.
    cpu.set_grads(params, [None])
    look_up(cpu, params[0], [0], sparse=True)
    with pytest.raises(ValueError, match=r"lazy_mode=True .* moment_dtype='int8'"):
        optimizer.step()
    assert values(cpu, params[0]) == [[pytest.approx(-1, abs=0.02)]]
    with pytest.raises(ValueError, match=r"lazy_mode=True .* Muon"):
        cpu.optimizer([{"params": params, "lazy_mode": True}], "Muon")


def test_the_lazy_mode_of_a_group_must_be_a_flag(cpu):
    with pytest.raises(TypeError, match="lazy_mode must be True or False"):
        cpu.optimizer([{"params": [cpu.parameter([[0]])], "lazy_mode": "False"}], "SGD")


def test_muon_sends_a_sparse_gradient_to_another_optimizer_in_torch(torch_cpu):
    give(torch_cpu, params := [torch_cpu.parameter([[0]])], [rows([0], [[1]])])
    with pytest.raises(TypeError, match="another optimizer than Muon"):
        torch_cpu.optimizer(params, "Muon").step()


def look_up(d, weight, numbers, **options):
    found = d.lib.nn.functional.embedding(d.tensor(np.int64(numbers)), weight, **options)
    (found * found).sum().backward()


def clear(optimizer):
    optimizer.zero_grad() if hasattr(optimizer, "zero_grad") else optimizer.clear_grad()


@pytest.mark.parametrize("in_backward", [False, True])
def test_sgd_beside_stock_with_padding_an_empty_batch_and_an_idle_table(cpu, in_backward):
    results = []
    for options in ({"step_in_backward": in_backward}, {"stock": True}):
        params = [cpu.parameter(normal((6, 3), seed)) for seed in range(2)]
        optimizer, plans = cpu.optimizer(params, "SGD", lr=0.1, **options), []
        for batches in ([[3, 0, 3], [1]], [[5], [2, 2]], [[4, 4, 1, 0]], [[], [1]], [[2], [3]]):
            for param, numbers in zip(params, batches, strict=False):
                look_up(cpu, param, numbers, padding_idx=0, sparse=True)
            if all(batches) or "stock" not in options:  # Paddle's cannot step on no rows.
                optimizer.step()
            else:
                cpu.optimizer(params[1:], "SGD", True, lr=0.1).step()
            clear(optimizer)
            plans += [] if "stock" in options else [optimizer._engine._plan]
        assert all(plan is plans[1] for plan in plans[1:])
        results.append([cpu.numpy(param) for param in params])
    np.testing.assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize(("kind", "lazy"), [("AdamW", True), ("Momentum", False)])
def test_a_zeroed_idle_table_steps_in_backward_as_it_does_otherwise(cpu, kind, lazy):
    results = []
    for in_backward in (False, True):
        params = [cpu.parameter(normal((6, 3), seed)) for seed in range(2)]
        optimizer = cpu.optimizer(params, kind, lazy_mode=lazy, step_in_backward=in_backward)
        for batches in ([[3], [1, 2]], [[5]], [[4]], [[2], [3]], [[0]]):
            for param, numbers in zip(params, batches, strict=False):
                look_up(cpu, param, numbers, sparse=True)
            optimizer.step()
            optimizer.zero_grad(False) if cpu.name == "torch" else optimizer.clear_grad(True)
        results.append(snapshot(cpu, optimizer, params))
    assert_same_bits(*results)


def test_lazy_adam_beside_torchs_sparse_adam(cpu, torch_cpu):
    results = []
    for d, kind, options in (
        (cpu, "Adam", {"lazy_mode": True}),
        (torch_cpu, "SparseAdam", {"stock": True}),
    ):
        params = [d.parameter(normal((20, 3)))]
        optimizer = d.optimizer(params, kind, lr=0.01, eps=1e-12, **options)
        for step in range(6):
            give(d, params, [random_rows((20, 3), 8, step)])
            optimizer.step()
        results.append(d.numpy(params[0]))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_gradient_may_be_dense_in_one_step_and_sparse_in_the_next(cpu):
    params = [cpu.parameter([[0], [0]])]
    optimizer = cpu.optimizer(params, "Momentum", lr=1.0, momentum=0.5, lazy_mode=True)
    for numbers, factor in (([0, 1], 1), ([1], 1), ([0, 1], 0)):
        cpu.fw.drop_gradient(params[0])
        batch = cpu.tensor(np.int64(numbers))
        found = cpu.lib.nn.functional.embedding(batch, params[0], sparse=len(numbers) == 1)
        (found.sum() * factor).backward()
        optimizer.step()
    assert values(cpu, params[0]) == [[-1.5], [-3.25]]


def test_a_stock_member_gets_its_rows_unscaled_and_clipped(cpu):
    params, scaler = [cpu.parameter([[0], [0]]), cpu.parameter([0])], cpu.scaler(init_scale=2.0)
    members = cpu.optimizer(params[:1], "SGD", True, lr=1.0), cpu.optimizer(params[1:], "SGD")
    give(cpu, params, [rows([1, 1], [[2], [4]]), [8]])
    scaler.step(cpu.ts.CombinedOptimizer(members, grad_clip=2.5))
    assert values(cpu, params[0]) == [[0], [pytest.approx(-1.5)]]


def test_the_average_of_a_table_follows_all_its_rows(cpu):
    params = [cpu.parameter([[0], [0]])]
    optimizer = cpu.optimizer(params, "SGD", lr=1.0)
    ema = cpu.ts.WeightEMA({"table": params[0]}, 0.5, optimizer=optimizer)
    for number in range(2):
        give(cpu, params, [rows([number], [[4]])])
        optimizer.step()
        ema.update()
    assert values(cpu, ema.state_dict()["average"]["table"]) == [[-4], [-2]]


def test_a_table_beside_a_strided_weight(cpu):
    params = [cpu.parameter([[0], [0]]), cpu.wrap(cpu.fw.permute(cpu.tensor(np.eye(2)), [1, 0]))]
    give(cpu, params, [rows([1, 1], [[1], [2]]), np.eye(2)])
    cpu.optimizer(params, "Momentum", lr=1.0, lazy_mode=True).step()
    assert [values(cpu, param) for param in params] == [[[0], [-3]], [[0, 0], [0, 0]]]


def test_a_transposed_table_in_torch(torch_cpu):
    d = torch_cpu
    params = [d.wrap(d.lib.zeros(2, 3).T)]
    give(d, params, [rows([1, 1], [[1, 2], [3, 4]])])
    with pytest.raises(ValueError, match="lazy_mode=True needs a contiguous weight"):
        d.optimizer(params, "Momentum", lazy_mode=True).step()
    d.optimizer(params, "Momentum", lr=1.0).step()
    assert values(d, params[0]) == [[0, 0], [-4, -6], [0, 0]]


def test_two_sparse_axes_in_torch(torch_cpu):
    d = torch_cpu
    weight = d.parameter(np.ones((2, 3), np.float32))
    d.lib.gather(weight, 1, d.lib.tensor([[2, 2], [0, 1]]), sparse_grad=True).sum().backward()
    d.optimizer([weight], "SGD", lr=0.25, weight_decay=1.0, lazy_mode=True).step()
    assert values(d, weight) == [[1, 1, 0.25], [0.5, 0.5, 1]]


@pytest.mark.parametrize(("kind", "lazy"), [("SGD", False), ("Adam", True)])
def test_no_work_or_memory_follows_the_size_of_the_table(torch_cpu, kind, lazy):
    d, seen = torch_cpu, []
    for height in (100, 100_000):
        params = [d.parameter(np.zeros((height, 8), np.float32))]
        optimizer = d.optimizer(params, kind, grad_clip=1.0, lazy_mode=lazy)
        give(d, params, [random_rows((100, 8), 50, 0)])
        optimizer.step()
        with EmulatedGpu(seed=1) as gpu, d.lib.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
            blocks = [launch.blocks for launch in gpu.launches()]
        seen.append((blocks, max(event.cpu_memory_usage for event in profile.events())))
    assert seen[0] == seen[1]
    assert seen[0][0] and 0 < seen[0][1] < 10_000
