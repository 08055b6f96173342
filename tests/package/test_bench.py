"""`python -m twinstep bench`. No test here depends on how long anything takes."""

import json
import math
import sys
from dataclasses import replace

import pytest

from helpers import get_driver
from twinstep import __main__ as command_line
from twinstep.core.patch import serving
from twinstep.tools.bench import (
    contenders,
    ema,
    in_backward,
    iterations,
    models,
    muon,
    peers,
    report,
    scaling,
    shapes,
    sparse,
    steps,
    tasks,
    timing,
)

SMALL_MODELS = [
    models.Gpt2(2, 8, rank=2, width=64, depth=1, vocabulary=50),
    models.Gpt2(2, 8, width=64, depth=1, vocabulary=50),
    models.ResNet50(2, pixels=32, stages=((4, 1), (8, 2))),
]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on small tensors. Returns its status, and each table's rows by name."""
    monkeypatch.setitem(shapes.SHAPES, "tiny", [(100, 70), (9000,), (5,)])
    monkeypatch.setattr(iterations, "MODELS", dict.fromkeys(("cpu", "cuda"), SMALL_MODELS))
    monkeypatch.setattr(timing, "_host_cache_bytes", lambda: 1 << 16)
    monkeypatch.setattr(peers, "PEERS", [])
    torch, path = get_driver("torch").lib, tmp_path / "bench.json"
    threads = torch.get_num_threads()

    def run(*arguments):
        usual = "bench", "--shapes", "tiny", "--rounds", 2, "--threads", 1, "--json", path
        monkeypatch.setattr(sys, "argv", ["twinstep", *map(str, (*usual, *arguments))])
        status = command_line.main()
        tables = json.loads(path.read_text())["tables"]
        return status, [{row["name"]: row for row in rows} for rows in tables.values()]

    yield run
    torch.set_num_threads(threads)
    timing._cache_sweep.cache_clear()


def test_the_benchmark_runs_every_task(bench, paddle_cpu, tmp_path):
    status, tables = bench("--tasks", *tasks.TASKS, "--plot", tmp_path / "bench.png")
    assert status == 0
    tables = dict(zip([task for task in tasks.TASKS if task != "offload"], tables, strict=True))
    for task, rule, moved in (
        ("step", "AdamW", 32),
        ("sgd", "SGD", 16),
        ("momentum", "Momentum", 24),
    ):
        stock = {"torch fused=True recipe", f"Paddle {rule} with its clip"}
        assert {*stock, f"memory floor ({moved} bytes)"} < set(tables[task])
    assert tables["step"]["twinstep.paddle"]["times_ours"] == 1
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_a_gpu_gets_device_host_and_replayed_times(bench):
    get_driver("torch", "cuda")
    options = "--device", "cuda", "--framework", "torch"
    status, (step, *_) = bench(*options, "--tasks", "step", "16-bit", "offload", "iterations")
    assert status == 0
    for name in ("twinstep.torch", "twinstep.torch, replayed", "torch fused=True recipe"):
        assert step[name]["device_ms"] and step[name]["host_ms"]


def test_the_benchmark_notices_a_contender_that_does_nothing(bench, monkeypatch, capsys):
    monkeypatch.setattr(contenders, "torch_tuned", lambda d, params, rule: lambda: None)
    assert bench("--framework", "torch")[0] == 1
    assert "did not compute what the first row did: torch hand-tuned" in capsys.readouterr().err
    assert bench("--framework", "torch", "--without", "tuned")[0] == 0


def test_a_peer_joins_if_it_is_installed_and_is_named_if_it_fails(bench, monkeypatch, capsys):
    works = peers.Peer("torch.optim", "AdamW", (contenders.ADAMW,), runs_on_cpu=True)
    others = replace(works, kind="Broken"), replace(works, module="not_installed.optim")
    monkeypatch.setattr(peers, "PEERS", [works, *others])
    status, (table,) = bench("--framework", "torch")
    assert status == 0
    assert [name for name in table if "after a clip" in name] == ["torch AdamW after a clip"]
    errors = capsys.readouterr().err
    assert "left out torch Broken" in errors and "not_installed" not in errors


@pytest.mark.parametrize(("warm", "expected"), [(False, ["sweep"]), (True, [])])
def test_the_caches_are_emptied_just_before_a_step(monkeypatch, torch_cpu, warm, expected):
    calls = []
    monkeypatch.setattr(timing, "_cache_sweep", lambda *_: lambda: calls.append("sweep"))
    timing.time_step(torch_cpu, lambda: calls.append("step"), lambda: calls.append("fill"), warm)
    assert calls == ["fill", *expected, "step"]


def test_shapes_that_crowd_the_memory_run_one_by_one_or_not_at_all(bench, monkeypatch, capsys):
    _, (together,) = bench("--framework", "torch")
    monkeypatch.setattr(steps, "free_bytes", lambda d: 400_000)
    status, (apart,) = bench("--framework", "torch")
    assert status == 0 and list(apart) == list(together)
    assert "one by one" in capsys.readouterr().err
    monkeypatch.setattr(steps, "free_bytes", lambda d: 1000)
    assert bench("--framework", "torch") == (1, [])


def test_the_scaling_tables_leave_out_what_would_not_fit(bench, paddle_cpu, monkeypatch, capsys):
    monkeypatch.setattr(scaling, "COUNTS", [[(16,)] * 3])
    monkeypatch.setattr(scaling, "SIZES", [[(1000, 1000)], [(10**13,)]])
    assert bench("--tasks", "scaling")[0] == 0
    output, progress = capsys.readouterr()
    assert output.count("3 tensors") == 4 and output.count("M parameters") == 1
    assert "left out 10000000M parameters" in progress


def test_the_hosts_time_is_split_into_a_fixed_part_and_a_slope(bench, monkeypatch):
    monkeypatch.setattr(scaling, "MANY", [(16,)] * 5)
    monkeypatch.setattr(steps.Run, "time", lambda run: timing.Sample(2 + len(run._params) / 4))
    _, tables = bench("--tasks", "host", "--framework", "torch")
    rows = [row for table in tables for row in table.values()]
    assert [(row["median_ms"], row["each_tensor_us"]) for row in rows] == [(2.25, 250)] * 8


def test_the_host_tables_time_stocks_step_without_and_with_the_patch(
    bench, cpu, monkeypatch, capsys
):
    monkeypatch.setattr(scaling, "MANY", [(16,)] * 5)
    real, is_served = steps.Run.time, {}

    def time(run):
        sample = real(run)
        optimizer = getattr(run._step, "__self__", run)
        is_served[run.contender.name] = serving.KEY in vars(optimizer)
        return sample

    monkeypatch.setattr(steps.Run, "time", time)
    status, (table, _) = bench("--tasks", "host", "--framework", cpu.name)
    *_, stock, patched = table
    assert status == 0 and patched == f"{stock}, under patch()"
    assert [name for name in table if is_served[name]] == [patched]
    errors = capsys.readouterr().err
    assert "twinstep: replaced" in errors and "twinstep: left" not in errors


def test_whole_iterations_train_each_model_as_stock_does(bench, cpu):
    status, tables = bench("--tasks", "iterations", "--framework", cpu.name)
    assert status == 0 and len(tables) == 3
    for row in (row for table in tables for row in table.values()):
        assert 0 < row["share_of_iteration"] < 1


def test_averages_and_muon_agree_with_their_peers(bench, paddle_cpu, monkeypatch):
    monkeypatch.setattr(ema, "MODELS", ["tiny"])
    monkeypatch.setitem(muon.MODELS, "cpu", [(16, 2)])
    status, (averages, steps) = bench("--tasks", "ema", "muon")
    assert status == 0 and averages["twinstep.paddle"]["share_of_floor"]
    assert "torch _foreach_lerp_" in averages and "torch.optim.Muon" in steps


def test_sparse_steps_agree_with_stocks(bench, paddle_cpu, monkeypatch):
    monkeypatch.setattr(sparse, "_HEIGHT", 1000)
    status, (plain, clipped, lazy) = bench("--tasks", "sparse")
    assert status == 0 and plain["torch, stock"]["error"] < 1e-5
    assert clipped["paddle, stock"]["error"] < 1e-3 and lazy["twinstep.paddle"]["error"] == 0


def test_the_step_in_backward_agrees_with_the_ordinary_one(bench, paddle_cpu, monkeypatch):
    monkeypatch.setattr(in_backward, "MODEL", models.Gpt2(1, 4, width=64, depth=1, vocabulary=32))
    status, (wide, narrow) = bench("--tasks", "in-backward")
    assert status == 0 and wide["twinstep.paddle, ordinary step"]["error"] == 0
    assert narrow["twinstep.torch, ordinary step"]["error"] == 0


def test_the_shapes_have_the_models_published_sizes():
    sizes = {"gpt2": 124_439_808, "resnet50": 25_557_032, "llama": 1_235_814_400}
    assert {name: shapes.count_elements(shapes.SHAPES[name]) for name in sizes} == sizes


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (models.ResNet50(1), shapes.resnet50()),
        (models.Gpt2(1, 8, width=64, depth=2), shapes.gpt2(64, 2)),
    ],
    ids=["resnet50", "gpt2"],
)
def test_the_models_train_those_shapes(torch_cpu, model, expected):
    model.build(layers := models.Layers(torch_cpu))
    assert sorted(p.numel() for p in layers.trained) == sorted(map(math.prod, expected))


def test_markdown_puts_shapes_side_by_side():
    def table(subject, ms):
        ours = timing.Result("twinstep.torch", ms, (0, 0), "torch", share_of_floor=1 / ms)
        stock = timing.Result("stock", 6.0, (0, 0), "torch")
        return timing.Table("step", subject, [ours, stock, timing.Result("floor", 1.0, (0, 0))])

    assert report.side_by_side([table("a", 2.0), table("b", 4.0)]).splitlines() == [
        "| step: wall ms | a | b |",
        "|---|---|---|",
        "| twinstep.torch | **2.00** (50%) | **4.00** (25%) |",
        "| stock | 6.00 (3.0x) | 6.00 (1.5x) |",
        "| floor | 1.00 | 1.00 |",
    ]
