"""An FP8 layer's forward and backward pass, beside the stock layer's and torchao's."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from twinstep.core.fp8 import operands
from twinstep.tools import reference
from twinstep.tools.bench.fp8_contenders.entrant import Entrant
from twinstep.tools.drivers import Driver, Tensor
from twinstep.tools.reference import fp8 as fp8_reference

Shape = tuple[int, int, int]  # rows, inputs and outputs

# The smaller ones show where the gain ends, and the last takes only the host's time.
LAYERS: dict[str, list[Shape]] = {
    "cpu": [(512, 512, 512), (16, 16, 16)],
    "cuda": [(8192, 4096, 4096), (8192, 2048, 2048), (8192, 1024, 1024), (16, 16, 16)],
}
MATRICES = {"cpu": (4096, 4096), "cuda": (16384, 8192)}
_TOLERANCE = 0.15  # FP8 keeps two or three bits of each value


def _normal(seed: int, dtype: str, *shape: int) -> np.ndarray:
    return reference.narrow(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def cast(d: Driver) -> Iterator[Entrant]:
    """A copy of the bfloat16 matrix moves as many bytes as its cast into both orientations."""
    x = d.tensor(_normal(0, "bfloat16", *MATRICES[d.device]))
    quantizer, twin = d.ts.fp8.Quantizer(device=d.place()), d.fw.copy(x)
    both = operands.PLAIN, operands.TRANSPOSED

    def ours() -> Tensor:
        cells = quantizer._cells(record=True, with_spare=False)
        made = operands.cast(quantizer._backend, d.place(), x, cells, "e4m3", both)
        return made.oriented[operands.TRANSPOSED]

    def apart() -> Tensor:
        return d.fw.copy(d.fw.permute(quantizer.quantize(x).data.view(d.lib.uint8), (1, 0)))

    def outcome(step: Callable[[], Tensor]) -> np.ndarray:
        return fp8_reference.dequantize(d.numpy(step().view(d.lib.uint8)[:16]), 1, "e4m3")

    yield Entrant(f"twinstep.{d.name}", d, ours, partial(outcome, ours))
    yield Entrant(f"quantize, then {d.name}'s transpose", d, apart, partial(outcome, apart))
    yield Entrant(f"memory floor ({d.name}'s copy)", d, partial(d.fw.assign, twin, x), None)


def _torchao(model: Any) -> Any:
    return import_module("torchao.float8").convert_to_float8_training(model)


def layer(shape: Shape, d: Driver) -> Iterator[Entrant]:
    rows, inputs, outputs = shape
    in_torch, fp8 = d.name == "torch", d.ts.fp8
    dtype = "bfloat16" if in_torch or d.device != "cpu" else "float32"  # Paddle's CPU has no other
    x, grad = (
        d.parameter(_normal(1, dtype, rows, inputs)),
        d.tensor(_normal(2, dtype, rows, outputs)),
    )
    weight, bias = _normal(3, dtype, outputs, inputs), _normal(4, dtype, outputs)

    def entrant(name: str, convert: Callable[[Any], Any], compiled: bool = False) -> Entrant:
        stock = d.lib.nn.Linear(inputs, outputs)
        stock.weight, stock.bias = d.parameter(weight if in_torch else weight.T), d.parameter(bias)
        model = convert(d.lib.nn.Sequential(stock))
        run = d.lib.compile(model, fullgraph=True, dynamic=False) if compiled else model
        if compiled:
            name += ", compiled"

        def forget() -> None:
            for param in (x, *model.parameters()):
                d.fw.drop_gradient(param)

        def outcome() -> np.ndarray:
            forget()
            (y := run(x)).backward(grad)
            parts = y[:16], x.grad[:16], model[0].weight.grad[:16, :16].t()
            arrays = [reference.widen(d.numpy(part)) for part in parts]
            return np.concatenate([*arrays[:2], arrays[2].T if in_torch else arrays[2]], None)

        is_peer = convert is _torchao
        return Entrant(name, d, lambda: run(x).backward(grad), outcome, forget, _TOLERANCE, is_peer)

    for compiled in (False, True) if in_torch else (False,):
        if compiled:
            d.lib.compiler.reset()  # or several tables would reach the limit on recompiling
        yield entrant(f"twinstep.{d.name}", fp8.convert, compiled)
        if not in_torch:
            e4m3 = partial(fp8.convert, recipe=fp8.DelayedScaling(fp8_format="e4m3"))
            yield entrant("twinstep.paddle, e4m3", e4m3)
        yield entrant(f"{d.name} {dtype}", lambda model: model, compiled)
        if in_torch and find_spec("torchao"):
            yield entrant("torchao", _torchao, compiled)
