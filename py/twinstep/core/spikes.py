"""The rule by which a step is a spike."""

from dataclasses import dataclass

from twinstep.core import checks


@dataclass(frozen=True)
class SpikeRule:
    """Skips a step whose gradient norm lies `sigmas` deviations above the mean of the latest ones.

    Pass it as `skip_spikes=` to an optimizer. It starts once half of its `window` of steps is
    filled.
    """

    window: int = 128
    sigmas: float = 6.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", checks.whole_number("window", self.window, 2, 2**16))
        object.__setattr__(self, "sigmas", checks.real("sigmas", self.sigmas, "()"))
