"""A bfloat16 weight with a remainder, to and from the float32 master that checkpoint files hold.

These only move bits, on the host. uint16 stands for bfloat16.
"""

import numpy as np


def _high_half(bits: np.ndarray, mode: str) -> np.ndarray:
    """The visible weight: ties go away from zero beside a remainder, and else to even."""
    carry = 0x8000 if mode == "remainder" else 0x7FFF + (bits >> 16 & 1)
    return np.asarray((bits.astype(np.int64) + carry) >> 16).astype(np.uint16)


def join(weight: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    """As `join_remainder` in common_csrc/math/casts.h does."""
    alone = weight.astype(np.int64) << 16
    joined = alone + remainder
    keeps_class = (joined >> 31 == alone >> 31) & (weight & 0x7FFF < 0x7F80)
    return np.where(keeps_class, joined, alone).astype(np.uint32).view(np.float32)


def convert(
    weight: np.ndarray, master: np.ndarray, saved_mode: str, mode: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The weight and the state that continue from this master in `mode`."""
    bits = master.view(np.uint32)
    current = (_high_half(bits, saved_mode) == weight) & np.isfinite(master)
    bits = np.where(current, bits, weight.astype(np.uint32) << np.uint32(16))
    if mode == "remainder":
        return _high_half(bits, mode), {"remainder": bits.astype(np.uint16).view(np.int16)}
    return _high_half(bits, mode), {"master": bits.view(np.float32)}
