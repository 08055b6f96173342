"""A table of optimizer steps on one set of shapes, with the memory floor as its last row."""

import gc
import math
import mmap
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

import twinstep
from twinstep import _core
from twinstep.core.memory.offload import Offload
from twinstep.tools import reference
from twinstep.tools.bench.contenders import SCALE, Contender, Rule, Step
from twinstep.tools.bench.memory import free_bytes, used_bytes, watch_memory
from twinstep.tools.bench.shapes import Shapes, count_elements
from twinstep.tools.bench.tasks import Task
from twinstep.tools.bench.timing import (
    Options,
    Result,
    Sample,
    notify,
    progress,
    race,
    relate_to_ours,
    relative_error,
    time_step,
)
from twinstep.tools.drivers import Driver, Tensor

# The floor of a larger model is timed on this many elements, and multiplied.
_MOST_FLOOR_ELEMENTS = 1 << 27


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.01, 1 << 20).astype(np.float32)


def _zeros(d: Driver, shape: tuple[int, ...], dtype: str) -> Tensor:
    tensor = d.fw.empty(shape, dtype, d.place())
    d.fw.clear(tensor)
    return tensor


class Run:
    """One contender with its tensors. Weights start at 0, so that they show the updates."""

    def __init__(self, contender: Contender, shapes: Shapes, options: Options) -> None:
        self.contender, self._options = contender, options
        d, dtype = contender.driver, contender.dtype
        source = d.tensor(reference.narrow(_noise() * (SCALE if contender.scaled else 1), dtype))
        before = used_bytes(d)
        self._params = [d.wrap(_zeros(d, shape, dtype)) for shape in shapes]
        self._refills = []
        for param, shape in zip(self._params, shapes, strict=True):
            d.set_grad(param, _zeros(d, shape, dtype))
            flat, size, period = param.grad.view([-1]), math.prod(shape), len(_noise())
            for start in range(0, size, period):
                count = min(period, size - start)
                self._refills.append(
                    (d.fw.view(flat, start, [count]), d.fw.view(source, 0, [count]))
                )
        peak = watch_memory(d)
        self._step = contender.make(d, self._params)
        self._prepare()
        self._step()
        if contender.replayed:
            with d.lib.cuda.graph(graph := d.lib.cuda.CUDAGraph()):
                self._step()
            self._captured, self._step = self._step, graph.replay  # the graph needs its tensors
        self._prepare()
        self._step()
        self.peak_mb = peak()
        held = zip(used_bytes(d), before, strict=True)
        self.bytes_each = [(now - then) / count_elements(shapes) for now, then in held]

    def _prepare(self) -> None:
        """Writes fresh gradients, as a backward pass would."""
        for target, source in self._refills:
            self.contender.driver.fw.assign(target, source)
        twinstep.set_num_threads(self.contender.threads or self._options.threads)

    def time(self) -> Sample:
        before = twinstep.instruction_set()
        twinstep.set_instruction_set(self.contender.instruction_set or before)
        try:
            return time_step(self.contender.driver, self._step, self._prepare, self._options.warm)
        finally:
            twinstep.set_instruction_set(before)

    def outcome(self, of_gradients: bool) -> np.ndarray:
        """Two of the tensors. The first is passed over, since it may be a huge embedding."""
        d, chosen = self.contender.driver, (*self._params[1:2], self._params[-1])
        arrays = (d.numpy(p.grad if of_gradients else p) for p in chosen)
        return np.concatenate([reference.widen(array).ravel() for array in arrays])


def start_runs(contenders: Iterable[Contender], shapes: Shapes, options: Options) -> list[Run]:
    """Each has taken two steps. A peer that cannot run here is named and left out."""
    runs = []
    for contender in contenders:
        if any(part in contender.name for part in options.without):
            continue
        progress(f"preparing {contender.name}")
        try:
            runs.append(Run(contender, shapes, options))
        except Exception as error:
            if not contender.is_peer:
                raise
            notify(f"left out {contender.name}, which raised {error!r:.200}")
    return runs


def _moving_bytes(d: Driver, rule: Rule, elements: int, threads: int) -> Step:
    """Moves the bytes of a step, as fast as a trivial loop or a device's copy does."""
    if d.device != "cpu":
        size = elements * rule.moved // 8
        source, target = (d.fw.full(size, 0.1, "float32", d.place()) for _ in range(2))
        return partial(d.fw.assign, target, source)
    # NumPy's own memory would get huge pages, where a framework's does not.
    arrays = [
        np.frombuffer(mmap.mmap(-1, 4 * elements + 4096, mmap.MAP_PRIVATE), np.uint8)
        for _ in range(2 + rule.arrays)
    ]
    for array in arrays:
        array.fill(1)
    addresses = [array.ctypes.data for array in arrays]

    def move(kept: object = arrays) -> None:  # The addresses alone would not keep them alive.
        _core.move_bytes_of_a_step(addresses, elements, threads)

    return move


def _crossing_bus(d: Driver, rule: Rule, elements: int) -> Step:
    """Copies half of those bytes from pinned memory, and then the other half to it."""
    size, place = elements * rule.moved // 8, d.place()
    on_gpu = d.fw.full(size, 0.1, "float32", place)
    on_host = Offload(d.fw, d.fw.gpu_number(place) or 0).zeros(size, "float32")

    def cross() -> None:
        d.fw.assign(on_gpu, on_host)
        d.fw.assign(on_host, on_gpu)

    return cross


def floor_name(task: Task) -> str:
    return f"{'bus' if task.crosses_bus else 'memory'} floor ({task.rule.moved} bytes)"


def _floor_timer(d: Driver, task: Task, elements: int, options: Options) -> Callable[[], Sample]:
    timed = min(elements, _MOST_FLOOR_ELEMENTS)
    if task.crosses_bus:
        move = _crossing_bus(d, task.rule, timed)
    else:
        move = _moving_bytes(d, task.rule, timed, options.threads)

    def timer() -> Sample:
        sample = time_step(d, move, warm=options.warm)
        ms = (sample.device or sample.wall) * elements / timed
        return Sample(ms, sample.device and ms)

    return timer


def step_table(
    label: str, task: Task, shapes: Shapes, drivers: list[Driver], options: Options
) -> list[Result]:
    """It is empty if the memory is too small for the shapes."""
    elements, first = count_elements(shapes), drivers[0]
    rounds = options.rounds or (11 if elements > 10**7 else 41)
    contenders = [
        c for d in drivers[: None if task.in_every_framework else 1] for c in task.contenders(d)
    ]
    if not contenders:
        notify(f"left out {label}, which needs a GPU")
        return []
    # A contender holds its weights, gradients and state. Some copy the gradients in their step.
    each, free = elements * task.rule.moved // 2, free_bytes(first)
    if each + 4 * elements > free:
        notify(f"left out {label}, which needs {(each + 4 * elements) / 1e9:.0f} GB")
        return []
    together = (len(contenders) + 1) * each + 8 * elements < free
    if not together:
        notify(f"{label}: the memory is too small for turns, so the contenders run one by one")

    results: list[Result] = []
    outcomes: list[np.ndarray] = []
    entered: list[Contender] = []

    def run_heat(heat: list[Contender], with_floor: bool) -> None:
        runs = start_runs(heat, shapes, options)
        outcomes.extend(run.outcome(task.writes_gradients) for run in runs)
        entered.extend(run.contender for run in runs)
        timers: list[tuple[str, Callable[[], Sample]]] = [(r.contender.name, r.time) for r in runs]
        if with_floor:
            timers += [(floor_name(task), _floor_timer(first, task, elements, options))]
        found = race(label, timers, rounds)
        for result, run in zip(found, runs, strict=False):
            result.peak_mb = run.peak_mb
            if elements > 10**7:  # For fewer, the figures would be the allocator's noise.
                result.device_bytes, result.host_bytes = (*run.bytes_each, None)[:2]
        results.extend(found)

    for heat in [contenders] if together else [*([c] for c in contenders), []]:
        run_heat(heat, with_floor=together or not heat)
        gc.collect()

    floor_ms_per_byte = results[-1].median_ms / task.rule.moved
    for result, contender, outcome in zip(results, entered, outcomes, strict=False):
        result.framework = contender.driver.name
        result.error = relative_error(outcome, outcomes[0])
        if contender.is_peer and contender.dtype != "float32":
            result.tolerance = 0.5  # its state has 8 bits
        if contender.moved:
            ms = result.device_ms or result.median_ms
            result.share_of_floor = floor_ms_per_byte * contender.moved / ms
    return relate_to_ours(results)
