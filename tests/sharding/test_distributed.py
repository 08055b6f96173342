"""Real ranks on loopback. The cases that they run are in tests/ranks."""

import itertools
import json
import math
import re
import signal

import numpy as np
import pytest

from emulated_gpu import EmulatedGpu
from helpers import ROOT, assert_same_bits, get_driver, normal, once, run_python
from ranks.launch import assert_passed, cases_of, free_ports, launch
from runs import Run
from twinstep.core.framework.ranks import Alone
from twinstep.core.zero.span import Span
from twinstep.tools.drivers import FRAMEWORKS

SHARDED = "sharded+sharded_state"
JOBS = [
    *((framework, size, SHARDED) for framework in FRAMEWORKS for size in (2, 3)),
    ("torch", 4, SHARDED),
    ("paddle", 4, f"{SHARDED}+auto_parallel_grid"),
    *((framework, 3, "stages") for framework in FRAMEWORKS),
    *((framework, 2, "fp8") for framework in FRAMEWORKS),
    *(
        (framework, 2, "samples+disagreements+stock_code+files+resuming+averages")
        for framework in FRAMEWORKS
    ),
    ("torch", 4, "torch_engines+partial_engines+dtensor_features"),
    ("paddle", 2, "auto_parallel+auto_parallel_state+paddle_engines"),
]
COMPACT = {"master_weights": "remainder"}


def leave_checkpoint(framework, folder):
    (other,) = set(FRAMEWORKS) - {framework}
    Run(get_driver(other), **COMPACT).train(range(6)).save(folder / "given.safetensors")


def assert_checkpoint_continues(framework, folder):
    (other,) = set(FRAMEWORKS) - {framework}
    resumed = Run(get_driver(other), seed=2, **COMPACT).load(folder / "saved.safetensors")
    expected = Run(get_driver(other), **COMPACT).train(range(12)).everything()
    assert_same_bits(resumed.train(range(9, 12)).everything(), expected)


def modules_of(framework, size, module):
    """Jobs of one framework and size share their ranks, since each takes seconds to start.

    fleet's set-up lasts as long as the process, so its job has ranks of its own.
    """
    if "paddle_engines" in module:
        return module
    alike = [job[2] for job in JOBS if job[:2] == (framework, size)]
    return "+".join(each for each in alike if "paddle_engines" not in each)


def test_no_case_hides_another_of_the_same_name():
    for modules in itertools.starmap(modules_of, JOBS):
        assert len(cases_of(modules)) == sum(len(cases_of(each)) for each in modules.split("+"))


@pytest.mark.parametrize(
    ("framework", "size", "module", "case"),
    [(*spec, case) for spec in JOBS for case in cases_of(spec[2])],
)
def test_on_several_ranks(tmp_path_factory, framework, size, module, case):
    modules = modules_of(framework, size, module)

    def run(folder):
        leave_checkpoint(framework, folder)
        return launch(framework, size, modules, folder, timeout=480)

    folder, ranks = once(tmp_path_factory, f"{framework}-{size}-{modules}", run)
    assert_passed(ranks, case)
    if "checkpoints_cross" in case:
        assert_checkpoint_continues(framework, folder)


class OneProcess:
    rank, size = 0, 1

    def __init__(self, d, folder):
        self.d, self.folder = d, folder

    def gather(self, value):
        return [value]


@pytest.mark.parametrize("case", cases_of(SHARDED))
def test_in_one_process_without_a_group(d, tmp_path, case):
    if crosses := "checkpoints_cross" in case:
        leave_checkpoint(d.name, tmp_path)
    cases_of(SHARDED)[case](OneProcess(d, tmp_path))
    if crosses:
        assert_checkpoint_continues(d.name, tmp_path)


@pytest.mark.parametrize(
    ("shape", "order"), [((), None), ((5,), None), ((3, 1, 4), None), ((2, 3, 2, 2), (0, 2, 3, 1))]
)
def test_the_boxes_of_any_span_hold_its_elements_in_order(shape, order):
    axes = order or range(len(shape))
    index = np.arange(math.prod(shape)).reshape([shape[axis] for axis in axes])
    index = index.transpose(np.argsort(axes).astype(int))
    for begin, end in itertools.combinations_with_replacement(range(index.size + 1), 2):
        found = []
        for corner, sizes, start in Span(shape, order, begin, end).boxes():
            assert start == len(found)
            block = index[(*(slice(c, c + s) for c, s in zip(corner, sizes, strict=True)), ...)]
            found += block.transpose(axes).ravel().tolist()
        assert found == list(range(begin, end))


def test_a_sharded_step_can_be_captured(cpu):
    params = [cpu.parameter(normal(100)) for _ in range(2)]
    optimizers = [
        cpu.optimizer(
            [p], "Distributed", capturable=True, grad_clip=cpu.ts.ClipGradByGlobalNorm(0.5)
        )
        for p in params
    ]
    with EmulatedGpu(seed=1) as gpu:
        for optimizer, steps in zip(optimizers, (1, 3), strict=True):
            for _ in range(steps):
                cpu.set_grads(params, [normal(100, 1)] * 2)
                optimizer.step()
        with gpu.capture(cpu.fw) as replay:
            optimizers[0].step()
        replay()
        replay()
    assert_same_bits(*map(cpu.numpy, params))


def test_replicas_are_summed_while_no_other_collective_is_in_flight(cpu, monkeypatch):
    params, in_flight, seen = [cpu.parameter([1]) for _ in range(3)], [], []
    optimizer = cpu.optimizer(params, "Distributed", bucket_cap_mb=1e-9)

    def reduce_scatter(ranks, part, flat):
        cpu.fw.assign(part, flat)
        in_flight.append(part)
        return in_flight.pop

    monkeypatch.setattr(Alone, "reduce_scatter", reduce_scatter)
    optimizer.shards._reducer.replicas = replicas = Alone(cpu.fw)
    replicas.all_reduce = lambda tensor: seen.append(len(in_flight))
    sum(params).sum().backward()
    assert seen == [0, 0, 0]


def test_gradients_from_two_streams_are_refused(cpu, monkeypatch):
    params = [cpu.parameter([1]) for _ in range(2)]
    optimizer = cpu.optimizer(params, "Distributed")
    streams = iter([7, 8])
    monkeypatch.setattr(cpu.fw, "stream", lambda device: next(streams))
    (params[0] + params[1]).sum().backward()
    with pytest.raises(RuntimeError, match="several CUDA streams"):
        optimizer.step()
    assert [param.item() for param in params] == [1, 1]


def test_parameters_on_another_gpu_than_the_collectives_are_refused(cpu, monkeypatch):
    params = [cpu.parameter([1])]
    monkeypatch.setattr(cpu.fw, "is_gpu", lambda device: True)
    monkeypatch.setattr(Alone, "device", "another GPU")
    with pytest.raises(ValueError, match="set_device"):
        cpu.optimizer(params, "Distributed")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_killed_rank_gives_the_others_an_error(framework, tmp_path):
    (code, _, report), (killed, _, _) = launch(framework, 2, "killed", tmp_path, timeout=120)
    assert (code, killed) == (1, -signal.SIGKILL)
    assert "Error" in report["case_rank_1_dies_before_a_step"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_example_runs_under_its_launcher(framework, tmp_path):
    get_driver(framework)
    port = free_ports(1)[0]
    launcher = {
        "torch": f"torch.distributed.run --master-addr 127.0.0.1 --master-port {port}",
        "paddle": f"paddle.distributed.launch --master 127.0.0.1:{port} --host 127.0.0.1",
    }[framework]
    example = ROOT / "examples" / f"distributed_{framework}.py"
    arguments = *launcher.split(), "--nproc_per_node", 2, example
    result = run_python(
        "-m", *arguments, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path, timeout=180
    )
    output = result.stdout + "".join(log.read_text() for log in tmp_path.glob("log/workerlog.*"))
    assert float(re.search(r"loss ([\d.]+), gradient", output)[1]) < 0.05
    assert (tmp_path / "zero2.safetensors").exists()


def test_the_benchmark_finds_half_the_state_and_no_more_traffic(tmp_path):
    get_driver("torch")
    run_python("-m", "twinstep", "bench", "--ranks", 2, "--rounds", 1, "--json", tmp_path / "rows")
    ours, ddp, _ = json.loads((tmp_path / "rows").read_text()).values()
    assert ours["state_mb"] == pytest.approx(ddp["state_mb"] / 2, rel=0.05)
    assert ours["sent_mb"] == pytest.approx(ddp["sent_mb"], rel=0.05)
