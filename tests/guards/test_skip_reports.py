"""A skipped step is reported: at once, then at a falling rate, and in total at the end."""

import functools
import gc
import re
import warnings

import numpy as np
import pytest

import twinstep
from helpers import INF, NAN, run_python, with_grads

GRADIENTS = {".": 1, "X": INF, "N": NAN, "S": 1000}


def heard(d, pattern, scaler=None, make=None, clip=None, **options):
    """Returns the warnings of these steps. The first two of three parameters get each letter."""
    params = with_grads(d, [1], [1, 1], [1, 1, 1])
    optimizer = make(params) if make else d.optimizer(params, **options)
    if scaler is not None:
        scaler.scale(params[0].sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", twinstep.SkippedStepWarning)
        for letter in pattern + "..":  # A GPU's skips are heard of later.
            d.set_grads(params, [[GRADIENTS[letter]], [GRADIENTS[letter]] * 2, [1] * 3])
            if clip is not None:
                clip(params, 1.0)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
            d.numpy(params[0])
    return [str(w.message) for w in caught if w.category is twinstep.SkippedStepWarning]


def counts(messages):
    return [tuple(map(int, re.search(r"(\d+) of (\d+) steps", m).groups())) for m in messages]


def test_the_first_skip_is_named_and_later_ones_come_at_a_falling_rate(d):
    messages = heard(d, "..N" * 70, grad_clip=1.0)
    assert counts(messages) == [(1, 3), (4, 12), (16, 48), (64, 192)]
    assert re.search(r"step 3 .*not finite.*parameter 1.*shape \[2\].*33.3%", messages[0])


def test_a_spike_names_the_largest_gradient_and_is_no_warning(d, capsys):
    assert not heard(d, "....S", skip_spikes=d.ts.SpikeRule(window=4))
    assert re.search(r"step 5 .*spike.*largest.*parameter 1", capsys.readouterr().err)


def test_the_first_spike_is_told_after_an_overflow_too(d, capsys):
    assert len(heard(d, "N....S", skip_spikes=d.ts.SpikeRule(window=4))) == 1
    assert re.search(r"step 6 .*spike", capsys.readouterr().err)


@pytest.mark.parametrize("stock", [False, True], ids=["our optimizer", "stock"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("XXXXX..X" + "." * 20 + "XX", []),  # It falls to its level, grows, and falls back.
        ("XX" + "." * 15 + "N", [(3, 18)]),  # It has settled, and has not grown since.
        ("..N" * 6, [(5, 15)]),
        ("X" * 50, [(50, 50)]),
    ],
    ids=["finding its level", "a bad batch", "many bad batches", "no level at all"],
)
def test_a_loss_scale_is_silent_only_while_it_finds_its_level(cpu, pattern, expected, stock):
    scaler = cpu.scaler(init_scale=2.0**60, growth_interval=20)
    assert counts(heard(cpu, pattern, scaler, stock=stock)) == expected


def test_a_scale_that_has_settled_before_a_resume_excuses_nothing(cpu):
    heard(cpu, "...", earlier := cpu.scaler())
    (scaler := cpu.scaler()).load_state_dict(earlier.state_dict())
    assert counts(heard(cpu, "N", scaler)) == [(1, 1)]


def test_a_fixed_scale_excuses_nothing(paddle_cpu):
    scaler = paddle_cpu.ts.GradScaler(use_dynamic_loss_scaling=False)
    assert counts(heard(paddle_cpu, "X", scaler)) == [(1, 1)]


def test_a_combined_optimizer_warns_once_for_its_members(cpu):
    def make(params):
        members = [cpu.optimizer(params[:1]), cpu.optimizer(params[1:])]
        members[1].step = functools.partial(members[1].step)
        return cpu.ts.CombinedOptimizer(members)

    assert counts(heard(cpu, "." * 11 + "N", make=make)) == [(1, 12)]


def test_a_sharded_optimizer_warns(cpu):
    (param,) = params = [cpu.parameter(np.ones(2, np.float32))]
    optimizer = cpu.optimizer(params, grad_clip=1.0, sharding=cpu.ts.Sharding())
    (param * NAN).sum().backward()
    with pytest.warns(twinstep.SkippedStepWarning, match="parameter 0"):
        optimizer.step()


def test_a_patched_script_hears_of_its_skips(cpu):
    with twinstep.patch():
        (message,) = heard(cpu, "..N", clip=cpu.lib.nn.utils.clip_grad_norm_, stock=True)
    assert counts([message]) == [(1, 3)]


def test_torchs_named_parameters_are_named(torch_cpu):
    def make(params):
        return torch_cpu.ts.FusedSGD(zip(("a", "bias", "c"), params, strict=True), grad_clip=1.0)

    assert "that of bias, of shape [2]" in heard(torch_cpu, "N", make=make)[0]


@pytest.mark.parametrize(("pattern", "said"), [("N.N", "skipped 2 of 5 steps (40%)"), ("..", "")])
def test_an_optimizer_that_ends_gives_its_total(cpu, capsys, pattern, said):
    gc.collect()
    capsys.readouterr()
    heard(cpu, pattern, grad_clip=1.0)
    gc.collect()
    assert capsys.readouterr().err.strip() == (said and f"twinstep: an optimizer {said}")


def test_the_total_is_given_when_the_process_ends_even_without_warnings(torch_cpu):
    script = """
import torch, twinstep.torch as ts
weight = torch.zeros(1, requires_grad=True)
optimizer = ts.FusedSGD([weight], grad_clip=1.0)
for value in (1.0, torch.nan, 1.0, 1.0):
    weight.grad = torch.tensor([value])
    optimizer.step()
"""
    assert "skipped 1 of 4 steps (25%)" in run_python("-W", "ignore", "-c", script).stderr
