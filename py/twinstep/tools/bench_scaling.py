"""`python -m twinstep bench --tasks scaling`: how time and memory grow with the model."""

import gc
import math
import os
from collections.abc import Iterator

from twinstep.tools import contenders
from twinstep.tools.contenders import Contender
from twinstep.tools.drivers import Driver
from twinstep.tools.timing import Result, Run, Shapes, gpt2, progress, race

# So small that the time is all the host's.
COUNTS: list[Shapes] = [[(16,)] * count for count in (100, 1000, 10_000)]
SIZES: list[Shapes] = [gpt2(), gpt2(1024, 24), gpt2(1536, 40)]


def _alone(contender: Contender, shapes: Shapes, threads: int, rounds: int) -> Result:
    """Not in turn with others, since the largest leaves no room for them."""
    gc.collect()
    run = Run(contender, shapes, threads)
    (result,) = race(contender.name, [contender.name], [run.time], rounds)
    result.peak_mb = run.peak_mb
    return result


def _by_count(chosen: list[Driver], threads: int, rounds: int) -> Iterator[Result]:
    entrants = [next(contenders.whole_step(d)) for d in chosen]
    entrants += [list(contenders.adam_alone(d))[1] for d in chosen]
    for contender in entrants:
        for shapes in COUNTS:
            result = _alone(contender, shapes, threads, rounds)
            each = result.median_ms * 1e3 / len(shapes)
            result.name += f", {len(shapes)} tensors ({each:.2f} us each)"
            yield result


def _by_size(d: Driver, threads: int, rounds: int) -> Iterator[Result]:
    for shapes in SIZES:
        elements = sum(map(math.prod, shapes))
        needed = 16 * elements
        if needed > 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            progress(f"left out {elements / 1e6:.0f}M parameters, which need {needed / 1e9:.0f} GB")
            continue
        result = _alone(next(contenders.whole_step(d)), shapes, threads, rounds)
        each = result.median_ms * 1e6 / elements
        result.name += f", {elements / 1e6:.0f}M parameters ({each:.2f} ns each)"
        yield result


def tables(
    chosen: list[Driver], threads: int, rounds: int | None
) -> Iterator[tuple[str, list[Result]]]:
    for title, rows in (
        ("scaling: tensors of 16 elements", _by_count(chosen, threads, rounds or 51)),
        ("scaling: GPT-2 shapes", _by_size(chosen[0], threads, rounds or 11)),
    ):
        if results := list(rows):
            for result in results:
                result.times_ours = result.median_ms / results[0].median_ms
            yield title, results
