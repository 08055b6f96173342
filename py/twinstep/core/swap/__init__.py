"""`patch()`: our classes in place of the stock ones, in a program that does not name them."""

import atexit
import os
import sys
from typing import ClassVar

from twinstep.core.swap import report
from twinstep.core.swap.hooks import Hooks
from twinstep.core.swap.startup.sitecustomize import FOLDER, FRAMEWORKS, AfterImport

SCRIPT_PROCESS = "TWINSTEP_SCRIPT_PID"  # names the process in which `run` has started the script


def _python_path() -> list[str]:
    return os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []


def reach_new_interpreters() -> bool:
    """Has those that this process starts patch themselves. False if they do so already."""
    if FOLDER in (entries := _python_path()):
        return False
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *entries])
    return True


def _say_if_idle() -> None:
    if os.environ.get(SCRIPT_PROCESS) == str(os.getpid()) and not report.lines:
        report.say("replaced nothing in this process, which made no optimizer, clip or scaler")


class _Installation:
    """All that the outermost patch changes."""

    def __init__(self) -> None:
        report.lines = []
        self._hooks: dict[str, Hooks] = {}
        for name in FRAMEWORKS:
            self._hook(name)
        self._finder = AfterImport(self._hook)
        sys.meta_path.insert(0, self._finder)
        self._changed_path = reach_new_interpreters()
        atexit.register(_say_if_idle)

    def _hook(self, name: str) -> None:
        """A script may have a module or a folder of its own by a framework's name."""
        if name not in self._hooks and hasattr(sys.modules.get(name), "Tensor"):
            try:
                self._hooks[name] = Hooks(name)
            except AttributeError as error:  # It is older than those that we know.
                report.left(f"all of {name}", report.cause(error))

    def remove(self) -> None:
        atexit.unregister(_say_if_idle)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self._finder]
        for hooks in self._hooks.values():
            hooks.remove()
        if self._changed_path:
            os.environ["PYTHONPATH"] = os.pathsep.join(e for e in _python_path() if e != FOLDER)
            if not os.environ["PYTHONPATH"]:
                del os.environ["PYTHONPATH"]


class Patch:
    """One call of `patch()`. The stock classes are themselves again once all have been undone."""

    _in_force: ClassVar[set["Patch"]] = set()
    _installation: ClassVar[_Installation]

    def __init__(self) -> None:
        if not Patch._in_force:
            Patch._installation = _Installation()
        Patch._in_force.add(self)
        self._lines = report.lines

    @property
    def report(self) -> str:
        """What has been replaced and what has been left so far, a line for each."""
        return "\n".join(self._lines)

    def undo(self) -> None:
        """Objects that were made in the meantime stay ours."""
        if Patch._in_force == {self}:
            Patch._installation.remove()
        Patch._in_force.discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """From now on the stock optimizers, clips and scalers make ours, wherever ours can serve.

    It covers both frameworks and imports neither, and it reaches the interpreters that this process
    starts. As a context manager it ends with the block. docs/unedited.md has the details.
    """
    return Patch()
