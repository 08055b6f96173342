"""Tells the user of skipped steps, without waiting for a GPU.

The operator notes each skip in host memory (`ts_skip_log`). The host looks there after each step,
so on a GPU it learns of a skip a step or two late.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from twinstep import _core
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.notices import Notice, SkippedStepWarning, warn

STEPS, SKIPS, _RING = range(3)  # the words of a ts_skip_log
_CLEAN_STEPS_TO_SETTLE = 10  # A loss scale has found its level after these.
_MOST_EXPECTED = 49  # overflows while it looks for that, which take it from 2 ** 49 to 1
_MOST_AFTER_GROWTH = 4  # overflows after it has grown, which leaves room for hysteresis
_STOCK_GROWTH_INTERVAL = 1000  # the shortest default of a stock scaler


def described(name: str, param: Tensor) -> str:
    return f"{name}, of shape {list(param.shape)}"


class SkipReport:
    """Reports an optimizer's 1st, 4th, 16th ... overflow, and likewise its spikes.

    It gives the total when its `owner` ends, and leaves out the overflows by which a loss scale
    finds its level. It holds no parameter.
    """

    def __init__(self, fw: Framework, owner: object) -> None:
        self._fw, self._notices, self._pid = fw, dict[bool, Notice](), os.getpid()
        self.log: Any = [0, 0]  # the one that the operator writes now
        self.read = 0  # how many of its skips have been read
        self.is_scaled = False  # whether the last step had a loss scaler
        # Its growth interval, whether its scale can move, and whether it began with a guess.
        self.scaler = _STOCK_GROWTH_INTERVAL, True, True
        self.is_muted = False  # as while a CombinedOptimizer reports for it
        self.judges_each = False  # whether a skip leaves out only the tensors that are at fault
        self._other_steps = 0  # those that are not in the log
        self._skips = self._last_skip = self._allowance = 0
        self._unexpected = [0, 0]  # overflows and spikes
        weakref.finalize(owner, self._give_total)

    def notice_on(self, device: Device) -> Notice:
        """Returns the log for steps on this device."""
        fw = self._fw
        if (is_gpu := fw.is_gpu(device)) not in self._notices:
            self._notices[is_gpu] = Notice(fw, device, _RING + _core.SKIP_RING)
        if (notice := self._notices[is_gpu]).words is not self.log:
            self._other_steps += self.log[STEPS] - notice.words[STEPS]
            self.log, self.read = notice.words, notice.words[SKIPS]
        return notice

    def catch_up(self, name_of: Callable[[int], str | None]) -> None:
        """Reports the skips that have reached the log. `name_of` takes a parameter's position."""
        for message, is_spike in self._read_log(name_of):
            if is_spike:  # The program has asked for it, and must go on if warnings are errors.
                print(f"twinstep: {message}", file=sys.stderr)
            else:
                warn(message, SkippedStepWarning)

    def _read_log(self, name_of: Callable[[int], str | None]) -> list[tuple[str, int]]:
        log, messages = self.log, []
        while self.read < log[SKIPS]:  # One that has been overwritten counts as a later one.
            rest, slot = divmod(log[_RING + self.read % _core.SKIP_RING], 2**_core.SKIP_SLOT_BITS)
            step, is_spike = divmod(rest, 2)
            self.read += 1
            if self._counts(self._other_steps + step, bool(is_spike)):
                culprit = name_of(slot - 1) if slot else None
                messages.append((self._message(is_spike, culprit), is_spike))
        return messages

    def note_on_host(self, is_skipped: bool, culprit: Callable[[], str | None]) -> None:
        """Counts a step that the host has judged, and not the operator."""
        self._other_steps += 1
        if is_skipped and self._counts(self._steps(), False):
            warn(self._message(False, culprit()), SkippedStepWarning)

    @property
    def total(self) -> int:
        """How many skips have reached the host."""
        return self._skips + self.log[SKIPS] - self.read

    def _steps(self) -> int:
        return self._other_steps + self.log[STEPS]

    def _counts(self, step: int, is_spike: bool) -> bool:
        """Counts a skip, and returns whether a warning is due."""
        growth_interval, is_dynamic, is_guess = self.scaler
        if self.is_muted:
            return False
        if step - self._last_skip > growth_interval:
            self._allowance = _MOST_AFTER_GROWTH
        elif step - self._last_skip > _CLEAN_STEPS_TO_SETTLE:
            self._allowance = 0
        self._skips, self._last_skip = self._skips + 1, step
        is_early = step - self._skips < _CLEAN_STEPS_TO_SETTLE and self._skips <= _MOST_EXPECTED
        is_searching = (is_guess and is_early) or self._allowance
        if self.is_scaled and is_dynamic and is_searching and not is_spike:
            self._allowance = max(self._allowance - 1, 0)
            return False
        count = self._unexpected[is_spike] = self._unexpected[is_spike] + 1
        return count.bit_count() == 1 and count.bit_length() % 2 == 1

    def _share(self, steps: int) -> str:
        return f"{self._skips} of {steps} steps ({100 * self._skips / steps:.3g}%)"

    def _message(self, is_spike: int, culprit: str | None) -> str:
        step = self._last_skip
        why = "the norm of its gradients was a spike" if is_spike else "a gradient was not finite"
        which = "The largest was that of" if is_spike else "The last such gradient was that of"
        where = f" {which} {culprit}." if culprit else ""
        part = " for some tensors" * self.judges_each
        return (
            f"optimizer step {step} was skipped{part}, because {why}.{where} So far "
            f"{self._share(max(step, self._skips))} have been skipped."
        )

    def _give_total(self) -> None:
        """It prints, since a warning may be filtered out, and cannot be raised from here."""
        if os.getpid() != self._pid:  # A forked child must not touch pinned memory.
            return
        self._read_log(lambda _: None)
        if any(self._unexpected) or 2 * self._skips > self._steps():
            print(f"twinstep: an optimizer skipped {self._share(self._steps())}", file=sys.stderr)
