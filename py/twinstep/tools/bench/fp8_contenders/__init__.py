"""The FP8 tables of the benchmark."""

from collections.abc import Callable, Iterator
from functools import partial

import twinstep
from twinstep.tools.bench.fp8_contenders import layers, quantizers
from twinstep.tools.bench.fp8_contenders.entrant import Entrant, compare
from twinstep.tools.bench.timing import Options, Table
from twinstep.tools.drivers import Driver


def _subjects(device: str) -> Iterator[tuple[str, Callable[[Driver], Iterator[Entrant]]]]:
    yield f"quantize {quantizers.VALUES >> 20}M values, with amax", quantizers.quantize
    count, history = quantizers.QUANTIZERS, quantizers.HISTORY
    yield f"update {count} quantizers, history {history}", quantizers.update
    yield "cast {} x {} into both orientations".format(*layers.MATRICES[device]), layers.cast
    for shape in layers.LAYERS[device]:
        yield "forward and backward of {} x {} to {}".format(*shape), partial(layers.layer, shape)


def tables(drivers: list[Driver], options: Options) -> Iterator[Table]:
    twinstep.set_num_threads(options.threads)
    for subject, enter in _subjects(drivers[0].device):
        entrants = (entrant for d in drivers for entrant in enter(d))
        yield Table("fp8", subject, compare(subject, entrants, options))
