"""`skip_spikes`, the reports by name, and the saving of every guard."""

import copy

import numpy as np
import pytest

from emulated_gpu import EmulatedGpu
from helpers import INF, NAN, array, assert_same_bits, get_driver, load_state, snapshot, with_grads
from runs import Run
from twinstep.tools.drivers import FRAMEWORKS


def skips(d, norms, **rule):
    """The indices of the steps that are skipped."""
    params = with_grads(d, [0.0])
    optimizer, found = d.optimizer(params, skip_spikes=d.ts.SpikeRule(**rule)), []
    for index, norm in enumerate(norms):
        d.fw.assign(params[0].grad, d.tensor([norm]))
        optimizer.step()
        found += [index] * optimizer.step_skipped.item()
    return found


def usual(count, seed=0):
    return np.random.default_rng(seed).normal(1, 0.05, count).tolist()


def test_it_starts_once_half_of_the_window_is_filled(d):
    assert skips(d, [*usual(7), 50], window=16) == []
    assert skips(d, [*usual(8), 50], window=16) == [8]


def test_the_threshold_is_the_mean_and_sigmas_sample_deviations(cpu):
    norms = array(usual(40)).astype(np.float64)
    threshold = norms[-16:].mean() + 4 * norms[-16:].std(ddof=1)
    for factor, expected in ((1 - 1e-6, []), (1 + 1e-6, [40])):
        assert skips(cpu, [*norms, threshold * factor], window=16, sigmas=4.0) == expected


def test_steady_and_zero_norms_make_no_spikes(cpu):
    assert skips(cpu, [1.0] * 20 + [1.05] + [0.0] * 40 + [1.0], window=16) == []


def test_a_huge_spike_hides_no_later_one_and_a_burst_is_skipped_whole(cpu):
    norms = [*usual(128), 1e9, *usual(5, 1), 5, *usual(128, 2), *[100] * 8]
    assert skips(cpu, norms) == [128, 134, *range(263, 271)]


@pytest.mark.parametrize(("rise", "most"), [(2, 4), (10, 10), (1e6, 45)])
def test_a_lasting_rise_stops_training_only_for_a_while(cpu, rise, most):
    found = skips(cpu, [*usual(128), *(rise * norm for norm in usual(200, 1))])
    assert found == list(range(128, 128 + len(found))) and 1 <= len(found) <= most


def test_a_spike_changes_nothing_is_counted_apart_and_keeps_the_scale(d):
    params = with_grads(d, array([0, 0], "bfloat16"))
    optimizer = d.optimizer(params, grad_clip=0.1, skip_spikes=d.ts.SpikeRule(4))
    scaler, log = d.scaler(init_scale=8.0), []
    for size in (1, 1, 1, 1, 100, INF, 1):
        before = snapshot(d, optimizer, params)
        d.set_grads(params, [array([size * scaler.get_scale(), 0], "bfloat16")])
        scaler.step(optimizer)
        if size == 100:
            assert_same_bits(snapshot(d, optimizer, params), before)
            assert optimizer.grad_norm.item() == 100 and not optimizer.nonfinite_parameters()
            flags = scaler._found_inf_per_device(optimizer) if d.name == "torch" else None
            assert not (scaler._found_inf if flags is None else sum(flags.values())).item()
        scaler.update()
        reports = optimizer.step_skipped, optimizer.skipped_steps, optimizer.skipped_spikes
        log.append((*(report.item() for report in reports), scaler.get_scale()))
    assert log[3:] == [(False, 0, 0, 8), (True, 1, 1, 8), (True, 2, 1, 4), (False, 2, 1, 4)]


def test_a_replayed_graph_skips_spikes(cpu):
    params = with_grads(cpu, [1.0])
    optimizer = cpu.optimizer(
        params, "SGD", lr=1.0, capturable=True, skip_spikes=cpu.ts.SpikeRule(4)
    )
    with EmulatedGpu(seed=1) as gpu:
        optimizer.step()
        gpu.launches()
        with gpu.capture(cpu.fw) as replay:
            optimizer.step()
        assert [each.kernel for each in gpu.launches()] == ["upload", "measure", "decide", "update"]
        for size in (1, 1, 50, 1):
            cpu.fw.assign(params[0].grad, cpu.tensor([size]))
            replay()
    assert (params[0].item(), optimizer.skipped_spikes.item()) == (-4, 1)


def test_bad_rules_are_refused(cpu):
    params, rule = with_grads(cpu, [1.0]), cpu.ts.SpikeRule()
    for make, words in [
        (lambda: cpu.ts.SpikeRule(window=1), "window"),
        (lambda: cpu.ts.SpikeRule(sigmas=0), "sigmas"),
        (lambda: cpu.optimizer(params, skip_spikes=True), "must be a SpikeRule"),
        (lambda: cpu.optimizer(params, skip_spikes=rule, skip_nonfinite=False), "skip_spikes"),
        (lambda: cpu.optimizer([{"params": params, "skip_spikes": rule}]), "whole optimizer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            make()


def test_the_reports_by_name(d):
    run = Run(d)
    assert run.optimizer.named_grad_norms(run.model) == {}
    run.train([1])
    norms = {name: norm.item() for name, norm in run.optimizer.named_grad_norms(run.model).items()}
    assert list(norms) == list(run.params)
    assert_same_bits(array(list(norms.values())), d.numpy(run.optimizer.grad_norms()))
    assert (norms["out.bias"], norms["norm.bias"]) == (INF, 0)
    assert run.optimizer.nonfinite_names(run.model) == ["out.bias"]
    assert run.optimizer.nonfinite_names(run.model.embed) == ["parameter 8"]
    run.params["embed.weight"].grad[0, 0] = NAN
    run.optimizer.step()
    assert run.optimizer.nonfinite_names(run.model) == ["embed.weight", "out.bias"]
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        run.optimizer.named_grad_norms(Run(d).model)


# Saving.


def through_state_dict(first, second, folder):
    d = first.d
    d.lib.save(first.optimizer.state_dict(), str(folder / "state"))
    load_state(second.optimizer, d.lib.load(str(folder / "state")))
    for name, tensor in first.tensors.items():
        d.fw.assign(second.tensors[name].detach(), tensor.detach())
    second.scaler.load_state_dict(first.scaler.state_dict())


def through_file(first, second, folder):
    first.save(folder / "file")
    second.load(folder / "file")


@pytest.mark.parametrize("stop", [0, 3, 11])
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Distributed", "Combined"])
@pytest.mark.parametrize("way", [through_state_dict, through_file])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(cpu, tmp_path, way, kind, stop):
    (name,) = set(FRAMEWORKS) - {cpu.name}
    other = get_driver(name) if way is through_file else cpu
    first, second = Run(cpu, kind=kind, guarded=True), Run(other, 1, kind=kind, guarded=True)
    way(first.train(range(stop)), second.train(range(5)), tmp_path)
    unbroken = Run(other, kind=kind, guarded=True).train(range(20))
    assert unbroken.optimizer.skipped_spikes.item() == 2
    assert_same_bits(second.train(range(stop, 20)).everything(), unbroken.everything())
    assert second.optimizer.skipped_spikes.item() == 2


@pytest.mark.parametrize("kind", ["AdamW", "Combined"])
def test_a_copy_has_the_guards_state(torch_cpu, kind):
    first = Run(torch_cpu, kind=kind, guarded=True).train(range(11))
    second = copy.deepcopy(first, {id(torch_cpu): torch_cpu})
    assert_same_bits(*(run.train(range(11, 20)).everything() for run in (first, second)))


@pytest.mark.parametrize("way", [through_state_dict, through_file])
def test_guards_can_be_added_and_dropped_at_a_checkpoint(cpu, tmp_path, way):
    plain, guarded = Run(cpu).train(range(9)), Run(cpu, guarded=True).train(range(9))
    assert guarded.optimizer.skipped_spikes.item() == 1
    way(guarded, dropped := Run(cpu), tmp_path)
    assert dropped.train([14]).optimizer.skipped_spikes.item() == 1
    way(plain, guarded, tmp_path)
    assert guarded.train([14]).optimizer.skipped_spikes.item() == 0  # Its window is empty again.


def test_a_shorter_window_keeps_the_latest_norms(cpu):
    params = with_grads(cpu, [1.0])
    long, short = (cpu.optimizer(params, skip_spikes=cpu.ts.SpikeRule(n)) for n in (64, 4))
    for norm in (90, 80, 70, 1, 1, 1, 1, 5):
        cpu.set_grads(params, [[norm]])
        load_state(short, long.state_dict())
        long.step()
    short.step()
    assert (long.step_skipped.item(), short.step_skipped.item()) == (False, True)
