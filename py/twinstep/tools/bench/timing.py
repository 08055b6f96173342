"""Times one step after emptying the caches, and several contenders in turn."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinstep.tools.bench.contenders import Step
from twinstep.tools.drivers import Driver

# More than the cache of any GPU holds, and more than any GPU's clock counts in a millisecond.
_GPU_CACHE_BYTES, _GPU_CYCLES_PER_MS = 1 << 28, 3_000_000


@dataclass(frozen=True)
class Options:
    """What the command line says about every table."""

    threads: int
    rounds: int | None = None  # if not each table's own number
    warm: bool = False
    without: Sequence[str] = ()  # parts of the names of contenders to leave out


class Sample(NamedTuple):
    """The times of one round, in ms."""

    wall: float
    device: float | None = None
    host: float | None = None
    step: float | None = None  # the optimizer's part of a whole iteration


@dataclass
class Result:
    """One row of a table. Its times are medians."""

    name: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    framework: str | None = None  # None for a memory floor
    times_ours: float = 1.0  # its median over that of the first row in its framework
    device_ms: float | None = None
    host_ms: float | None = None
    step_ms: float | None = None
    share_of_iteration: float | None = None
    each_tensor_us: float | None = None
    share_of_floor: float | None = None  # by the device's time, where that is known
    peak_mb: float | None = None
    device_bytes: float | None = None  # held for each parameter, with its weight and gradient
    host_bytes: float | None = None  # beside a GPU's
    error: float | None = None  # how far its result is from ours
    tolerance: float = 5e-2  # the stock norms are off by up to 2e-2 on GPT-2's embedding


class Table(NamedTuple):
    task: str
    subject: str  # the shapes or the model
    results: list[Result]

    @property
    def title(self) -> str:
        return f"{self.task}: {self.subject}"


def progress(text: str) -> None:
    end = "\r" if sys.stderr.isatty() else "\n"
    print(text.ljust(78 if sys.stderr.isatty() else 0), end=end, file=sys.stderr, flush=True)


def notify(text: str) -> None:
    """Unlike progress, this stays on the screen."""
    print(text.ljust(78 if sys.stderr.isatty() else 0), file=sys.stderr, flush=True)


def _host_cache_bytes() -> int:
    """Twice the largest cache, within limits. A large one is shared with other programs."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(file.read_text().strip().rstrip("K")) << 10 for file in files), default=0)
    return min(max(2 * largest, 1 << 26), 1 << 27)


@cache
def _cache_sweep(d: Driver, on_gpu: bool) -> Step:
    """Rewrites a large tensor on the framework's own threads, as a backward pass would."""
    size, place = (_GPU_CACHE_BYTES, d.place()) if on_gpu else (_host_cache_bytes(), d.fw.host)
    tensor = d.fw.full(size // 4, 1, "float32", place)
    return partial(getattr(tensor, "mul_" if d.name == "torch" else "scale_"), -1.0)


def has_events(d: Driver) -> bool:
    return d.name == "torch" and d.device != "cpu"


def record_event(d: Driver) -> Any:
    event = d.lib.cuda.Event(enable_timing=True)
    event.record()
    return event


def time_step(d: Driver, step: Step, prepare: Step = lambda: None, warm: bool = False) -> Sample:
    """`prepare` runs before each step, and is not timed."""
    on_gpu = d.device != "cpu"

    def get_ready() -> None:
        prepare()
        if on_gpu and not warm:
            _cache_sweep(d, True)()
        d.synchronize()

    get_ready()
    if not warm:
        _cache_sweep(d, False)()
    start = time.perf_counter()
    step()
    returned = time.perf_counter()
    if not on_gpu:
        return Sample((returned - start) * 1e3)
    d.synchronize()
    wall, host = (time.perf_counter() - start) * 1e3, (returned - start) * 1e3
    if not has_events(d):
        return Sample(wall, host=host)

    # The GPU is kept busy until the host has queued a second step, so it runs that without gaps.
    get_ready()
    d.lib.cuda._sleep(int((host + 0.2) * _GPU_CYCLES_PER_MS))
    before = record_event(d)
    step()
    after = record_event(d)
    after.synchronize()
    return Sample(wall, before.elapsed_time(after), host)


def _summary(name: str, samples: list[Sample]) -> Result:
    low, median, high = np.percentile([s.wall for s in samples], [25, 50, 75]).tolist()
    _, device, host, step = (
        None if column[0] is None else float(np.median(column))
        for column in zip(*samples, strict=True)
    )
    return Result(name, median, (low, high), device_ms=device, host_ms=host, step_ms=step)


def race(
    label: str, timers: Sequence[tuple[str, Callable[[], Sample]]], rounds: int
) -> list[Result]:
    """The named timers take turns in a shuffled order, so that noise hits them alike."""
    samples: list[list[Sample]] = [[] for _ in timers]
    order = np.random.default_rng(0)
    for turn in range(rounds):
        if turn % max(1, rounds // 4) == 0:
            progress(f"{label}: round {turn + 1} of {rounds}")
        for index in order.permutation(len(timers)):
            samples[index].append(timers[index][1]())
    return [_summary(name, taken) for (name, _), taken in zip(timers, samples, strict=True)]


def relate_to_ours(results: list[Result]) -> list[Result]:
    for result in results:
        ours = next(r for r in results if result.framework in (None, r.framework))
        result.times_ours = result.median_ms / ours.median_ms
    return results


def relative_error(outcome: np.ndarray, ours: np.ndarray) -> float:
    return float(np.linalg.norm(outcome - ours) / np.linalg.norm(ours))
