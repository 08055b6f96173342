"""`python -m twinstep bench`: times contenders in turn, so that noise hits them alike."""

import argparse
import gc
import json
import math
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

import twinstep
from twinstep.core.threads import share_of_cpus
from twinstep.tools import contenders, drivers, fp8_contenders, reference
from twinstep.tools.contenders import TASKS, Contender
from twinstep.tools.drivers import Driver
from twinstep.tools.memory import watch_memory

Shapes = list[tuple[int, ...]]
FLOOR = "memory floor (32 bytes)"


def _gpt2(width: int = 768, layers: int = 12) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    block = norm * 2
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *block * layers, *norm]


SHAPES: dict[str, Shapes] = {"gpt2": _gpt2(), "lora": [(8, 768)] * 288, "tiny": [(256,)] * 1000}


@dataclass
class Result:
    name: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    times_ours: float  # its median over that of the table's first row
    share_of_floor: float | None = None
    peak_mb: float | None = None  # beyond weights and gradients
    error: float | None = None  # how far its result is from the first row's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--framework", choices=drivers.FRAMEWORKS, help="default: all installed")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, "fp8"], default=["step"])
    parser.add_argument("--threads", type=_positive, default=share_of_cpus())
    parser.add_argument("--rounds", type=_positive, help="default: 11 for gpt2 and fp8, else 101")
    parser.add_argument("--ranks", type=_positive, help="time data-parallel training in torch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them (needs matplotlib)")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _progress(text: str) -> None:
    end = "\r" if sys.stderr.isatty() else "\n"
    print(text.ljust(78 if sys.stderr.isatty() else 0), end=end, file=sys.stderr, flush=True)


class _Run:
    """One contender with its tensors. Weights start at 0, so that they show the updates."""

    def __init__(
        self, contender: Contender, shapes: Shapes, noise: np.ndarray, threads: int
    ) -> None:
        self.contender, self._threads = contender, contender.threads or threads
        d, dtype = contender.driver, contender.dtype
        source = d.tensor(
            reference.narrow(noise * (contenders.SCALE if contender.scaled else 1), dtype)
        )
        self._noise = source
        self.params = [d.parameter(np.zeros(shape, reference.DTYPES[dtype])) for shape in shapes]
        d.set_grads(self.params, [np.zeros(shape, reference.DTYPES[dtype]) for shape in shapes])
        self._refills = []
        for param in self.params:
            flat, size, period = param.grad.view([-1]), d.fw.numel(param), len(noise)
            for start in range(0, size, period):
                count = min(period, size - start)
                self._refills.append(
                    (d.fw.view(flat, start, [count]), d.fw.view(source, 0, [count]))
                )
        peak = watch_memory(d)
        self._step = contender.make(d, self.params)
        for _ in range(2):
            self.time()
        self.peak_mb = peak()

    def time(self) -> float:
        """Writes fresh gradients, as a backward pass would, and times one step."""
        d = self.contender.driver
        for target, source in self._refills:
            d.fw.assign(target, source)
        twinstep.set_num_threads(self._threads)
        return _seconds(d, self._step)

    def outcome(self, task: str) -> np.ndarray:
        d = self.contender.driver
        tensors = [p.grad if task == "clip" else p for p in (self.params[1], self.params[-1])]
        return np.concatenate([reference.widen(d.numpy(t)).ravel() for t in tensors])


def _seconds(d: Driver, step: contenders.Step) -> float:
    d.synchronize()
    start = time.perf_counter()
    step()
    d.synchronize()
    return time.perf_counter() - start


def _race(
    label: str, names: list[str], timers: list[Callable[[], float]], rounds: int
) -> list[Result]:
    samples = np.zeros((len(timers), rounds))
    order = np.random.default_rng(0)
    for turn in range(rounds):
        if turn % max(1, rounds // 4) == 0:
            _progress(f"{label}: round {turn + 1} of {rounds}")
        for index in order.permutation(len(timers)):
            samples[index, turn] = timers[index]() * 1e3
    low, median, high = np.percentile(samples, [25, 50, 75], axis=1).tolist()
    return [
        Result(n, median[i], (low[i], high[i]), median[i] / median[0]) for i, n in enumerate(names)
    ]


def _error(outcome: np.ndarray, first: np.ndarray) -> float:
    return float(np.linalg.norm(outcome - first) / np.linalg.norm(first))


def _table(task: str, shape: str, chosen: list[Driver], threads: int, rounds: int) -> list[Result]:
    shapes = SHAPES[shape]
    noise = np.random.default_rng(0).normal(0, 0.01, 1 << 20).astype(np.float32)
    runs = []
    for d in chosen[:1] if task == "16-bit" else chosen:
        for contender in TASKS[task](d):
            _progress(f"{task}, {shape}: preparing {contender.name}")
            runs.append(_Run(contender, shapes, noise, threads))
    outcomes = [run.outcome(task) for run in runs]
    floor = contenders.memory_floor(chosen[0], sum(map(math.prod, shapes)), threads)
    timers = [*(run.time for run in runs), lambda: _seconds(chosen[0], floor)]
    names = [*(run.contender.name for run in runs), FLOOR]
    results = _race(f"{task}, {shape}", names, timers, rounds)
    for result, run, outcome in zip(results, runs, outcomes, strict=False):
        result.peak_mb = run.peak_mb
        result.error = _error(outcome, outcomes[0])
        if run.contender.moved:
            result.share_of_floor = (
                results[-1].median_ms * run.contender.moved / 32 / result.median_ms
            )
    return results


def _fp8_table(title: str, chosen: list[Driver], threads: int, rounds: int) -> list[Result]:
    twinstep.set_num_threads(threads)
    entrants = [entrant for d in chosen for entrant in fp8_contenders.TABLES[title](d)]

    def seconds(entrant: fp8_contenders.Entrant) -> float:
        entrant.prepare()
        return _seconds(entrant.driver, entrant.step)

    for entrant in entrants * 2:
        seconds(entrant)
    results = _race(
        title, [e.name for e in entrants], [partial(seconds, e) for e in entrants], rounds
    )
    outcomes = [entrant.outcome() for entrant in entrants]
    for result, outcome in zip(results, outcomes, strict=True):
        result.error = _error(outcome, outcomes[0])
    return results


def _print(title: str, results: list[Result]) -> None:
    _progress("") if sys.stderr.isatty() else None
    width = max(len(result.name) for result in results)
    print(f"\n{title}\n{'':{width}}  median ms      quartiles  / first  of floor  peak MB    error")
    for r in results:
        cells = (
            f"{r.median_ms:9.2f}",
            f"{r.quartiles_ms[0]:.2f}-{r.quartiles_ms[1]:.2f}".rjust(14),
            f"{r.times_ours:7.2f}x",
            f"{r.share_of_floor:9.0%}" if r.share_of_floor else " " * 9,
            f"{r.peak_mb:8.0f}" if r.peak_mb is not None else " " * 8,
            f"{r.error:8.0e}" if r.error is not None else "",
        )
        print(f"{r.name:{width}} ", *cells, flush=True)


def _plot(tables: dict[str, list[Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(results) + 2 for results in tables.values()]
    figure = Figure(figsize=(8, 0.27 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, results) in zip(panels, tables.items(), strict=True):
        colours = [
            "C0" if r.name.startswith("twinstep") else "0.8" if r.name == FLOOR else "0.5"
            for r in results
        ]
        bars = axes.barh([r.name for r in results], [r.median_ms for r in results], color=colours)
        axes.bar_label(bars, [f" {r.median_ms:.3g} ms" for r in results])
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
    figure.savefig(path)


def _hardware(d: Driver) -> str:
    if d.device != "cpu":
        return d.gpu_names()[0]
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{models[0] if models else platform.machine()}, {twinstep.instruction_set()}"


def main(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        import matplotlib  # noqa: F401 (fail now, and not after the run)
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            print(f"There is no folder {path.parent} for {path.name}.", file=sys.stderr)
            return 1
    if arguments.ranks:
        if arguments.device != "cpu" or arguments.framework == "paddle" or arguments.plot:
            print("--ranks runs torch on the CPU, and has no plot.", file=sys.stderr)
            return 1
        from twinstep.tools import bench_ranks  # it imports torch

        return bench_ranks.main(
            arguments.ranks, arguments.threads, arguments.rounds or 21, arguments.json
        )
    names = [arguments.framework] if arguments.framework else drivers.installed()
    chosen = [drivers.driver(name, arguments.device) for name in names]
    chosen = [d for d in chosen if d.device == "cpu" or d.gpu_names()]
    if not chosen:
        print(f"No installed framework has a {arguments.device} device.", file=sys.stderr)
        return 1
    for d in chosen:
        if d.name == "torch":
            d.lib.set_num_threads(arguments.threads)
    versions = ", ".join(f"{d.name} {d.lib.__version__}" for d in chosen)
    setting = f"{_hardware(chosen[0])}, {arguments.threads} threads; {versions}"
    print(setting)

    tables = {}
    for task in arguments.tasks:
        if task == "fp8":
            for title in fp8_contenders.TABLES:
                tables[title] = _fp8_table(title, chosen, arguments.threads, arguments.rounds or 11)
                _print(title, tables[title])
            continue
        for shape in arguments.shapes:
            rounds = arguments.rounds or (11 if shape == "gpt2" else 101)
            elements = sum(map(math.prod, SHAPES[shape]))
            title = (
                f"{task}: {shape}, {len(SHAPES[shape])} tensors, {elements / 1e6:.3g}M parameters"
            )
            tables[title] = _table(task, shape, chosen, arguments.threads, rounds)
            _print(title, tables[title])
            gc.collect()
    if arguments.json:
        rows = {title: list(map(asdict, results)) for title, results in tables.items()}
        arguments.json.write_text(json.dumps({"setting": setting, "tables": rows}, indent=1))
    if arguments.plot:
        _plot(tables, arguments.plot)
    # The stock norms are themselves off by up to 2e-2 on GPT-2's embedding.
    wrong = [r.name for results in tables.values() for r in results if not (r.error or 0) < 5e-2]
    if wrong:
        print(f"These did not compute what the first row did: {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0
