"""A quantizer's cast and update, beside the same work in framework operations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from twinstep.tools.bench.fp8_contenders.entrant import Entrant
from twinstep.tools.drivers import Driver, Tensor
from twinstep.tools.reference import fp8 as fp8_reference

VALUES, QUANTIZERS, HISTORY = 1 << 24, 1000, 1024
_LARGEST = 448.0


def quantize(d: Driver) -> Iterator[Entrant]:
    """From float32 to e4m3, with the amax."""
    x = d.tensor(np.random.default_rng(0).standard_normal(VALUES, np.float32))
    quantizer = d.ts.fp8.Quantizer(device=d.place())
    d.fw.assign(quantizer.scale, d.tensor(100.0))
    amax = d.tensor(0.0)

    def ours() -> Tensor:
        return quantizer.quantize(x).data

    def stock() -> Tensor:
        d.fw.assign(amax, x.abs().max())
        scaled = (x * quantizer.scale).clip(-_LARGEST, _LARGEST)
        return d.fw.convert(scaled, "float8_e4m3fn", None)

    def outcome(step: Callable[[], Tensor]) -> np.ndarray:
        return fp8_reference.dequantize(d.numpy(step().view(d.lib.uint8)[:65536]), 1, "e4m3")

    yield Entrant(f"twinstep.{d.name}", d, ours, lambda: outcome(ours))
    yield Entrant(f"{d.name} abs, max, multiply, clamp, cast", d, stock, lambda: outcome(stock))


def _update_loop(d: Driver, quantizers: list[Any]) -> None:
    """Without a wait for the device, and without the test for an idle quantizer that ours makes."""
    for q in quantizers:
        history, scale = q.amax_history, q.scale
        amax = history.max()
        usable = d.lib.logical_and(amax > 0, d.lib.isfinite(amax))
        d.fw.assign(scale, d.lib.where(usable, _LARGEST / amax, scale))
        d.fw.assign(history, d.lib.roll(history, -1))
        history[0] = 0


def update(d: Driver) -> Iterator[Entrant]:
    """Every quantizer has run, so every history moves."""
    fp8 = d.ts.fp8
    seen = [d.tensor([1.0 + i]) for i in range(QUANTIZERS)]

    def entrant(name: str, step: Callable[[list[Any]], None]) -> Entrant:
        recipe = fp8.DelayedScaling(amax_history_len=HISTORY)
        quantizers = [fp8.Quantizer(recipe, device=d.place()) for _ in seen]
        return Entrant(
            name,
            d,
            lambda: step(quantizers),
            lambda: np.array([q.scale.item() for q in quantizers]),
            lambda: [q.quantize(x) for q, x in zip(quantizers, seen, strict=True)],
        )

    yield entrant(f"twinstep.{d.name}", fp8.update_scales)
    yield entrant(f"a loop of {d.name} operations", partial(_update_loop, d))
