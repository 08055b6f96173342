"""The Python blocks of the documents, and how each is run.

A block that starts with `# fragment` is not run. One that starts with a launcher's command runs on
two ranks, on loopback.
"""

import re

import pytest

from helpers import ROOT, get_driver, run_python
from ranks.launch import assert_passed, free_ports, launch

MANUAL = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL})
OVERLAID = re.compile(
    r"^(import|from) (deepspeed|peft)\b", re.MULTILINE
)  # tests/overlays has these


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def samples(overlaid):
    return [
        pytest.param(
            code, id=f"{page.name}-{index}", marks=[pytest.mark.gpu] * ("# needs a GPU" in code)
        )
        for page in PAGES
        for index, code in enumerate(blocks(page, "python"))
        if not code.startswith("# fragment") and bool(OVERLAID.search(code)) == overlaid
    ]


def run_sample(code, folder, monkeypatch):
    device = "cuda" if "# needs a GPU" in code else "cpu"
    drivers = [get_driver(name, device) for name in set(re.findall(r"import (torch|paddle)", code))]
    monkeypatch.chdir(folder)
    (folder / "train.py").write_text(code, encoding="utf-8")
    if code.startswith("# torchrun"):
        loopback = "--master-addr", "127.0.0.1", "--master-port", free_ports(1)[0]
        arguments = "-m", "torch.distributed.run", *loopback, *code.splitlines()[0].split()[2:]
        env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        run_python(*arguments, env=env, cwd=folder, timeout=240)
    elif code.startswith("# python -m paddle.distributed.launch"):
        # Our launcher keeps fleet's gloo groups apart, which under Paddle's can fail at random.
        assert_passed(launch("paddle", 2, "script", folder), "case_the_script_runs")
    else:
        try:
            exec(code, {"__name__": "sample"})
        finally:
            for d in drivers:
                if d.name == "paddle":
                    d.lib.disable_static()  # A sample that fails must not fail the later tests.
