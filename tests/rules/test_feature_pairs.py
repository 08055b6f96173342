"""Walks all pairs of features. Each works, unless docs/api.md lists it as refused."""

import importlib
import re

import numpy as np
import pytest

from emulated_gpu import EmulatedGpu
from helpers import (
    INF,
    ROOT,
    assert_same_bits,
    get_driver,
    load_state,
    normal,
    optimizer_of,
    snapshot,
    stock_scalers,
    with_grads,
)
from runs import Run
from twinstep.tools.check.scenario import MATRICES, MIXED, Scenario, first_difference
from twinstep.tools.drivers import FRAMEWORKS

# Each column is a class, and the keywords that it adds in a framework.
COLUMNS = {
    "Adam": lambda d: {"kind": "AdamW"},
    "SGD": lambda d: {"kind": "SGD"},
    "Momentum": lambda d: {"kind": "Momentum"},
    "Lion": lambda d: {"kind": "Lion"},
    "Muon": lambda d: {"kind": "Muon"},
    "`capturable`": lambda d: {"kind": "Adam", "capturable": True},
    "`CombinedOptimizer`": lambda d: {"kind": "AdamW", "combined": True},
    "`sharding`": lambda d: {"kind": "Momentum", "sharding": d.ts.Sharding()},
}


GRAD = normal((5, 10))


def exceptions():
    """The pairs that the page lists as refused. Each of its rows begins with one of ROWS."""
    text = (ROOT / "docs" / "api.md").read_text().partition("## What works together")[2]
    lines = re.search(r"(?:^\|.*\n)+", text, re.MULTILINE)[0].splitlines()[2:]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        (next((row for row in ROWS if told.startswith(row)), told), column)
        for column, told in cells
    }


def table():
    refused = exceptions()
    return [(r, c, "refused" if (r, c) in refused else "yes") for r in ROWS for c in COLUMNS]


def resumed(d, column, save_and_load, other=None, **options):
    """Stops after 7 steps and goes on, perhaps in the other framework, as if it had not."""
    other = other or d
    first, second = Run(d, **column(d), **options), Run(other, 1, **column(other), **options)
    save_and_load(first.train(range(7)), second)
    unbroken = Run(other, **column(other), **options).train(range(12))
    assert_same_bits(second.train(range(7, 12)).everything(), unbroken.everything())


def state_format(**options):
    def check(d, column, folder):
        own = column(d)
        kind = own.pop("kind")
        scenario = Scenario(8, MATRICES if kind == "Muon" else MIXED, kind, **options)
        if not own:
            assert first_difference(scenario.play(d), scenario.expected()) is None
        runs = Run(d, **column(d), **options), Run(d, kind=scenario.kind, **options)
        weights = [[d.numpy(p) for p in run.train(range(8)).params.values()] for run in runs]
        assert_same_bits(*weights)

    return check


def offload(d, column, folder):
    with EmulatedGpu(seed=1) as gpu, gpu.offloading(d.fw):
        runs = [Run(d, **column(d), offload_state=on).train(range(5)) for on in (True, False)]
        assert gpu.settings.pinned_pieces
        assert_same_bits(*(run.everything() for run in runs))
        del runs


def assert_steps_alike(d, column, clipped, expected, clip):
    results = []
    for params, own_clip in ((clipped, clip), (expected, None)):
        (optimizer := optimizer_of(d, params, **column(d), grad_clip=own_clip)).step()
        results.append(snapshot(d, optimizer, params))
    assert_same_bits(*results)


def own_norms(d, column, folder):
    clipped, expected = with_grads(d, [[3, 4]], [[0.25]]), with_grads(d, [[1.5, 2]], [[0.25]])
    assert_steps_alike(d, column, clipped, expected, d.ts.ClipGradByNorm(2.5))


def adaptive_clip(d, column, folder):
    """After one step of warm-up, it cuts a fourfold gradient back to the first."""
    clip = d.ts.ClipGradByAdaptiveNorm(8.0, ratio=1.0, warmup_steps=1)
    guarded_run(d, column, [1, 4], [1, 1], grad_clip=clip)


def spikes(d, column, folder):
    guarded_run(d, column, [1, 1, 64, 1], [1, 1, 1], skip_spikes=d.ts.SpikeRule(window=4))


def guarded_run(d, column, given, as_if, **guard):
    weights = []
    for sizes, options in ((given, guard), (as_if, {})):
        params = with_grads(d, [[0, 0]])
        optimizer = optimizer_of(d, params, **column(d), **options)
        for size in sizes:
            d.set_grads(params, [[[3 * size, 4 * size]]])
            optimizer.step()
        weights.append(snapshot(d, optimizer, params))
    assert_same_bits(*weights)


def another_clip(d, column, folder):
    clip = (
        d.lib.nn.ClipGradByValue(0.125)
        if d.name == "paddle"
        else lambda params: d.lib.nn.utils.clip_grad_value_(params, 0.125)
    )
    assert_steps_alike(
        d, column, with_grads(d, GRAD), with_grads(d, GRAD.clip(-0.125, 0.125)), clip
    )


def stock_scaler(d, column, folder):
    scaled, expected = with_grads(d, GRAD * 256), with_grads(d, GRAD)
    optimizer = optimizer_of(d, scaled, **column(d))
    with stock_scalers(d) as make_scaler:
        (scaler := make_scaler()).scale(d.tensor(1.0))
        scaler.step(optimizer)
        scaler.update()
        d.set_grads(scaled, [GRAD * np.float32(INF)])
        scaler.step(optimizer)
    optimizer_of(d, expected, **column(d)).step()
    assert_same_bits(d.numpy(scaled[0]), d.numpy(expected[0]))


def capture(d, column, folder):
    runs = [Run(d, **column(d) | {"capturable": True}) for _ in range(2)]
    with EmulatedGpu(seed=1) as gpu:
        for run in runs:
            run.train([4]).give(grads := [d.fw.copy(p) for p in run.params.values()])
            run.scaler.step(run.optimizer)
            run.scaler.update()
        grads = [[d.tensor(normal(tuple(g.shape), 5, 9, d.fw.dtype(g))) for g in grads]] * 2
        runs[0].give(grads[0])
        scaler, optimizer = runs[0].scaler, runs[0].optimizer
        gpu.capture_with_framework(d.fw, lambda: (scaler.step(optimizer), scaler.update()))()
        runs[1].give(grads[1])
        runs[1].scaler.step(runs[1].optimizer)
        runs[1].scaler.update()
    assert_same_bits(*(run.everything() for run in runs))


def weight_average(d, column, folder):
    run = Run(d, **column(d))
    ema = d.ts.WeightEMA(run.model, 0.0, optimizer=run.optimizer)
    for step in range(2):  # The second is skipped.
        run.train([step])
        ema.update()
    master = d.state(run.optimizer, run.model.half_.weight)["master"]
    average = d.numpy(ema.state_dict()["average"]["half_.weight"])
    assert_same_bits([average.ravel(), ema.updates], [master.ravel()[: average.size], 1])


def state_dicts(d, column, folder):
    def save_and_load(first, second):
        d.lib.save(first.optimizer.state_dict(), str(folder / "state"))
        for name, tensor in first.tensors.items():
            d.fw.assign(second.tensors[name].detach(), tensor.detach())
        load_state(second.optimizer, d.lib.load(str(folder / "state")))
        second.scaler.load_state_dict(first.scaler.state_dict())

    resumed(d, column, save_and_load, moment_dtype="bfloat16")


def checkpoint_files(d, column, folder):
    (other,) = set(FRAMEWORKS) - {d.name}

    def save_and_load(first, second):
        first.save(folder / "file")
        second.load(folder / "file")

    resumed(d, column, save_and_load, get_driver(other), master_weights="remainder")


def trainers(d, column, folder):
    if d.name == "paddle":
        return paddle_model(d, column)
    runs = importlib.import_module("trainer_runs")
    for name in ("accelerate", "transformers", "lightning", "fabric"):
        scheduled = name in runs.SCHEDULED
        actual = getattr(runs, f"with_{name}")(runs.Run(folder, options=column(d)))
        expected = runs.bare_loop(runs.Run(None, own_clip=True, options=column(d)), scheduled)
        assert_same_bits(actual.state(), expected.state())


def paddle_model(d, column):
    from twinstep.trainers.hapi import fuse

    x, results = normal((4, 3)), []
    for in_trainer in (True, False):
        layer = d.lib.nn.Linear(3, 3, d.lib.nn.initializer.Constant(0.5))
        optimizer = optimizer_of(d, layer.parameters(), **column(d), grad_clip=0.01)
        if in_trainer:
            model = d.lib.Model(layer)
            model.prepare(optimizer, d.lib.nn.MSELoss())
            fuse(model)
            model.train_batch([x], [x])
        else:
            d.lib.nn.MSELoss()(layer(d.tensor(x)), d.tensor(x)).backward()
            optimizer.step()
        results.append(d.numpy(layer.weight))
    assert_same_bits(*results)


ROWS = {
    "Our clip and scaler, with masters": state_format(),
    '`master_weights="remainder"`': state_format(master_weights="remainder"),
    '`master_weights="stochastic"`': state_format(master_weights="stochastic"),
    '`moment_dtype="bfloat16"`': state_format(moment_dtype="bfloat16"),
    '`moment_dtype="int8"`': state_format(moment_dtype="int8"),
    "`offload_state=True`": offload,
    "`ClipGradByNorm`": own_norms,
    "`ClipGradByAdaptiveNorm`": adaptive_clip,
    "`skip_spikes`": spikes,
    "Any other clip": another_clip,
    "The stock scaler": stock_scaler,
    "Graph capture": capture,
    "`WeightEMA`": weight_average,
    "State dicts": state_dicts,
    "Checkpoint files, across frameworks": checkpoint_files,
    "A trainer's `fuse`": trainers,
}


def test_every_exception_is_walked():
    assert exceptions() <= {cell[:2] for cell in table()}


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
@pytest.mark.parametrize(("row", "column", "verdict"), table())
def test_a_pair_works_or_is_refused_by_name(cpu, tmp_path, row, column, verdict):
    if verdict == "yes":
        return ROWS[row](cpu, COLUMNS[column], tmp_path)
    assert verdict == "refused"
    with pytest.raises(TypeError, match="sharded"):
        ROWS[row](cpu, COLUMNS[column], tmp_path)
