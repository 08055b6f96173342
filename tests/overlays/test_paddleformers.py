"""The PaddleFormers Trainer, beside its stock AdamW."""

import shutil

import numpy as np
import pytest

from helpers import assert_same_bits
from released import SAMPLES
from trainer_ranks import launched_tests

paddleformers = pytest.importorskip("paddleformers", reason="`make trainers-test` installs it")

import paddle  # noqa: E402

import formers_runs as runs  # noqa: E402
import twinstep.paddle as ts  # noqa: E402
from paddle_trainer_runs import STEPS, as_on_gpus, assert_close  # noqa: E402
from twinstep.trainers.paddleformers import fuse  # noqa: E402

FLEX, UNIFIED, SHARDING_IO = runs.FORMATS
NARROW = {"build": runs.narrow, "kind": runs.Overflowing, "fp16_opt_level": "O2"}

test_on_two_ranks = launched_tests("paddle", 2, "trainer_ranks.formers_cases")


@pytest.fixture(autouse=True)
def _as_on_gpus():
    with as_on_gpus():
        yield


@pytest.mark.parametrize("amp", [{}, runs.MASTER_GRAD], ids=["plain", "amp_master_grad"])
@pytest.mark.parametrize("layout", [*runs.FORMATS, None])
def test_it_follows_stock_and_resumes_from_either_ones_checkpoint(tmp_path, layout, amp):
    runs.Run.check_beside_stock(tmp_path, layout, gradient_accumulation_steps=2, **amp)


@pytest.mark.parametrize(
    ("dtype", "master_grad"), [("bf16", True), ("fp16", True), ("fp16", False)]
)
@pytest.mark.parametrize("layout", runs.FORMATS)
def test_16_bit_weights_skip_an_overflow_and_resume_exactly(tmp_path, layout, dtype, master_grad):
    settings = {dtype: True, "amp_master_grad": master_grad, "scale_loss": 64.0, **NARROW}
    run = runs.Run.check_resumes(
        tmp_path, {"moment_dtype": "bfloat16", "seed": 3}, layout, **settings
    )
    weights, held, skipped, scale = run.state()
    assert np.isfinite(weights).all() and (skipped, scale) == (1, 32 if dtype == "fp16" else 0)
    assert all(state["step"] == STEPS - 1 and "master" in state for state in held)
    rates = run.logged("learning_rate")
    assert (rates[0] == rates[1]) == (dtype == "fp16")  # only a scaler holds the schedule


@pytest.mark.parametrize(
    ("masters", "layout", "works"),
    [
        ("remainder", FLEX, True),
        ("remainder", UNIFIED, False),
        ("remainder", SHARDING_IO, False),
        ("stochastic", FLEX, True),
        ("stochastic", UNIFIED, False),
        ("stochastic", SHARDING_IO, True),
        (False, UNIFIED, True),
    ],
)
def test_compact_masters_resume_exactly_or_are_refused_first(tmp_path, masters, layout, works):
    arguments, settings = (tmp_path, {"master_weights": masters}, layout), runs.MASTER_GRAD | NARROW
    if works:
        runs.Run.check_resumes(*arguments, **settings)
    else:
        with pytest.raises(NotImplementedError, match=f"'{masters}' under {layout}"):
            runs.Run(*arguments, **settings).train()
        assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize("layout", runs.FORMATS)
def test_step_counts_stay_exact_once_the_powers_have_underflowed(tmp_path, layout):
    runs.Run.check_resumes(tmp_path, {}, layout, adam_beta1=1e-20, adam_beta2=1e-20)


def test_the_version_1_file_of_step_counts_loads(tmp_path):
    settings = {"adam_beta1": 1e-20, "adam_beta2": 1e-20}
    unbroken = runs.Run(tmp_path / "unbroken", {"seed": 3}, **settings).train()
    shutil.copy(SAMPLES / "paddleformers-v1.pdstate", f"{unbroken.checkpoint}/twinstep.pdstate")
    resumed = runs.Run(tmp_path / "resumed", {}, **settings).train(unbroken)
    assert_same_bits(resumed.state(), unbroken.state())
    assert "seed=3" in repr(resumed.optimizer)


def test_without_a_limit_the_norm_is_logged_and_a_bad_step_skipped(tmp_path):
    run = runs.Run(tmp_path, {}, kind=runs.Overflowing, max_grad_norm=0).train()
    assert np.isfinite(run.logged("global_norm")).tolist() == [True, False, True, True, True]
    assert run.logged("skipped_steps") == [0, 1, 1, 1, 1]
    assert np.isfinite(run.weights()).all()


def test_the_trainers_groups_are_kept(tmp_path):
    def trained(options):
        run = runs.Run(tmp_path, options, max_grad_norm=0)
        first, *others = run.model.parameters()
        groups = [
            {"params": [first], "weight_decay": 0.0, "learning_rate": 0.5},
            {"params": others},
        ]
        run.trainer.set_optimizer_grouped_parameters(groups)
        return run.train()

    assert_close(trained({}), trained(None))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", runs.FORMATS)
def test_an_optimizer_that_is_passed_in_resumes_exactly(tmp_path, layout, fused):
    def trained(name, resume=None):
        run = runs.Run(tmp_path / name, None, layout)
        schedule = run.trainer.lr_scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 9)
        run.trainer.optimizer = ts.FusedAdamW(schedule, parameters=run.model.parameters())
        if fused:
            fuse(run.trainer)
        return run.train(resume)

    unbroken = trained("unbroken")
    assert_same_bits(trained("resumed", unbroken).state(), unbroken.state())


@pytest.mark.parametrize("layout", runs.FORMATS)
@pytest.mark.parametrize("combined", [False, True])
def test_guards_and_combined_optimizers_resume_exactly_or_are_refused(tmp_path, layout, combined):
    def trained(name, resume=None):
        run = runs.Run(tmp_path / name, None, layout)
        schedule = run.trainer.lr_scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 9)
        first, *others = run.model.parameters()
        guards = {
            "grad_clip": ts.ClipGradByAdaptiveNorm(0.1, ratio=1.0, warmup_steps=1),
            "skip_spikes": ts.SpikeRule(window=4),
        }
        members = [
            paddle.optimizer.Lamb(schedule, parameters=[first]),
            ts.FusedAdamW(schedule, parameters=others),
        ]
        run.trainer.optimizer = (
            ts.CombinedOptimizer(members, **guards)
            if combined
            else ts.FusedAdamW(schedule, parameters=[first, *others], **guards)
        )
        fuse(run.trainer)
        return run.train(resume)

    if combined and layout != SHARDING_IO:
        with pytest.raises(NotImplementedError, match="only in the format sharding_io"):
            trained("refused")
        assert not list(tmp_path.glob("*/checkpoint*"))
    else:
        unbroken = trained("unbroken")
        assert_same_bits(trained("resumed", unbroken).weights(), unbroken.weights())


def test_a_scaler_of_the_users_and_a_second_fuse(tmp_path):
    scaler = ts.GradScaler(init_loss_scaling=8.0, hysteresis=2)
    run = runs.Run(tmp_path, {"scaler": scaler, "seed": 3}, fp16=True, **NARROW)
    assert fuse(run.trainer, moment_dtype="bfloat16") is scaler
    assert run.train().trainer.scaler is scaler and scaler.get_scale() == 8
    assert "seed=3" in repr(run.optimizer) and "'bfloat16'" in repr(run.optimizer)


def test_what_fuse_refuses(tmp_path, monkeypatch):
    class OwnWay(runs.Trainer):
        def create_optimizer_and_scheduler(self, num_training_steps):
            schedule = self.create_scheduler(num_training_steps)
            self.optimizer = ts.FusedAdamW(schedule, parameters=self.model.parameters())

    with pytest.raises(TypeError, match=r"takes a paddleformers\..*Trainer"):
        fuse(1)
    with pytest.raises(TypeError, match="got beta1=, which is not an option"):
        runs.Run(tmp_path, {"beta1": 0.5})
    with pytest.raises(ValueError, match="needs fp16=True"):
        runs.Run(tmp_path, {"scaler": ts.GradScaler()})
    with pytest.raises(NotImplementedError, match="cannot serve tensorwise_offload_optimizer"):
        runs.Run(tmp_path, {}, tensorwise_offload_optimizer=True)
    with pytest.raises(TypeError, match=r"needs one of twinstep's optimizers.*AdamWMini"):
        runs.Run(tmp_path, {}, optim="adamw_mini").train()
    with pytest.raises(ValueError, match="no effect, because OwnWay builds"):
        runs.Run(tmp_path, {"seed": 3}, kind=OwnWay).train()
    trainer = runs.Run(tmp_path).trainer
    trainer.optimizer = paddle.optimizer.AdamW(parameters=trainer.model.parameters())
    with pytest.raises(TypeError, match="needs one of twinstep's optimizers"):
        fuse(trainer)
    monkeypatch.delattr(runs.Trainer, "_load_flex_checkpoint")
    with pytest.raises(NotImplementedError, match="Trainer has no _load_flex_checkpoint"):
        fuse(trainer)
    monkeypatch.setattr(paddleformers, "__version__", "0.4.1")
    with pytest.raises(NotImplementedError, match=r"needs paddleformers 1\.2 or later"):
        fuse(trainer)
