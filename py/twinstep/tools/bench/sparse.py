"""A step on 512 rows of an embedding of a million: ours, and the stock optimizer's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from twinstep.tools.bench import timing
from twinstep.tools.bench.timing import Options, Result, Row, Table, time_step
from twinstep.tools.drivers import Driver

_HEIGHT, _WIDTH, _ROWS = 1_000_000, 32, 512
_LIMIT, _RATE = 1.0, 0.02
# By title: the class, and whether it has a clip. torch's clip takes no sparse gradient.
_CASES = {"SGD": ("SGD", False), "SGD and clip": ("SGD", True), "lazy Adam": ("Adam", False)}


def _optimizer(d: Driver, weight: Any, kind: str, has_clip: bool, is_stock: bool) -> Any:
    if is_stock and (d.name, kind) == ("torch", "Adam"):
        return d.optimizer([weight], "SparseAdam", True, lr=_RATE)
    settings: dict[str, Any] = {"lazy_mode": True} if kind == "Adam" else {}
    if has_clip:
        settings["grad_clip"] = (d.lib.nn if is_stock else d.ts).ClipGradByGlobalNorm(_LIMIT)
    return d.optimizer([weight], kind, is_stock, lr=_RATE, **settings)


def _row(d: Driver, name: str, case: tuple[str, bool], is_stock: bool, options: Options) -> Row:
    weight = d.wrap(d.fw.filled([_HEIGHT, _WIDTH], 0.5, "float32", d.place()))
    optimizer, random = _optimizer(d, weight, *case, is_stock), np.random.default_rng(0)

    def backward() -> np.ndarray:
        numbers = random.integers(0, _HEIGHT, _ROWS)
        d.fw.drop_gradient(weight)
        d.lib.nn.functional.embedding(d.tensor(numbers), weight, sparse=True).sum().backward()
        return numbers

    numbers = backward()
    optimizer.step()
    # On a CPU, Paddle's sparse Adam is far from its dense one, so no result is compared with it.
    is_comparable = not (is_stock and (d.name, case[0]) == ("paddle", "Adam"))
    outcome = np.ravel(d.numpy(weight)[numbers] - 0.5) if is_comparable else None
    result = Result(name, framework=d.name, outcome=outcome)
    return Row(result, partial(time_step, d, optimizer.step, backward, options.warm))


def tables(drivers: list[Driver], options: Options) -> Iterator[Table]:
    for title, case in _CASES.items():
        results = []
        for d in drivers:
            names = {f"twinstep.{d.name}": False, f"{d.name}, stock": True}
            rows = [
                _row(d, name, case, is_stock, options)
                for name, is_stock in names.items()
                if options.includes(name) and not (is_stock and case[1] and d.name == "torch")
            ]
            results += timing.time_in_turns(f"sparse, {title}", rows, options.rounds or 41)
        subject = f"{title}, {_ROWS} rows of {_HEIGHT:,} x {_WIDTH}"
        yield Table("sparse", subject, timing.compare(results))
