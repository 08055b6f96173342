"""`python -m twinstep check`: does this installation give the specified bits?"""

import sys
import traceback
from collections.abc import Iterator

import twinstep
from twinstep import _core
from twinstep.tools import drivers
from twinstep.tools.check.fp8_scenario import FP8_CONFORMANCE, Fp8Scenario
from twinstep.tools.check.products import Products
from twinstep.tools.check.scenario import CONFORMANCE, Scenario, first_difference


def _runs(driver: drivers.Driver) -> dict[str, Scenario | Fp8Scenario | Products]:
    has_fp8 = hasattr(driver.lib, "float8_e4m3fn")  # Paddle 2.6 does not
    products = {"the framework's matrix products, which Muon needs exact": Products().on(driver)}
    return {**products, **CONFORMANCE, **(FP8_CONFORMANCE if has_fp8 else {})}


def _targets(name: str) -> Iterator[tuple[str, drivers.Driver]]:
    """Yields each instruction set and GPU. An instruction set is in use until the next yield."""
    on_cpu = drivers.driver(name)
    gpus = on_cpu.gpu_names()
    print(f"{name} {on_cpu.lib.__version__}; GPUs: {', '.join(gpus) or 'none'}")
    if cuda := on_cpu.cuda_version():
        advice = "" if gpus else " A GPU that it does not list is hidden, or needs a newer driver."
        print(f"  This {name} was built with CUDA {cuda}.{advice}")
    else:
        print(f"  This {name} was built without CUDA, so it can use no GPU.")
    chosen = twinstep.instruction_set()
    try:
        for instruction_set in twinstep.instruction_sets():
            twinstep.set_instruction_set(instruction_set)
            yield f"cpu ({instruction_set})", on_cpu
    finally:
        twinstep.set_instruction_set(chosen)
    for index in range(len(gpus)):
        yield f"cuda:{index}", drivers.driver(name, f"cuda:{index}")


def _failure(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {error}"


def _fault(driver: drivers.Driver) -> str | None:
    for title, scenario in _runs(driver).items():
        try:
            difference = first_difference(scenario.play(driver), scenario.expected())
        except Exception as error:
            return _failure(error)
        if difference:
            return f"MISMATCH in '{title}': {difference}"
    return None


def main() -> int:
    print(f"twinstep {twinstep.__version__}; {_core.CUDA_BUILD or 'built without CUDA'}")
    print(f"instruction set: {twinstep.instruction_set()}")
    frameworks = drivers.installed()
    if not frameworks:
        print("Neither torch nor Paddle is installed, so nothing can be checked.", file=sys.stderr)
        return 1
    faults = 0
    for name in frameworks:
        try:
            for label, driver in _targets(name):
                fault = _fault(driver)
                faults += fault is not None
                print(f"  {label}: {fault or f'{len(_runs(driver))} runs equal the specification'}")
        except Exception as error:  # the framework, or our operators for it, could not be loaded
            faults += 1
            print(f"{name}: {_failure(error)}")
    print(f"{faults} FAILED" if faults else "All bits are as specified.")
    return 1 if faults else 0
