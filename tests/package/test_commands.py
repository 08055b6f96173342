"""`python -m twinstep`, and the demo."""

import math
import re
import sys

import pytest

import twinstep
from helpers import ROOT, get_driver, run_python
from twinstep import __main__ as command_line
from twinstep.tools import check, drivers, reference
from twinstep.tools.check.scenario import Scenario


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["twinstep", *map(str, arguments)])
    return command_line.main()


def test_check_passes_and_says_what_it_ran_on(monkeypatch, capsys):
    get_driver("torch"), get_driver("paddle")
    assert run(monkeypatch, "check") == 0
    output = capsys.readouterr().out
    assert all(
        word in output for word in ("instruction set", "torch 2", "paddle ", "cpu (portable)")
    )


def test_check_fails_on_one_wrong_bit(monkeypatch, capsys):
    monkeypatch.setattr(check, "CONFORMANCE", {"short": Scenario(3, seed=77)})
    monkeypatch.setattr(reference, "_power", lambda base, exponent: base**exponent * (1 + 1e-8))
    assert run(monkeypatch, "check") == 1
    assert "MISMATCH in 'short'" in capsys.readouterr().out


def test_check_reports_any_exception_as_a_failed_target_and_goes_on(monkeypatch, capsys, cpu):
    def play(scenario, driver):
        if twinstep.instruction_set() == "portable":
            raise KeyError("broken")
        return scenario.expected()

    monkeypatch.setattr(drivers, "installed", lambda: ["absent", cpu.name])
    monkeypatch.setattr(check, "_runs", lambda driver: {"short": Scenario(1)})
    monkeypatch.setattr(Scenario, "play", play)
    assert run(monkeypatch, "check") == 1
    output = capsys.readouterr().out
    assert "absent: FAILED" in output and "cpu (portable): FAILED: KeyError: 'broken'" in output
    assert output.endswith("2 FAILED\n")


def table_of(example, *arguments):
    """The rows that an example prints, by the name that starts each."""
    get_driver("torch")
    lines = run_python(ROOT / "examples" / example, *arguments).stdout.splitlines()[1:]
    rows = (re.split(r"  +", line) for line in lines)
    return {name: [float(number) for number in numbers] for name, *numbers in rows}


def test_muon_under_one_clip_follows_stock_and_survives_a_bad_step():
    rows = table_of("muon_and_adamw.py", "--steps=12")
    ours, stock = rows["FusedMuon and AdamW"], rows["stock Muon and AdamW"]
    assert ours[0] == pytest.approx(stock[0], abs=0.01)
    assert ours[1] < ours[0] and math.isnan(stock[1])


def test_the_guards_example_prints_and_plots(tmp_path):
    rows = table_of("corrupted_batches.py", "--steps=8", f"--plot={tmp_path / 'plot.png'}")
    assert len(rows) == 5 and all(final > clean for _, final, clean, _ in rows.values())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo():
    get_driver("torch"), get_driver("paddle")
    output = run_python(ROOT / "examples" / "digits.py").stdout
    assert [float(a) > 95 for a in re.findall(r"accuracy ([\d.]+)%", output)] == [True, True]
    assert "twinstep 300 of 300" in output
    assert re.search(r"stock +0 of 2\d\d", output)
