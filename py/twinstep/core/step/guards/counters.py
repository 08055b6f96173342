"""The counts of skipped steps, and the window of recent norms behind them. See `ts_counters`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core.spikes import SpikeRule

INDEX = {name: index for index, name in enumerate(_core.COUNTER_FIELDS)}


class Counts(NamedTuple):
    """What a saved state holds of them."""

    skipped: int = 0
    spikes: int = 0
    recent_norms: Sequence[float] = ()  # oldest first

    @classmethod
    def read(cls, words: np.ndarray) -> "Counts":
        ring, recorded = words[len(INDEX) :].view(np.float64), words[INDEX["norms_recorded"]]
        norms = np.roll(ring, -recorded) if recorded > ring.size else ring[:recorded]
        return cls(int(words[INDEX["skipped"]]), int(words[INDEX["spikes"]]), norms.tolist())

    def words(self, rule: SpikeRule | None) -> np.ndarray:
        """A window that is shorter than the saved one keeps the latest norms."""
        words = np.zeros(len(INDEX) + (rule.window if rule else 0), np.int64)
        words[[INDEX["skipped"], INDEX["spikes"]]] = self.skipped, self.spikes
        if rule is not None:
            norms, floats = self.recent_norms[-rule.window :], words.view(np.float64)
            floats[INDEX["sigmas"]], words[INDEX["norms_recorded"]] = rule.sigmas, len(norms)
            floats[len(INDEX) :][: len(norms)] = norms
        return words
