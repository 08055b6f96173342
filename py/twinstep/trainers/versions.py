"""Whether an adapter can serve the installed version of its trainer.

An adapter replaces methods, some of them private. If a trainer has dropped one, the replacement
would never run, and the run would go on without its clip.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)[:2]]


def require(package: str, oldest: str, *members: tuple[Any, Iterable[str]]) -> None:
    """Each of the `members` is an object or class, with the attributes that it must have."""
    installed = sys.modules[package].__version__
    if _numbers(installed) < _numbers(oldest):
        raise NotImplementedError(
            f"fuse() needs {package} {oldest} or later, and this is {installed}"
        )
    for owner, names in members:
        for name in names:
            if not hasattr(owner, name):
                kind = owner if isinstance(owner, type) else type(owner)
                raise NotImplementedError(
                    f"fuse() cannot serve {package} {installed}, whose {kind.__name__} has no "
                    f"{name}; docs/trainers.md lists the versions that are tested"
                )
