"""Peak and free memory, on the host or on a GPU."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

from twinstep.tools.drivers import Driver


def _status_bytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _trim() -> None:
    """Or memory that glibc has kept from an earlier contender would come for free."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def used_bytes(d: Driver) -> list[int]:
    """What is in use on the device, and beside a GPU on the host too."""
    _trim()
    if d.device == "cpu":
        return [_status_bytes("VmRSS")]
    cuda = d.lib.cuda if d.name == "torch" else d.lib.device.cuda
    return [cuda.memory_allocated(), _status_bytes("VmRSS")]


def free_bytes(d: Driver) -> int:
    if d.device == "cpu":
        return int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
    cuda = d.lib.cuda if d.name == "torch" else d.lib.device.cuda
    cuda.empty_cache()
    return cuda.get_device_properties(0).total_memory - cuda.memory_reserved()


def watch_memory(d: Driver) -> Callable[[], float | None]:
    """Returns a function that gives the peak since now, in MB above the present use."""
    if d.device != "cpu":
        cuda = d.lib.cuda if d.name == "torch" else d.lib.device.cuda
        (cuda.reset_peak_memory_stats if d.name == "torch" else cuda.reset_max_memory_allocated)()
        before = cuda.memory_allocated()
        return lambda: (cuda.max_memory_allocated() - before) / 1e6

    _trim()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except OSError:
        return lambda: None
    start = _status_bytes("VmHWM")
    return lambda: (_status_bytes("VmHWM") - start) / 1e6
