"""The memory that a step uses beside the state: scratch space, results and settings."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from twinstep import _core
from twinstep.core.atomic import Action
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.placement import Site
from twinstep.core.notices import Notice
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.guards.counters import Counts
from twinstep.core.step.request import Request
from twinstep.core.step.store import StateStore

# Orders settings in time. See `ts_step_args.stamp`.
stamps = itertools.count(1)


class StepBuffers:
    """One site's scratch space and results. Its addresses last for as long as its sizes do."""

    def __init__(self, fw: Framework, site: Site, old: "StepBuffers | None") -> None:
        device = site.device
        self._fw, self.device, self.axes = fw, device, site.axes
        # They go on from the old ones, without a wait.
        self.spike_rule: SpikeRule | None = None if old is None else old.spike_rule
        self.counters = fw.full(len(Counts().words(self.spike_rule)), 0, "int64", device)
        if old is not None:
            fw.assign(self.counters, old.counters)
        self.notice = Notice(fw, device)
        self.workspace = self.norms = fw.empty([0], "int64", device)

    def prepare_counts(self, counts: Counts, rule: SpikeRule | None) -> Action:
        """Returns the action that sets the counters. They move only if the window changes."""
        fw, words = self._fw, counts.words(rule)
        fits = fw.numel(self.counters) == len(words)
        counters = self.counters if fits else fw.full(len(words), 0, "int64", self.device)
        tensors = fw.view(counters, 0, [1, len(words)]), fw.from_numpy(words[None])

        def load() -> None:
            fw.run("write", self.device, tensors, (0,))
            self.counters, self.spike_rule = counters, rule

        return load

    def fit(self, words: int, cells: int, norm_dtype: str) -> None:
        fw = self._fw
        if fw.numel(self.workspace) < words:
            self.workspace = fw.empty([words], "int64", self.device)
        if (fw.numel(self.norms), fw.dtype(self.norms)) != (cells, norm_dtype):
            fw.refuse_capture("a step whose parameters or dtypes differ from the last eager one's")
            self.norms = fw.empty([0], "int64", self.device)  # so that an interrupted fit is redone
            # These two lie side by side, so that one collective carries both.
            self.exchanged = fw.full(2 * cells, 0, "float64", self.device)
            self.sums, self.present = (fw.view(self.exchanged, i, [cells]) for i in (0, cells))
            self.norms = fw.full(cells, 0, norm_dtype, self.device)


class SettingsTable:
    """Each group's checked numbers, in host memory. An operator has read them when it returns."""

    def __init__(self, fw: Framework, groups: int) -> None:
        self._fw = fw
        self._array = np.zeros((groups, len(_core.SETTINGS_FIELDS)))
        self._lr_column = self._array[:, _core.SETTINGS_FIELDS.index("lr")]
        self._rows: list[tuple[float, ...]] | None = None
        self.tensor = fw.from_numpy(self._array)  # shares the array's memory
        self.groups = groups

    def set(self, rows: list[tuple[float, ...]]) -> None:
        if rows != self._rows and rows:
            self._rows = None
            self._array[...] = rows
            self._rows = rows

    def set_rates(self, rates: Sequence[float]) -> bool:
        """Replaces the learning rates alone, and returns True, if they are all finite."""
        if not math.isfinite(sum(rates)):
            return False
        self._rows = None
        self._lr_column[:] = rates
        return True

    def write_for_replays(self, store: StateStore, request: Request) -> None:
        """Puts the settings where captured steps read them: beside each step count."""
        fw, words, rows = self._fw, _core.HEADER_WORDS, self._array.view(np.int64)
        headers: dict[int, tuple[Tensor, np.ndarray]] = {}
        for param, group in zip(request.params, request.group_of, strict=True):
            if (held := store.by_param.get(id(param))) is not None:
                buffer, offset = held.header
                if id(buffer) not in headers:
                    shape = fw.numel(buffer) // words, words - 1
                    headers[id(buffer)] = buffer, np.zeros(shape, np.int64)
                headers[id(buffer)][1][offset // words] = next(stamps), *rows[group]
        for buffer, values in headers.values():
            target = fw.view(buffer, 0, [len(values), words])
            fw.run("write", fw.device(buffer), (target, fw.from_numpy(values)), (1,))
