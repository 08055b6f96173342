"""One row of an FP8 table, and the race between such rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from twinstep.tools.bench.contenders import Step
from twinstep.tools.bench.timing import (
    Options,
    Result,
    notify,
    race,
    relate_to_ours,
    relative_error,
    time_step,
)
from twinstep.tools.drivers import Driver


@dataclass(frozen=True)
class Entrant:
    name: str
    driver: Driver
    step: Step
    outcome: Callable[[], np.ndarray] | None  # None for a memory floor
    prepare: Step = lambda: None  # before each step, and not timed
    tolerance: float = Result.tolerance
    is_peer: bool = False  # it is left out if it cannot run


def _warms_up(entrant: Entrant) -> bool:
    try:
        for _ in range(3):
            entrant.prepare()
            entrant.step()
    except Exception as error:
        if not entrant.is_peer:
            raise
        notify(f"left out {entrant.name}: {type(error).__name__}: {str(error)[:200]}")
        return False
    return True


def compare(subject: str, given: Iterable[Entrant], options: Options) -> list[Result]:
    wanted = (e for e in given if not any(part in e.name for part in options.without))
    entrants = list(filter(_warms_up, wanted))
    timers = [
        (e.name, partial(time_step, e.driver, e.step, e.prepare, options.warm)) for e in entrants
    ]
    results = race(subject, timers, options.rounds or 11)
    first = None
    for result, entrant in zip(results, entrants, strict=True):
        result.framework, result.tolerance = entrant.driver.name, entrant.tolerance
        if entrant.outcome is None:
            ours = next(r for r in results if r.framework == result.framework)
            floor_ms, our_ms = (r.device_ms or r.median_ms for r in (result, ours))
            ours.share_of_floor = floor_ms / our_ms
        else:
            outcome = entrant.outcome()
            first = outcome if first is None else first
            result.error = relative_error(outcome, first)
    return relate_to_ours(results)
