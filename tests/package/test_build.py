"""What setup.py builds for, and what it says. Shell scripts stand in for its tools."""

import os
import re
import subprocess
import sys

import pytest

import native
from helpers import ROOT

KNOWN = [50, 75, 80, 86, 87, 89, 90, 100, 101, 120]
ALL = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 compute_120"
COMPILER = """
case $1 in
  --list-gpu-code) echo sm_75 sm_80 sm_86 sm_90; exit ;;
  --version) echo release 12.4; exit ;;
  --dryrun) exit ;;
esac
echo "$*" >>"${0%/*}/commands"
until [ "$1" = -o ]; do shift; done
: >"$2"
"""


@pytest.fixture(scope="module")
def setup_script():
    return native.setup_script()


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a shell script on a PATH that has nothing else, and no build setting beside it."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for name in list(os.environ):
        if name.startswith(("TWINSTEP_CUDA", "TORCH_CUDA", "CUDA_", "CXX")):
            monkeypatch.delenv(name)

    def add(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return add


def test_the_spellings_of_the_cuda_switch(setup_script, monkeypatch):
    monkeypatch.setattr(setup_script.shutil, "which", lambda _: "nvcc")
    for word in ("0", "False", " off"):
        monkeypatch.setenv("TWINSTEP_CUDA", word)
        assert setup_script.find_nvcc() is None
    monkeypatch.setattr(setup_script.shutil, "which", lambda _: None)
    for word, message in [("true", "nvcc is neither"), ("YES", "nvcc is neither"), ("12", "'12'")]:
        monkeypatch.setenv("TWINSTEP_CUDA", word)
        with pytest.raises(RuntimeError, match=message):
            setup_script.find_nvcc()


def test_the_architecture_list(setup_script):
    known, pick = [50, 70, 75, 86, 90, 120, 121], setup_script.cuda_targets
    assert pick("all", known) == ["sm_75", "sm_86", "sm_90", "sm_120", "compute_120"]
    assert pick("5.0 8.6;9.0a+PTX", known) == ["sm_86", "sm_90a", "compute_90a"]
    assert pick("Hopper", known) == ["sm_90", "compute_90"]
    assert pick("all", [80, 87, 88, 110]) == ["sm_80", "compute_80"]
    assert pick("all", [80, 87, 88, 110], is_arm=True) == [
        "sm_80",
        "sm_87",
        "sm_110",
        "compute_110",
    ]
    for bad in ("fast", "3.5"):
        with pytest.raises(RuntimeError, match=bad):
            pick(bad, known)


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.6; echo 8.6", "sm_86 compute_86"),
        ("echo 12.0; echo 8.0", "sm_80 sm_120 compute_80"),
        ("echo 8.7", "sm_87 compute_87"),
        # nvcc does not know these, and a Jetson's code would not serve them.
        ("echo 10.3", "sm_100 compute_100"),
        ("echo 13.0", "sm_120 compute_120"),
        ("echo 6.1; echo '[N/A]'; echo 9.0", "sm_90 compute_90"),
        ("echo 6.1", ALL),
        ("echo No devices were found; exit 6", ALL),
        ("echo 9.0; exit 15", ALL),  # One GPU does not answer, and might be of any kind.
        (None, ALL),
    ],
)
def test_the_default_is_the_present_gpus_or_else_all(setup_script, tool, nvidia_smi, expected):
    if nvidia_smi is not None:
        tool("nvidia-smi", nvidia_smi)
    assert setup_script.cuda_targets("", KNOWN) == expected.split()
    assert setup_script.cuda_targets("all", KNOWN) == ALL.split()
    assert setup_script.cuda_targets("7.5", KNOWN) == ["sm_75"]


@pytest.fixture
def build(tool, tmp_path):
    """Runs setup.py in a copy, on a machine with one GPU. It has no terminal unless it gets one."""
    for name in ("nvcc", "c++"):
        tool(name, COMPILER)
    tool("nvidia-smi", "echo 8.6")
    for name in ("setup.py", "common_csrc", "paddle_ops", "torch_ops"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "py" / "twinstep").mkdir(parents=True)

    def run(**options):
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        options |= {"capture_output": True, "text": True, "start_new_session": True}
        return subprocess.run(command, cwd=tmp_path, timeout=120, **options)

    return run


def test_a_build_compiles_for_the_present_gpu_and_counts_its_files(build, tmp_path):
    result = build()
    assert result.returncode == 0, result.stderr
    commands = (tmp_path / "bin" / "commands").read_text().splitlines()
    (kernels,) = [command for command in commands if "backend.cu" in command]
    assert re.findall(r",code=(\w+)", kernels) == ["sm_86", "compute_86"]
    total = sum(" -c " in command for command in commands)
    assert f"compiling {total} files with CUDA 12.4 for sm_86 compute_86" in result.stdout
    assert re.findall(rf"\[(\d+)/{total}\]", result.stdout) == [f"{n + 1}" for n in range(total)]


def test_progress_reaches_the_terminal_while_pip_holds_the_output(build):
    screen, terminal = os.openpty()
    try:  # The first terminal that the leader of a session opens becomes its own.
        name = os.ttyname(terminal)
        assert build(preexec_fn=lambda: os.open(name, os.O_RDWR)).returncode == 0
        os.set_blocking(screen, False)
        assert b"twinstep: [1/" in os.read(screen, 10000)
    finally:
        os.close(screen), os.close(terminal)


def test_a_file_that_does_not_compile_fails_the_build(build, tool, tmp_path):
    tool("c++", f'case "$*" in *pool.cc*) echo bad pool >&2; exit 1 ;; esac{COMPILER}')
    result = build()
    assert result.returncode != 0 and "bad pool" in result.stderr
    assert not list(tmp_path.glob("py/twinstep/*.so"))
