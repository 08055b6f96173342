"""`minimize` in whole static programs."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest

from helpers import (
    array,
    assert_same_bits,
    need_paddle,
    run_python,
)
from static_programs import building, cosine


def two_layers(paddle):
    paddle.seed(0)
    first, second = paddle.nn.Embedding(9, 4, sparse=True), paddle.nn.Linear(4, 1)
    ids = paddle.static.data("ids", [None, 2], "int64")
    return first, second, (second(first(ids)) - 1).square().mean()


def losses(paddle, minimize):
    with building(paddle) as (main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        first, second, loss = two_layers(paddle)
        before = second.weight.sum()  # which no gradient waits for
        minimize(first, second, loss)
        fetch = [loss, before, second.weight.sum()]
        (executor := paddle.static.Executor("cpu")).run(startup)
        feeds = [{"ids": np.arange(2 * rows).reshape(rows, 2)} for rows in (2, 4, 1, 3) * 3]
        return np.array([executor.run(main, feed, fetch) for feed in feeds])


def test_minimize_trains_as_stock_does(d, paddle):
    def run(make, clip):
        optimizer = lambda: make(0.05, lazy_mode=True, grad_clip=clip(0.5))  # noqa: E731
        return losses(paddle, lambda _, __, loss: optimizer().minimize(loss))

    ours = run(d.ts.FusedAdam, d.ts.ClipGradByGlobalNorm)
    np.testing.assert_allclose(
        ours, run(paddle.optimizer.Adam, paddle.nn.ClipGradByGlobalNorm), rtol=1e-3, atol=1e-5
    )
    assert_same_bits(ours[1:, 1], ours[:-1, 2])  # Readers are ordered around the step.


def test_two_optimizers_follow_their_schedules_in_one_program(d, paddle):
    def both(first, second, loss):
        schedules = cosine(paddle), cosine(paddle)
        d.ts.FusedSGD(schedules[0], first.parameters()).minimize(loss)
        d.ts.FusedSGD(schedules[1], second.parameters()).minimize(loss)
        schedules[0].step(4)
        paddle.static.default_main_program().lr_scheduler.step(4)

    def one(_, __, loss):
        d.ts.FusedSGD(schedule := cosine(paddle)).minimize(loss)
        schedule.step(4)

    assert_same_bits(losses(paddle, both), losses(paddle, one))


@pytest.mark.parametrize("is_first", [True, False])
def test_our_schedule_goes_on_beside_a_stock_optimizers(d, paddle, is_first):
    def both(first, second, loss):
        kinds = (d.ts.FusedSGD, paddle.optimizer.SGD)[:: 1 if is_first else -1]
        schedules = cosine(paddle), cosine(paddle)
        for kind, schedule, layer in zip(kinds, schedules, (first, second), strict=True):
            kind(schedule, layer.parameters()).minimize(loss)
        for schedule in schedules:
            schedule.step(6)

    def one(_, __, loss):
        d.ts.FusedSGD(schedule := cosine(paddle)).minimize(loss)
        schedule.step(6)

    np.testing.assert_allclose(losses(paddle, both), losses(paddle, one), rtol=1e-5, atol=1e-6)


def test_a_schedule_that_is_assigned_to_the_program_holds(d, paddle):
    def minimize(kind, _, __, loss):
        kind(cosine(paddle)).minimize(loss)
        paddle.static.default_main_program().lr_scheduler = paddle.optimizer.lr.StepDecay(0.2, 1)

    ours, stocks = (
        losses(paddle, partial(minimize, k)) for k in (d.ts.FusedSGD, paddle.optimizer.SGD)
    )
    np.testing.assert_allclose(ours, stocks, rtol=1e-4, atol=1e-6)


def test_a_weight_that_is_shared_by_name_gets_all_its_gradients(d, paddle):
    with building(paddle) as (main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        attribute = paddle.ParamAttr("shared", paddle.nn.initializer.Constant(1))
        a, b = (paddle.create_parameter([1], "float32", attr=attribute) for _ in range(2))
        d.ts.FusedSGD(0.25).minimize((3 * a + 5 * b).sum(), parameters=[a, b, a])
        (executor := paddle.static.Executor("cpu")).run(startup)
        assert executor.run(main, fetch_list=[b])[0].tolist() == [-1]


@pytest.mark.parametrize("base", ["ClipGradByGlobalNorm", "ClipGradByNorm"])
def test_a_subclass_of_a_clip_is_called_once_with_all_gradients(d, paddle, base):
    calls = []

    class Freeze(getattr(paddle.nn, base)):
        def _pir_clip(self, pairs):
            calls.append(len(pairs))
            return [(param, grad * 0) for param, grad in pairs]

    def minimize(first, second, loss):
        optimizer = d.ts.FusedSGD(0.1, first.parameters(), grad_clip=Freeze(1.0))
        optimizer.minimize(loss, parameters=[*first.parameters(), *second.parameters()])

    assert len(set(losses(paddle, minimize)[:, 1])) == 1 and calls == [3]


def test_our_clip_leaves_its_inputs_alone(d, paddle):
    with building(paddle) as (main, startup):
        weights = [paddle.create_parameter([2], "float32") for _ in range(2)]
        grad = paddle.static.data("x", [2]) * 1
        clipped = d.ts.ClipGradByGlobalNorm(1.0)([(weight, grad) for weight in weights])
        (executor := paddle.static.Executor("cpu")).run(startup)
        found = executor.run(main, {"x": array([4, 4])}, [grad + 0, clipped[1][1] + 0])
    assert np.array(found).tolist() == [[4, 4], [0.5, 0.5]]


@pytest.mark.parametrize("kind", ["AdamW", "Momentum"])
def test_paddle_model_trains_as_with_stock(d, paddle, kind):
    def run(make):
        with building(paddle), paddle.static.scope_guard(paddle.static.Scope()):
            paddle.seed(0)
            specs = [[paddle.static.InputSpec([None, 2], name=name)] for name in "xy"]
            model = paddle.Model(paddle.nn.Linear(2, 2), *specs)
            model.prepare(make(0.1, parameters=model.parameters()), paddle.nn.MSELoss())
            return [model.train_batch([array([[1, 2]])], [array([[3, 4]])])[0] for _ in range(3)]

    ours, stocks = run(getattr(d.ts, f"Fused{kind}")), run(getattr(paddle.optimizer, kind))
    np.testing.assert_allclose(ours, stocks, rtol=1e-4)


def test_a_copy_of_an_unused_optimizer_works(d, paddle):
    def minimize(copy, _, __, loss):
        copy(d.ts.FusedAdam(0.1, grad_clip=1.0)).minimize(loss)

    found = [losses(paddle, partial(minimize, copy)) for copy in (deepcopy, lambda same: same)]
    assert_same_bits(*found)


def test_skips_under_a_fixed_scale_are_told_with_their_total(d):
    code = """if True:
        import numpy as np, paddle, twinstep.paddle as ts
        paddle.enable_static()
        loss = (paddle.create_parameter([1], "float32") * paddle.static.data("x", [1])).sum()
        with paddle.amp.auto_cast():
            scaler = paddle.amp.GradScaler(init_loss_scaling=2.0, use_dynamic_loss_scaling=False)
            scaler.minimize(paddle.static.amp.decorate(ts.FusedSGD(0.1)), scaler.scale(loss))
        (executor := paddle.static.Executor("cpu")).run(paddle.static.default_startup_program())
        for x in (np.inf, 1, np.inf):
            executor.run(feed={"x": np.full(1, x, "float32")})
    """
    told = run_python("-c", code).stderr
    assert "step 1 was skipped" in told and "skipped 2 of 3 steps" in told


def test_distributed_to_static_is_refused(paddle_cpu):
    need_paddle(paddle_cpu, (3, 0), "static programs are not PIR")
    code = """if True:
        import paddle, paddle.distributed as dist, twinstep.paddle as ts
        mesh = dist.ProcessMesh([0], dim_names=["dp"])
        layer = dist.shard_layer(paddle.nn.Linear(2, 2), mesh)
        data = paddle.io.TensorDataset([paddle.ones([4, 2])] * 2)
        loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=2), [mesh])
        optimizer = dist.shard_optimizer(ts.FusedAdamW(parameters=layer.parameters()))
        dist.to_static(layer, loader, paddle.nn.MSELoss(), optimizer).train()
    """
    assert "paddle.distributed.to_static. Train in" in run_python("-c", code, check=False).stderr


@pytest.mark.parametrize("steps", [True, False])
def test_a_step_in_a_branch_runs_only_with_that_branch(d, paddle, steps):
    def minimize(_, __, loss):
        pairs = (optimizer := d.ts.FusedAdam(0.1, grad_clip=1.0)).backward(loss)

        def step():
            optimizer.apply_gradients(pairs)

        paddle.static.nn.cond(loss > (0 if steps else 1e9), step, lambda: None)

    assert (len(set(losses(paddle, minimize)[:, 1])) > 1) == steps


def test_minimize_takes_some_parameters(d, paddle):
    def frozen(_, second, loss):
        second.weight.stop_gradient = True
        d.ts.FusedSGD(0.1).minimize(loss)

    def chosen(first, second, loss):
        ops, pairs = d.ts.FusedSGD(0.1).minimize(loss, parameters=[first.weight, second.bias])
        assert len(pairs) == 2 and any("twinstep" in op.name() for op in ops)

    found = losses(paddle, chosen)
    assert_same_bits(found, losses(paddle, frozen))
    assert len(set(found[:, 1])) == 1 and found[-1, 0] < found[0, 0]


def test_what_a_static_program_lacks_is_refused_by_name(d, paddle):
    ts, dynamic = d.ts, d.ts.FusedSGD(0.1, [d.parameter(array([1]))], step_in_backward=True)
    with building(paddle):
        first, second, loss = two_layers(paddle)
        (used := ts.FusedAdamW(cosine(paddle), parameters=first.parameters())).minimize(loss)
        for call, words in (
            (lambda: ts.FusedAdamW(offload_state=True), "offload_state is for dynamic mode"),
            (lambda: ts.FusedMuon(0.1, [second.weight]), "FusedMuon runs in dynamic mode"),
            (lambda: ts.CombinedOptimizer([used]), "CombinedOptimizer runs in dynamic mode"),
            (lambda: dynamic.minimize(loss), "step_in_backward is for dynamic mode"),
            (lambda: ts.GradScaler().scale(loss), "paddle.amp.GradScaler"),
            (lambda: ts.grad_norm([loss]), "dynamic mode"),
            (lambda: ts.FusedSGD(0.1, weight_decay=-1.0).minimize(loss), "weight_decay"),
            (lambda: ts.ClipGradByGlobalNorm(1.0).grad_norm, "fetch the optimizer's"),
            (used.step, "minimize"),
            (used.state_dict, "paddle.static.save"),
            (lambda: used.set_lr(0.1), "use an LRScheduler"),
            (lambda: used.skipped_steps, "fetch step_skipped"),
        ):
            with pytest.raises((RuntimeError, ValueError), match=words):
                call()
    with building(paddle), pytest.raises(NotImplementedError, match="another program"):
        used.apply_gradients([(two_layers(paddle)[1].bias, paddle.ones([1]))])


def test_a_legacy_static_graph_is_refused(paddle_cpu):
    code = "import paddle, twinstep.paddle as ts; paddle.enable_static(); ts.FusedAdam()"
    result = run_python("-c", code, env={"FLAGS_enable_pir_api": "0"}, check=False)
    assert "PIR needs Paddle 3" in result.stderr
