"""What only Paddle has: its arguments, its stock optimizers' clip hook, and static programs."""

import numpy as np
import pytest

from helpers import (
    INF,
    array,
    assert_same_bits,
    need_paddle,
    normal,
    relative_error,
    values,
    with_grads,
)
from twinstep import TwinstepWarning


@pytest.fixture
def d(paddle_cpu):
    return paddle_cpu


@pytest.fixture
def paddle(d):
    return d.lib


def network(d, **first_weight):
    nn = d.lib.nn
    first = nn.Linear(4, 8, d.lib.ParamAttr(**first_weight))
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(8, 2))
    for i, param in enumerate(model.parameters()):
        param.set_value(normal(param.shape, i, 0.5))
    return model


def train(d, model, optimizer, after_step=lambda: None, minimize=False):
    for step in range(8):
        loss = (model(d.tensor(normal((5, 4), step, 1))) ** 2).sum()
        loss.backward()
        optimizer.minimize(loss) if minimize else optimizer.step()
        optimizer.clear_grad()
        after_step()
    return [d.numpy(p) for p in model.parameters()]


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam", "AdamW"])
@pytest.mark.parametrize("grouped", [False, True])
def test_our_clip_in_stock_optimizers(d, paddle, kind, grouped):
    results = []
    for clip in (d.ts.ClipGradByGlobalNorm(0.5), paddle.nn.ClipGradByGlobalNorm(0.5), None):
        model = network(d, need_clip=False)
        params = model.parameters()
        params = [{"params": params[:2]}, {"params": params[2:]}] if grouped else params
        make = getattr(paddle.optimizer, kind)
        results.append(train(d, model, make(0.01, parameters=params, grad_clip=clip)))
    assert (
        relative_error(results[0], results[1])
        < 3e-7
        < 1e-3
        < relative_error(results[0], results[2])
    )


def cases(paddle):
    """The optimizer, the first weight's ParamAttr, the settings and a second group's."""
    l2 = paddle.regularizer.L2Decay
    yield "Adam", {}, {"weight_decay": 0.3}, None
    yield "Adam", {"regularizer": l2(2.0)}, {"weight_decay": l2(0.3)}, None
    yield "Adam", {"learning_rate": 3.0}, {"use_multi_tensor": False, "lazy_mode": True}, None
    yield "Adam", {"trainable": False}, {"amsgrad": True, "beta2": 0.5}, None
    yield (
        "Adam",
        {},
        {"weight_decay": 0.1},
        {"weight_decay": 2.0, "learning_rate": 0.1, "beta1": 0.5},
    )
    yield "AdamW", {"learning_rate": 3.0, "regularizer": l2(2.0)}, {"weight_decay": 0.3}, None
    yield (
        "AdamW",
        {},
        {"weight_decay": 1, "apply_decay_param_fun": lambda name: ".w_" in name},
        None,
    )
    yield "AdamW", {}, {"epsilon": 0.1}, {"weight_decay": 2.0, "learning_rate": 0.1, "epsilon": 1.0}
    yield "AdamW", {"need_clip": False}, {"grad_clip": paddle.nn.ClipGradByGlobalNorm(0.1)}, None
    yield "AdamW", {}, {"grad_clip": paddle.nn.ClipGradByNorm(0.1), "epsilon": 0.1}, None


def test_arguments_mean_what_they_mean_to_stock(d, paddle):
    for case in cases(paddle):
        kind, attr, settings, group = case
        is_new = "amsgrad" in settings or isinstance(settings.get("weight_decay"), int)
        if is_new and paddle.__version__.startswith("2."):
            continue  # stock does not take it yet
        results = []
        for stock in (False, True):
            model = network(d, **attr)
            params = model.parameters()
            params = [{"params": params[:2]}, {"params": params[2:], **group}] if group else params
            results.append(train(d, model, d.optimizer(params, kind, stock, lr=0.01, **settings)))
        assert relative_error(*results) < 2e-6, case


@pytest.mark.parametrize("how", ["scheduler", "set_lr", "set_lr_scheduler", "minimize"])
def test_ways_to_change_the_rate_and_to_step(d, paddle, how):
    results = []
    for stock in (False, True):
        model, schedule = network(d), paddle.optimizer.lr.ExponentialDecay(0.05, 0.7)
        lr = schedule if how in ("scheduler", "minimize") else 0.05
        optimizer = d.optimizer(model.parameters(), stock=stock, lr=lr)
        if how == "set_lr_scheduler":
            optimizer.set_lr_scheduler(schedule)

        def advance(optimizer=optimizer, schedule=schedule):
            schedule.step()
            if how == "set_lr":
                optimizer.set_lr(schedule())

        results.append(train(d, model, optimizer, advance, how == "minimize"))
    assert relative_error(*results) < 2e-6


def test_the_schedule_travels_in_the_state_dict(d, paddle):
    params = with_grads(d, [1])
    schedules = [paddle.optimizer.lr.ExponentialDecay(1.0, 0.5) for _ in range(2)]
    source, target = (d.optimizer(params, lr=schedule) for schedule in schedules)
    schedules[0].step()
    target.set_state_dict(source.state_dict())
    assert target.get_lr() == 0.5
    with pytest.raises(ValueError, match="LR_Scheduler"):
        target.set_state_dict(d.optimizer(params).state_dict())


def test_lr_ratio_and_tensor_settings(d):
    params = with_grads(d, [1], [1, 1])
    betas = (d.tensor([0.5]), d.tensor(0.5))
    d.optimizer(params, lr=1, betas=betas, eps=d.tensor(0.0), lr_ratio=lambda p: p.shape[0]).step()
    assert [values(d, p) for p in params] == [pytest.approx([-1]), pytest.approx([-2, -2])]


def test_decorate_sets_the_masters_after_construction(d, paddle, monkeypatch):
    for wanted in (False, True):
        (param,) = with_grads(d, array([1], "bfloat16"))
        optimizer = d.optimizer([param], multi_precision=not wanted)
        model = network(d)
        paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_weight=wanted)
        # On a CPU decorate returns early. This is what it does on a GPU.
        paddle.amp.auto_cast.__globals__["_set_multi_precision"](optimizer, wanted)
        optimizer.step()
        assert ("master" in d.state(optimizer, param)) == wanted


def test_sparse_gradients_step_as_dense_ones_with_stock_adam(d, paddle):
    """On a CPU, stock's sparse step is far from its own dense one, so it is no reference."""
    results = []
    for stock in (True, False):
        embedding = paddle.nn.Embedding(5, 2, sparse=not stock)
        embedding.weight.set_value(normal((5, 2)))
        clip = d.ts.ClipGradByGlobalNorm(1.0)
        optimizer = d.optimizer(
            [embedding.weight], "Adam", stock, lr=0.1, eps=1e-12, grad_clip=clip
        )
        scaler = d.scaler()
        for rows in ([1, 1, 3], [0], [3, 4, 3]):
            scaler.scale(embedding(paddle.to_tensor(rows)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        results.append([d.numpy(embedding.weight)])
    assert relative_error(*results) < 1e-5  # stock takes 1 - beta2 in float32
    embedding(paddle.to_tensor([1])).sum().backward()


def test_a_frozen_parameter_ignores_a_stale_gradient(d):
    params = with_grads(d, [INF], [1])
    params[0].stop_gradient = True
    d.scaler(init_scale=1.0).step(d.optimizer(params, "Adam", lr=1.0))
    assert [p.item() for p in params] == [0, pytest.approx(-1)]


def test_the_stock_scalers_flag_holds_for_one_step(d):
    params = with_grads(d, [1])
    optimizer = d.optimizer(params, "Adam", lr=1.0)
    optimizer._set_auxiliary_var("found_inf", d.tensor(np.array([True])))
    optimizer.step()
    assert (params[0].item(), optimizer._get_auxiliary_var("found_inf").item()) == (0, True)
    optimizer.step()
    assert params[0].item() == pytest.approx(-1)


@pytest.mark.parametrize("stock", [False, True])
def test_minimize_on_the_scaler(d, stock):
    param = d.parameter([0])
    optimizer = d.optimizer([param], "Adam", stock, lr=1.0)
    scaler = d.ts.GradScaler(init_loss_scaling=8.0, decr_every_n_nan_or_inf=2)
    for factor in (INF, INF, 1.0):
        scaled = scaler.scale(param.sum() * factor)
        scaled.backward()
        assert len(scaler.minimize(optimizer, scaled)) == 2
        scaler.update()  # harmless after minimize
        optimizer.clear_grad(False)
    assert (param.item(), scaler.get_scale()) == (pytest.approx(-1), 4)


def test_a_fixed_scale_needs_no_update_and_still_skips(d):
    params = with_grads(d, [INF])
    optimizer, scaler = d.optimizer(params), d.scaler(use_dynamic_loss_scaling=False)
    scaler.step(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert (optimizer.skipped_steps.item(), scaler.get_scale()) == (2, 65536)


def test_the_scalers_getters_and_setters(d):
    scaler = d.scaler()
    settings = {
        "init_loss_scaling": 8,
        "incr_ratio": 3,
        "decr_ratio": 0.25,
        "incr_every_n_steps": 1,
    }
    for name, value in (settings | {"decr_every_n_nan_or_inf": 2}).items():
        getattr(scaler, f"set_{name}")(value)
        assert getattr(scaler, f"get_{name}")() == value
    params = with_grads(d, [1])
    for grad, expected in ((1, 24), (INF, 24), (INF, 6)):
        d.set_grads(params, [[grad]])
        scaler.step(d.optimizer(params))
        scaler.update()
        assert scaler.get_scale() == scaler._scale[0].item() == expected
    assert scaler.is_enable() and scaler.is_use_dynamic_loss_scaling()


def test_refusals_give_their_reason(d, paddle):
    params = with_grads(d, [1])
    for settings, words in [
        ({"use_lowprecision_moment": True}, "moment_dtype"),
        ({"multi_precision": False, "master_weights": True}, "contradicts"),
    ]:
        with pytest.raises(ValueError, match=words):
            d.optimizer(params, **settings)
    own = type("OwnDecay", (paddle.regularizer.L1Decay,), {"__call__": print})
    with pytest.raises(ValueError, match="OwnDecay is refused"):
        d.optimizer(params, "Adam", weight_decay=own(0.1))
    with pytest.raises(ValueError, match="disagrees"):
        d.ts.GradScaler(decr_every_n_nan_or_inf=2, refill="growth")
    with pytest.raises(NotImplementedError, match="use_fusion_storage"):
        d.optimizer(params).use_fusion_storage()
    with pytest.warns(TwinstepWarning, match="'lr'"):
        d.ts.FusedAdam(parameters=[{"params": params, "lr": 1.0}])


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_to_static_model_trains(d, paddle, full_graph):
    results = []
    for model in (network(d), paddle.jit.to_static(network(d), full_graph=full_graph)):
        optimizer = d.optimizer(model.parameters(), grad_clip=d.ts.ClipGradByGlobalNorm(0.5))
        results.append(train(d, model, optimizer))
    assert relative_error(*results) < 1e-6


@pytest.fixture
def static(paddle):
    paddle.enable_static()
    yield paddle.static
    paddle.disable_static()


def test_a_static_program_clips_with_our_operator(d, paddle, static):
    need_paddle(d, (3, 0), "static programs are not PIR")
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        zeros = paddle.nn.initializer.Constant(0)
        weights = [paddle.create_parameter([2], "float32", default_initializer=zeros) for _ in "ab"]
        x = static.data("x", [2, 2])
        loss = (weights[0] * x[0]).sum() + (weights[1] * x[1]).sum()
        paddle.optimizer.SGD(1.0, grad_clip=d.ts.ClipGradByGlobalNorm(1.0)).minimize(loss)
    names = [op.name() for op in main.global_block().ops]
    assert any("twinstep_declared_clip" in name for name in names)
    assert not any("norm" in name or "sqrt" in name for name in names)
    executor = static.Executor(paddle.CPUPlace())
    executor.run(startup)
    for _ in range(2):  # stock's squares would overflow
        found = executor.run(main, {"x": array([[3e19, 0], [0, 4e19]])}, weights)
    np.testing.assert_allclose(found, [[-1.2, 0], [0, -1.6]], rtol=1e-6)


def test_a_step_inside_to_static_raises(d, paddle):
    need_paddle(d, (3, 0), "to_static loses a closure's variables")
    params = with_grads(d, [1])
    optimizer = d.optimizer(params)

    def step(x):
        optimizer.step()
        return x + 1

    with pytest.raises(NotImplementedError, match="outside to_static"):
        paddle.jit.to_static(step, full_graph=True)(d.tensor(1.0))
    assert_same_bits(d.numpy(params[0]), array([0]))
