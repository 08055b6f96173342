"""Times contenders in turn, so that noise hits them alike."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import twinstep
from twinstep.tools import contenders, reference
from twinstep.tools.contenders import Contender
from twinstep.tools.drivers import Driver
from twinstep.tools.memory import watch_memory

Shapes = list[tuple[int, ...]]


def gpt2(width: int = 768, layers: int = 12) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    block = norm * 2
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *block * layers, *norm]


@dataclass
class Result:
    name: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    times_ours: float  # its median over that of the table's first row
    share_of_floor: float | None = None
    peak_mb: float | None = None  # beyond weights and gradients
    error: float | None = None  # how far its result is from the first row's


def progress(text: str) -> None:
    end = "\r" if sys.stderr.isatty() else "\n"
    print(text.ljust(78 if sys.stderr.isatty() else 0), end=end, file=sys.stderr, flush=True)


class Run:
    """One contender with its tensors. Weights start at 0, so that they show the updates."""

    def __init__(self, contender: Contender, shapes: Shapes, threads: int) -> None:
        noise = np.random.default_rng(0).normal(0, 0.01, 1 << 20).astype(np.float32)
        self.contender, self._threads = contender, contender.threads or threads
        d, dtype = contender.driver, contender.dtype
        source = d.tensor(
            reference.narrow(noise * (contenders.SCALE if contender.scaled else 1), dtype)
        )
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
        before = twinstep.instruction_set()
        twinstep.set_instruction_set(self.contender.instruction_set or before)
        try:
            return seconds(d, self._step)
        finally:
            twinstep.set_instruction_set(before)

    def outcome(self, task: str) -> np.ndarray:
        d = self.contender.driver
        tensors = [p.grad if task == "clip" else p for p in (self.params[1], self.params[-1])]
        return np.concatenate([reference.widen(d.numpy(t)).ravel() for t in tensors])


def seconds(d: Driver, step: contenders.Step) -> float:
    d.synchronize()
    start = time.perf_counter()
    step()
    d.synchronize()
    return time.perf_counter() - start


def race(
    label: str, names: list[str], timers: list[Callable[[], float]], rounds: int
) -> list[Result]:
    samples = np.zeros((len(timers), rounds))
    order = np.random.default_rng(0)
    for turn in range(rounds):
        if turn % max(1, rounds // 4) == 0:
            progress(f"{label}: round {turn + 1} of {rounds}")
        for index in order.permutation(len(timers)):
            samples[index, turn] = timers[index]() * 1e3
    low, median, high = np.percentile(samples, [25, 50, 75], axis=1).tolist()
    return [
        Result(n, median[i], (low[i], high[i]), median[i] / median[0]) for i, n in enumerate(names)
    ]
