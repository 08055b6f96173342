"""The step in a static program, on gradients that are fed: its bits, its files and its skips."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    INF,
    array,
    assert_same_bits,
    relative_error,
)
from static_programs import (
    SHAPES,
    Static,
    advance,
    cosine,
    first_weight,
    gradients,
    train,
)
from twinstep.tools import reference

SAMPLE = Path(__file__).parents[1] / "samples" / "static-v1"


def own_settings(paddle):
    def give(params):
        params[0].optimize_attr = {"learning_rate": 0.3}
        params[1].regularizer = paddle.regularizer.L1Decay(0.1)
        params[2].need_clip = False

    return give


def half(grad):
    return grad * 0.5


def custom_clip(paddle, function):
    class Custom(paddle.nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return [(p, function(g)) for p, g in pairs]

        _pir_clip = _dygraph_clip

    return Custom(1.0)


RECIPES = {
    "adamw": lambda p, ts, w: ts.FusedAdamW(0.01, parameters=w, grad_clip=1.0),
    "adamw, scheduled by layer": lambda p, ts, w: ts.FusedAdamW(
        cosine(p),
        parameters=w,
        grad_clip=p.nn.ClipGradByGlobalNorm(1.0),
        lr_ratio=lambda param: 0.7,
        apply_decay_param_fun=lambda name: name != "p1",
    ),
    "amsgrad": lambda p, ts, w: ts.FusedAdam(
        0.01, 0.8, 0.5, parameters=w, weight_decay=0.1, amsgrad=True, skip_nonfinite=True
    ),
    "beta of 1 in float32": lambda p, ts, w: ts.FusedAdam(
        0.01, beta2=1 - 1e-8, parameters=w, grad_clip=1.0
    ),
    "sgd": lambda p, ts, w: ts.FusedSGD(cosine(p), w, 0.1, ts.ClipGradByNorm(0.5)),
    "momentum": lambda p, ts, w: ts.FusedMomentum(0.1, 0.8, w, True, 0.1, 1.0, rescale_grad=0.5),
    "lion": lambda p, ts, w: ts.FusedLion(0.01, parameters=w, grad_clip=1.0),
    "groups": lambda p, ts, w: ts.FusedAdamW(
        0.01,
        parameters=[{"params": w[:1], "beta1": 0.5, "grad_clip": 0.1}, {"params": w[1:]}],
        grad_clip=1.0,
    ),
    "a clip by value": lambda p, ts, w: ts.FusedAdamW(
        0.01, parameters=w, grad_clip=custom_clip(p, lambda g: g.clip(-0.05, 0.05))
    ),
    "a custom clip": lambda p, ts, w: ts.FusedMomentum(0.1, 0.9, w, grad_clip=custom_clip(p, half)),
    "guards": lambda p, ts, w: ts.FusedAdamW(
        0.01,
        parameters=w,
        grad_clip=ts.ClipGradByAdaptiveNorm(warmup_steps=1),
        skip_spikes=ts.SpikeRule(window=2, sigmas=0.5),
    ),
    "8 bits": lambda p, ts, w: ts.FusedAdamW(
        0.01, parameters=w, grad_clip=1.0, moment_dtype="int8", seed=3
    ),
    "remainder": lambda p, ts, w: ts.FusedAdamW(
        0.01, parameters=w, grad_clip=1.0, master_weights="remainder", moment_dtype="bfloat16"
    ),
    "stochastic": lambda p, ts, w: ts.FusedSGD(0.1, w, grad_clip=1.0, master_weights="stochastic"),
}
CASES = [(name, "float32") for name in RECIPES if name not in ("remainder", "stochastic")]
CASES += [(name, "bfloat16") for name in ("adamw", "momentum", "remainder", "stochastic")]
CASES += [("adamw", "float16"), ("adamw, scheduled by layer", "float64")]


def recipe(d, name):
    return lambda params: RECIPES[name](d.lib, d.ts, params)


@pytest.mark.filterwarnings("ignore::twinstep.SkippedStepWarning")
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_it_has_the_bits_of_the_dynamic_step(d, paddle, name, dtype):
    program = Static(d, recipe(d, name), dtype, attributes=own_settings(paddle))
    params = [d.parameter(first_weight(i, shape, dtype)) for i, shape in enumerate(SHAPES)]
    for i, param in enumerate(params):
        param.name = f"p{i}"
    own_settings(paddle)(params)
    dynamic, static = recipe(d, name)(params), program.optimizer
    for step in range(8):
        grads = gradients(step, dtype)
        if step == 2:
            grads[1][7] = array(INF, dtype)
        d.set_grads(params, grads)
        dynamic.step()
        found = program.step(
            grads, lambda: [static.grad_norm, static.grad_norms(), static.step_skipped]
        )
        expected = dynamic.grad_norm, dynamic.grad_norms(), dynamic.step_skipped
        assert_same_bits(found, list(map(d.numpy, expected)))
        assert found[2] or step != 2
        assert_same_bits(program.weights(), list(map(d.numpy, params)))
        advance(dynamic), advance(static)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.25), (0.0, 0.99999), (0.9, 0.9999997)])
def test_the_count_of_steps_stays_exact_in_stocks_powers(anywhere, betas):
    """The powers of the second pair underflow."""
    d, shapes = anywhere, [(64,)]
    program = Static(d, lambda w: d.ts.FusedAdam(0.01, *betas, parameters=w), shapes=shapes)
    params = [d.parameter(first_weight(0, shapes[0]))]
    dynamic, grads = d.ts.FusedAdam(0.01, *betas, parameters=params), gradients(0, shapes=shapes)
    d.set_grads(params, grads)
    with program.running():
        for _ in range(150):
            program.executor.run(program.main, {"g0": grads[0]})
    for _ in range(150):
        dynamic.step()
    assert_same_bits(program.weights(), [d.numpy(params[0])])


def test_it_follows_the_specification(anywhere):
    program = Static(anywhere, recipe(anywhere, "adamw"))
    clip = reference.Clip(1.0)
    params = [
        reference.Parameter(first_weight(i, shape), lr=0.01, decay=0.01, clip=clip)
        for i, shape in enumerate(SHAPES)
    ]
    specification = reference.Optimizer(params)
    for step in range(3):
        specification.step(gradients(step))
    assert_same_bits(train(program, range(3)), [param.weight for param in params])


@pytest.mark.parametrize(("name", "dtype"), CASES[1:2] + CASES[9:14] + [("remainder", "bfloat16")])
def test_a_saved_program_resumes_with_the_same_bits(d, tmp_path, name, dtype):
    first, second = (Static(d, recipe(d, name), dtype) for _ in range(2))
    train(first, range(4), dtype)
    first.save(tmp_path / "model")
    second.load(tmp_path / "model")
    for _ in range(4):
        advance(second.optimizer)
    assert_same_bits(train(second, range(4, 8), dtype), train(first, range(4, 8), dtype))


def sample_recipe(d):
    clip, rule = d.ts.ClipGradByAdaptiveNorm(warmup_steps=1), d.ts.SpikeRule(window=8)
    options = {"grad_clip": clip, "skip_spikes": rule, "moment_dtype": "int8"}
    return Static(d, lambda w: d.ts.FusedAdamW(0.01, parameters=w, **options), shapes=[(3, 5)])


def test_version_1_of_our_own_variables_loads(d):
    """The sample was saved after the first three of these steps."""
    unbroken, loaded = sample_recipe(d), sample_recipe(d)
    loaded.load(SAMPLE)
    for step in range(6):
        for program in (unbroken, loaded)[: 1 + (step > 2)]:
            program.step(gradients(step, shapes=[(3, 5)]))
    assert_same_bits(loaded.weights(), unbroken.weights())


def test_a_file_does_not_bring_the_settings_of_a_guard(d, tmp_path):
    def program(sigmas):
        rule = d.ts.SpikeRule(window=4, sigmas=sigmas)
        return Static(d, lambda w: d.ts.FusedSGD(0.1, w, skip_spikes=rule))

    strict, lenient = program(3.0), program(1e6)
    train(strict, range(4))
    strict.save(tmp_path / "model")
    lenient.load(tmp_path / "model")
    spike = [10 * grad for grad in gradients(0)]
    for each, skips in ((strict, 1), (lenient, 0)):
        counts = each.step(spike, lambda o=each.optimizer: [o.skipped_steps, o.skipped_spikes])
        assert counts == [skips, skips]


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD", "Momentum"])
def test_it_shares_files_with_stock(d, paddle, tmp_path, kind, is_scheduled):
    def program(is_ours):
        make = getattr(d.ts, f"Fused{kind}") if is_ours else getattr(paddle.optimizer, kind)
        rate, clip = cosine(paddle) if is_scheduled else 0.01, paddle.nn.ClipGradByGlobalNorm(1.0)
        return Static(d, lambda w: make(rate, parameters=w, weight_decay=0.1, grad_clip=clip))

    stock, ours, back = program(False), program(True), program(False)
    train(stock, range(3))
    stock.save(tmp_path / "stock")
    ours.load(tmp_path / "stock")
    with ours.running() as static:  # which demands stock's dtypes and shapes too
        static.set_program_state(ours.main, static.load_program_state(str(tmp_path / "stock")))
    for each, steps in ((ours, 3), (back, 5)):
        for _ in range(steps):
            advance(each.optimizer)
    train(ours, range(3, 5))
    ours.save(tmp_path / "ours")
    back.load(tmp_path / "ours")
    for ending in ("pdparams", "pdopt"):
        files = [pickle.loads((tmp_path / f"{n}.{ending}").read_bytes()) for n in ("stock", "ours")]
        found = [{key: value.dtype for key, value in file.items()} for file in files]
        assert found[0] == found[1]
    for found, expected in zip(train(back, [5]), train(stock, range(3, 6)), strict=True):
        assert relative_error(found.ravel(), expected.ravel()) < 1e-5


def test_a_rate_that_is_written_into_stocks_variable_holds(d, paddle):
    program = Static(d, lambda w: d.ts.FusedSGD(0.1, w))
    program.tensor("learning_rate_0").set(array([0]), paddle.CPUPlace())
    before = program.weights()
    assert_same_bits(train(program, [0]), before)


def test_a_schedule_that_is_not_finite_is_refused_before_any_write(d, paddle):
    schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda epoch: np.nan if epoch else 1.0)
    program = Static(d, lambda w: d.ts.FusedSGD(schedule, w))
    before = train(program, [0])
    with pytest.raises(ValueError, match="the learning rate"):
        train(program, [1])
    assert_same_bits(program.weights(), before)


def test_state_of_another_dtype_is_refused_before_any_write(d, paddle, capfd):
    program = Static(d, recipe(d, "momentum"))
    program.tensor("p0_velocity_0").set(np.zeros(SHAPES[0], np.uint16), paddle.CPUPlace())
    before = program.weights()
    with pytest.raises((OSError, RuntimeError)):
        train(program, [0])
    assert "loaded with another dtype" in capfd.readouterr().err
    assert_same_bits(program.weights(), before)


def test_the_user_hears_of_skipped_steps(anywhere, capfd):
    program = Static(anywhere, recipe(anywhere, "adamw"))
    del program.optimizer  # as in `FusedAdamW().minimize(loss)`
    gc.collect()
    for step in range(6):
        grads = gradients(step)
        grads[0][0, 0] = np.nan if step else 0
        program.step(grads)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("twinstep")]
    assert [line.split(" was")[0][-6:] for line in lines] == ["step 2", "step 5"]
    assert "not finite (p0). So far 4 of 5 steps" in lines[1]


@pytest.mark.filterwarnings("ignore::twinstep.SkippedStepWarning")
@pytest.mark.parametrize("name", ["adamw", "momentum", "a custom clip"])
def test_loss_scaling_skips_the_whole_step(d, paddle, capfd, name):
    def append(optimizer, params, grads):
        with paddle.amp.auto_cast(dtype="float16"):  # or the scaler would turn itself off
            pass
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0)
        loss = sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))
        scaler.minimize(paddle.static.amp.decorate(optimizer), scaler.scale(loss))

    program, plain = Static(d, recipe(d, name), append=append), Static(d, recipe(d, name))
    for step in range(4):
        grads = gradients(step)
        if step == 1:
            grads[1][0] = 1e36  # which overflows only when it is scaled
        else:
            plain.step(grads)
        assert program.step(grads, lambda: [program.optimizer.step_skipped]) == [step == 1]
        assert_same_bits(program.weights(), plain.weights())
    assert np.array(program.tensor("loss_scaling_0")).tolist() == [512]
    assert "memcpy" not in str(program.main)
    assert "twinstep" not in capfd.readouterr().err
