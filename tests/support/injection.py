"""Fault injection: makes something happen at each Python call of an action in turn."""

import itertools
import sys

FAULTS = (KeyboardInterrupt, MemoryError)


def at_call(number, action, fault):
    """Runs `action`. At its `number`th call, `fault` is raised, or called if it is a function, as a
    signal handler would be. Returns whether there were that many calls.

    Calls of Python functions count wherever they are. So does the return from a C function into
    our code, which is where a signal that arrived during an operator is seen.
    """
    seen = 0

    def profile(frame, event, _):
        nonlocal seen
        ours = event == "c_return" and frame.f_globals.get("__name__", "").startswith("twinstep")
        if event == "call" or (ours and _.__name__ in ("_run_custom_op", *_OPERATORS)):
            seen += 1
            if seen == number:
                sys.setprofile(None)
                if fault in FAULTS:
                    raise fault
                fault()

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # for faults in finalizers
    sys.setprofile(profile)
    try:
        action()
    except FAULTS:
        if seen < number:
            raise
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
        _leave_no_grad()
    return seen >= number


_OPERATORS = ("adam", "step", "unscale", "update_scale", "copy_")


def _leave_no_grad():
    """A fault inside the frameworks' own `no_grad.__exit__` leaves autograd off."""
    for name in ("torch", "paddle"):
        if name in sys.modules:
            sys.modules[name].set_grad_enabled(True)


def each_call(make, *faults):
    """For each call: makes a fresh (subject, action), injects a fault, and yields the subject.

    Several faults take turns.
    """
    for number, fault in enumerate(itertools.cycle(faults), 1):
        subject, action = make()
        if not at_call(number, action, fault):
            assert number > 10, "the action made too few calls to be the real one"
            return
        yield subject


def count_calls(action):
    """Of Python functions, the action's own included."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)
