"""Builds C++ test programs, and keeps the objects until a source file changes."""

import hashlib
import importlib.util
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "common_csrc"
EMULATOR = ROOT / "tests" / "emulator"
BUILD = ROOT / "build" / "tests"

FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-math-errno", f"-I{SOURCE}"]
# GCC 12's vectorizer takes a packet's alignment from the other branch, where it is known.
AS_HOST_CODE = ["-x", "c++", f"-I{EMULATOR}", "-Wno-unknown-pragmas", "-fno-tree-vectorize"]
EMULATED_CUDA = [
    *([*AS_HOST_CODE, str(SOURCE / "cuda" / name)] for name in ("backend.cu", "pinned.cu")),
    [f"-I{EMULATOR}", str(EMULATOR / "runtime.cc")],
    [str(EMULATOR / "threads.cc")],
]


def setup_script():
    spec = importlib.util.spec_from_file_location("twinstep_setup", ROOT / "setup.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _source_digest():
    digest = hashlib.sha256()
    for path in sorted([*SOURCE.rglob("*.*"), *ROOT.glob("tests/**/*.cc"), *EMULATOR.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_output(command, suffix):
    """The file that `command -o file` writes."""
    key = hashlib.sha256(repr((command, _source_digest())).encode()).hexdigest()[:20]
    output = BUILD / f"{key}{suffix}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{output}.lock"):  # so that two workers do not both compile it
        if not output.exists():
            partial = output.with_name(f"{os.getpid()}-{output.name}")
            result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
            assert result.returncode == 0 and not result.stderr, result.stderr
            partial.replace(output)
    return output


def build(units, flags, link=(), compiler="g++"):
    """Compiles each unit, which is a list of arguments, and links them."""

    def compile_unit(unit):
        return str(cached_output([compiler, *FLAGS, *flags, "-c", *unit], ".o"))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, units))
    return cached_output([compiler, *flags, *objects, "-pthread", "-ldl", *link], ".bin")
