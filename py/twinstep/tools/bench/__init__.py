"""`python -m twinstep bench`: reads the command line, and makes the tables that it asks for."""

import argparse
import gc
import json
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import twinstep
from twinstep.core.framework.threads import share_of_cpus
from twinstep.tools import drivers
from twinstep.tools.bench import (
    ema,
    fp8,
    in_backward,
    iterations,
    muon,
    report,
    scaling,
    sparse,
    static,
)
from twinstep.tools.bench.shapes import SHAPES, described
from twinstep.tools.bench.steps import step_table
from twinstep.tools.bench.tasks import TASKS
from twinstep.tools.bench.timing import Options, Table, progress
from twinstep.tools.drivers import Driver

# The tasks that choose their own tensors.
_OTHER_TASKS: dict[str, Callable[[list[Driver], Options], Iterator[Table]]] = {
    "host": scaling.host_tables,
    "scaling": scaling.tables,
    "iterations": iterations.tables,
    "in-backward": in_backward.tables,
    "fp8": fp8.tables,
    "ema": ema.tables,
    "muon": muon.tables,
    "sparse": sparse.tables,
    "static": static.tables,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--framework", choices=drivers.FRAMEWORKS, help="default: all installed")
    add("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "lora", "tiny", "one"])
    add("--tasks", nargs="+", choices=[*TASKS, *_OTHER_TASKS], default=["step"])
    add("--without", nargs="+", default=[], metavar="TEXT", help="leave out steps so named")
    add("--threads", type=_positive, default=share_of_cpus())
    add("--instruction-set", choices=twinstep.instruction_sets(), help="default: the fastest")
    add("--rounds", type=_positive, help="default: from 3 to 41, by the length of a round")
    add("--warm", action="store_true", help="do not empty the caches before each step")
    add("--ranks", type=_positive, help="time data-parallel training in torch")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--append", type=Path, metavar="FILE", help="also add each table to this file")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw them (needs matplotlib)")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _hardware(d: Driver) -> str:
    if d.device != "cpu":
        return d.gpu_names()[0]
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{models[0] if models else platform.machine()}, {twinstep.instruction_set()}"


def _step_tables(
    task: str, shape_names: list[str], chosen: list[Driver], options: Options
) -> Iterator[Table]:
    for name in shape_names:
        shapes = SHAPES[name]
        results = step_table(f"{task}, {name}", TASKS[task], shapes, chosen, options)
        yield Table(task, described(name, shapes), results)


def _show(text: str, also_in: Path | None) -> None:
    if sys.stderr.isatty():
        progress("")
    print(f"{text}\n", flush=True)
    if also_in:
        with also_in.open("a") as file:
            print(f"{text}\n", file=file)


def _run_task(task: str, arguments: argparse.Namespace, chosen: list[Driver]) -> Iterator[Table]:
    """Makes a task's tables, and prints each as soon as it can."""
    options = Options(arguments.threads, arguments.rounds, arguments.warm, arguments.without)
    twinstep.set_num_threads(options.threads)
    if task in TASKS:
        coming = _step_tables(task, arguments.shapes, chosen, options)
    else:
        coming = _OTHER_TASKS[task](chosen, options)
    side_by_side = arguments.markdown and task in TASKS and len(arguments.shapes) > 1
    tables = []
    for table in coming:
        gc.collect()  # so that the next table has this one's memory
        if table.results:
            tables.append(table)
            if not side_by_side:
                show = report.as_markdown if arguments.markdown else report.as_text
                _show(show(table), arguments.append)
            yield table
    if side_by_side and tables:
        _show(report.side_by_side(tables), arguments.append)


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1


def main(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        import matplotlib  # noqa: F401 (fail now, and not after the run)
    for path in filter(None, (arguments.json, arguments.plot, arguments.append)):
        if not path.parent.is_dir():
            return _fail(f"There is no folder {path.parent} for {path.name}.")
    if arguments.ranks:
        if arguments.device != "cpu" or arguments.framework == "paddle" or arguments.plot:
            return _fail("--ranks runs torch on the CPU, and has no plot.")
        from twinstep.tools.bench import ranks  # it imports torch

        rounds = arguments.rounds or 21
        return ranks.main(
            arguments.ranks, arguments.threads, rounds, arguments.json, arguments.markdown
        )
    names = [arguments.framework] if arguments.framework else drivers.installed()
    chosen = [drivers.driver(name, arguments.device) for name in names]
    chosen = [d for d in chosen if d.device == "cpu" or d.gpu_names()]
    if not chosen:
        return _fail(f"No installed framework has a {arguments.device} device.")
    for d in chosen:
        if d.name == "torch":
            d.lib.set_num_threads(arguments.threads)
    twinstep.set_instruction_set(arguments.instruction_set or twinstep.instruction_set())
    versions = ", ".join(f"{d.name} {d.lib.__version__}" for d in chosen)
    caches = "warm" if arguments.warm else "cold"
    setting = f"{_hardware(chosen[0])}, {arguments.threads} threads, {caches} caches; {versions}"
    _show(setting, arguments.append)

    tables: list[Table] = []

    def save() -> None:
        if arguments.json:
            rows = {table.title: [r.as_json() for r in table.results] for table in tables}
            arguments.json.write_text(json.dumps({"setting": setting, "tables": rows}, indent=1))

    save()
    for task in arguments.tasks:
        for table in _run_task(task, arguments, chosen):
            tables.append(table)
            save()  # so that a run which is stopped keeps what it has
    if not tables:
        return _fail("Nothing was timed.")
    if arguments.plot:
        report.plot(tables, arguments.plot)
    results = (result for table in tables for result in table.results)
    if wrong := [r.name for r in results if not (r.error or 0) < r.tolerance]:
        return _fail(f"These did not compute what the first row did: {', '.join(wrong)}")
    return 0
