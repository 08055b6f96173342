"""patch(), in what only Paddle programs do."""

import copy
import types

import numpy as np
import pytest

import twinstep
from helpers import assert_same_bits, need_module, normal
from unedited.programs import Program, beside_stock, is_ours

paddle = need_module("paddle")


@pytest.fixture
def d(paddle_cpu):
    return paddle_cpu


def two_groups(a, b):
    return [{"params": [a]}, {"params": [b], "learning_rate": 0.5}]


@pytest.mark.parametrize("rule", ["Momentum", "AdamW", "Adamax"])
@pytest.mark.parametrize("groups", [None, two_groups])
def test_the_clip_takes_one_norm_for_each_group_and_leaves_the_gradients_clipped(d, rule, groups):
    grads = []

    def run():
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        program = Program(d, rule, groups, grad_clip=clip).train("....")
        clip.clip_norm = 0.25
        program.train().backward()
        program.step()
        grads.append(program.grads())
        return program

    program, report = beside_stock(run)
    assert isinstance(program.optimizer._grad_clip, d.ts.ClipGradByGlobalNorm)
    assert program.is_fused == (rule != "Adamax") and "went back" not in report
    assert program.optimizer._grad_clip.grad_norm.item() > 1
    np.testing.assert_allclose(*grads, 1e-6)


def test_a_clip_that_we_lack_is_called_by_our_optimizer(d):
    clip = paddle.nn.ClipGradByValue
    program, report = beside_stock(lambda: Program(d, "SGD", grad_clip=clip(0.1)).train())
    assert program.is_fused and "ClipGradByValue stock" in report


def test_masters_are_kept_only_where_stock_keeps_them(d):
    def masters(decorate=False, **settings):
        program = Program(d, dtype="bfloat16", **settings)
        if decorate:
            program.optimizer._multi_precision = True  # as `paddle.amp.decorate` does on a GPU
        d.set_grads(program.params, [normal((4, 3), dtype="bfloat16")] * 2)
        program.step()
        assert program.is_fused
        return "master_weights" in program.optimizer.state_dict()

    with twinstep.patch():
        assert [masters(), masters(multi_precision=True), masters(True)] == [False, True, True]


class Halved(paddle.regularizer.L2Decay):
    def __call__(self, param, grad, block):
        return param * 0.5


@pytest.mark.parametrize(
    ("rule", "settings", "words"),
    [
        ("Momentum", {"rescale_grad": 0.5}, "stock ignores rescale_grad"),
        ("SGD", {"weight_decay": Halved(0.1)}, "Halved is refused"),
        ("AdamW", {"use_lowprecision_moment": True}, "no use_lowprecision_moment"),
    ],
)
def test_settings_that_we_cannot_serve_stay_stock(d, rule, settings, words):
    program, report = beside_stock(lambda: Program(d, rule, **settings).train(), 0)
    assert not program.is_fused and words in report


def test_an_optimizer_whose_update_is_replaced_goes_back_with_its_state(d):
    def run():
        program = Program(d).train()
        program.optimizer._create_param_lr = lambda pair: paddle.full([], 0.01)
        program.train().optimizer.clear_gradients()
        return program

    assert "_create_param_lr cannot be replaced" in beside_stock(run)[1]


def test_a_state_dict_with_keys_that_stock_ignores_still_loads(d):
    def run():
        source = Program(d).train()
        state = source.optimizer.state_dict()
        state |= {key.replace("weight_1", "other_1"): value + 0 for key, value in state.items()}
        return Program(d).resume(source, state).train()

    assert "went back" in beside_stock(run)[1]


def test_a_copy_of_a_new_optimizer_is_ours_and_of_a_used_one_stocks(d):
    with twinstep.patch() as patch:
        program = Program(d, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
        fresh, used = copy.deepcopy(program.optimizer), copy.deepcopy(program.train().optimizer)
    assert is_ours(fresh) and is_ours(fresh._grad_clip) and fresh._grad_clip.clip_norm == 1
    assert not is_ours(used) and "it is a copy" in patch.report
    moments = [o._accumulators["moment1"]["weight_0"].numpy() for o in (used, program.optimizer)]
    assert_same_bits(*moments)


@pytest.mark.parametrize("cpu", ["paddle"], indirect=True)
@pytest.mark.filterwarnings("ignore:It is not recommended")
@pytest.mark.parametrize("trouble", ["bfloat16", "wrapper"])
def test_the_scaler_goes_back_for_bfloat16_and_for_a_wrapper(cpu, make_scaler, trouble):
    from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import (
        GroupShardedScaler,
    )

    with twinstep.patch() as patch:
        program = Program(cpu)
        program.scaler = scaler = make_scaler()
    assert is_ours(program.train("..").scaler)
    if trouble == "wrapper":
        assert isinstance(GroupShardedScaler(scaler)._unscale, types.MethodType)
        assert scaler._unscale.__name__ == "unscale_method"
    else:
        paddle.amp.grad_scaler.amp_global_state().amp_dtype = "bfloat16"
    assert scaler.scale(paddle.ones([1])).item() == (512 if trouble == "wrapper" else 1)
    assert type(scaler) is paddle.amp.GradScaler and "went back" in patch.report


def test_a_static_program_stays_stock(d):
    def run():
        paddle.seed(0)
        paddle.enable_static()
        try:
            main, start = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, start):
                loss = paddle.nn.Linear(3, 1)(paddle.static.data("x", [2, 3])).mean()
                paddle.optimizer.Adam(0.1, grad_clip=clip).minimize(loss)
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(start)
            return [executor.run(main, {"x": normal((2, 3))}, [loss])[0] for _ in range(3)]
        finally:
            paddle.disable_static()

    with twinstep.patch() as patch:
        clip = paddle.nn.ClipGradByGlobalNorm(0.1)
        losses = run()
    assert_same_bits(losses, run())
    assert "Adam stock: it is for a static" in patch.report and not is_ours(clip)


def test_a_step_inside_to_static(d):
    def run():
        paddle.seed(0)
        layer = paddle.nn.Linear(3, 1)
        optimizer = paddle.optimizer.SGD(0.1, layer.parameters())

        @paddle.jit.to_static(full_graph=False)
        def train(x):
            loss = layer(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return [train(paddle.ones([2, 3])).item() for _ in range(3)]

    with twinstep.patch():
        losses = run()
    np.testing.assert_allclose(losses, run(), 1e-5)


def test_a_sparse_gradient_under_a_stock_optimizer(d):
    def run():
        paddle.seed(0)
        layer = paddle.nn.Embedding(5, 2, sparse=True)
        clip = paddle.nn.ClipGradByGlobalNorm(0.1)
        optimizer = paddle.optimizer.Adam(
            0.1, parameters=[layer.weight], grad_clip=clip, lazy_mode=True
        )
        for rows in ([1, 1, 3], [0]):
            layer(paddle.to_tensor(rows)).sum().backward()
            optimizer.step()
            optimizer.clear_grad(False)
        return layer.weight.numpy()

    with twinstep.patch() as patch:
        weight = run()
    np.testing.assert_allclose(weight, run(), atol=1e-6)
    assert "went back to the stock paddle.optimizer.Adam: lazy_mode" in patch.report
