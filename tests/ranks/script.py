"""Runs the script that a test has left in the folder."""

import runpy


def case_the_script_runs(w):
    runpy.run_path(str(w.folder / "train.py"), run_name="__main__")
