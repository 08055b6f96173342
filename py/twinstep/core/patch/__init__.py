"""`patch()`: our step and clips inside the stock ones, for a program that does not name them."""

import atexit
import functools
import os
import sys
from contextlib import ExitStack
from typing import Any, ClassVar

from twinstep.core.patch import hooks, named, options, report
from twinstep.core.patch.options import PatchOptions
from twinstep.core.patch.startup.sitecustomize import FOLDER, AfterImport
from twinstep.core.spikes import SpikeRule

SCRIPT_PROCESS = "TWINSTEP_SCRIPT_PID"  # names the process in which `run` has started the script

_hooks = ExitStack()


def _other_folders() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != FOLDER] if path else []


def reach_new_interpreters() -> None:
    """Makes the interpreters that this process starts patch themselves."""
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_folders()])


def _leave_new_interpreters() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(_other_folders())
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]


def _conclude(process: int) -> None:
    """Prints the last line. A forked child has only a copy of the totals, and prints none."""
    if process != os.getpid():
        return
    if line := report.totals.line():
        report.show(line)
    elif os.environ.get(SCRIPT_PROCESS) == str(process) and not report.lines:
        report.say("replaced nothing in this process; any that it has started report their own")


def _begin(undo: ExitStack) -> None:
    """Does what lasts from the first patch's start to the last one's end."""
    report.lines, report.totals = [], report.Totals()
    undo.callback(conclude := functools.partial(_conclude, os.getpid()))
    undo.callback(atexit.unregister, atexit.register(conclude))
    if FOLDER not in os.environ.get("PYTHONPATH", ""):
        reach_new_interpreters()
        undo.callback(_leave_new_interpreters)


def _put_in_force(wanted: PatchOptions | None) -> None:
    """Installs the hooks that these options need, in place of the present ones."""
    if wanted == options.in_force:
        return
    _hooks.close()
    options.in_force = wanted
    if wanted is None and not options.lasting:
        return
    if asked := options.asked():
        named.give_options(asked, _hooks)
    finder = AfterImport(hooks.modules(), functools.partial(hooks.hook_into, undo=_hooks))
    for name in filter(sys.modules.get, finder.names):
        finder.then(name)
    if wanted is not None:
        sys.meta_path.insert(0, finder)
        _hooks.callback(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


class Patch:
    """One call of `patch()`. The options of all that have not been undone hold together."""

    _in_force: ClassVar[dict["Patch", PatchOptions]] = {}
    _inherited = PatchOptions()
    _undo = ExitStack()

    def __init__(self, own: PatchOptions) -> None:
        if not self._in_force:
            Patch._inherited = PatchOptions.inherited()
            _begin(self._undo)
        self._lines, self._totals = report.lines, report.totals
        self._in_force[self] = own
        try:
            self._apply()
        except BaseException:
            self.undo()
            raise

    def _apply(self) -> None:
        joined = functools.reduce(PatchOptions.joined, self._in_force.values(), self._inherited)
        joined.export()
        _put_in_force(joined if self._in_force else None)

    @property
    def report(self) -> str:
        """What has been replaced, fused and left so far, a line for each."""
        return "\n".join(self._lines)

    @property
    def summary(self) -> str:
        """The last line as it would be now: the steps so far, and the size of the state."""
        return self._totals.line()

    def undo(self) -> None:
        """Ends this patch. An optimizer that has got options keeps them, and the rest are stock."""
        if self._in_force.pop(self, None) is not None:
            self._apply()
            if not self._in_force:
                self._undo.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(
    *,
    moment_dtype: Any = None,
    master_weights: bool | str | None = None,
    offload_state: bool = False,
    skip_spikes: bool | SpikeRule | None = None,
    fuse: bool = True,
) -> Patch:
    """From now on the stock optimizers and clips run our operators, wherever those can serve.

    It covers both frameworks and imports neither, and it reaches the interpreters that this process
    starts. As a context manager it ends with the block. docs/unedited.md has the details.

    Every optimizer gets the first four keywords, or raises before it steps.
    """
    return Patch(PatchOptions.parse(moment_dtype, master_weights, offload_state, skip_spikes, fuse))
