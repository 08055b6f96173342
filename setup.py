"""Builds twinstep._core, the framework-free extension. See docs/architecture.md."""

import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("common_csrc")

# They come after the user's flags: equal bits depend on them.
HOST_FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"),
]
DEVICE_FLAGS = [
    *("-std=c++17", "-O3", "--expt-relaxed-constexpr", "--threads=0"),
    *("-fmad=false", "-ftz=false", "-prec-div=true", "-prec-sqrt=true"),
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
]
# On x86, GCC interleaves the independent vectors of a loop only when told to. Clang always does.
GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure"]
# With AVX2's few registers, GCC would rebuild constants inside a loop. This makes it load them.
GCC_FLAGS_OF = {"avx2": ["-mtune-ctrl=^inter_unit_moves_to_vec"]}
PORTABLE = {"portable": ["-DTS_VECTOR_BYTES=16"]}
X86 = {
    "avx2": ["-DTS_VECTOR_BYTES=32", "-mavx2", "-mfma", "-mf16c"],
    "avx512": [
        *("-DTS_VECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"),
        "-Wno-uninitialized",  # GCC 12 warns of its own intrinsics
        *("-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"),
    ],
}
# Code for X.y also runs on X.z if z is larger, except on the Jetson boards.
ARCHITECTURES, JETSONS = {75, 80, 86, 89, 90, 100, 120}, {87, 101, 110}


def say(message: str) -> None:
    """Writes to the terminal itself if there is one, because pip hides a build's output."""
    try:
        with open("/dev/tty", "w") as terminal:
            print(f"\r\033[Ktwinstep: {message}", file=terminal)  # over pip's unfinished line
    except OSError:
        print(f"twinstep: {message}", flush=True)


def wants_cuda() -> bool | None:
    """Reads TWINSTEP_CUDA. None means that CUDA is built in if nvcc is found."""
    given = os.environ.get("TWINSTEP_CUDA", "")
    meanings: dict[str, bool | None] = {"": None, "auto": None}
    meanings |= dict.fromkeys(("1", "true", "yes", "y", "on"), True)
    meanings |= dict.fromkeys(("0", "false", "no", "n", "off"), False)
    if (word := given.strip().lower()) not in meanings:
        raise RuntimeError(f"TWINSTEP_CUDA must be 1, 0 or auto, got {given!r}")
    return meanings[word]


def find_nvcc() -> str | None:
    wanted = wants_cuda()
    if wanted is False:
        return None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(os.path.expanduser(f"{home}/bin/nvcc") for home in homes if home), "nvcc"]
    nvcc = next(filter(None, map(shutil.which, [*candidates, "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc is None and wanted:
        raise RuntimeError("TWINSTEP_CUDA is on, but nvcc is neither on the PATH nor in CUDA_HOME")
    return nvcc


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def present_gpus() -> set[int]:
    """Returns the compute capabilities of this machine's GPUs, such as 86 for 8.6."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):  # There is no driver, or it finds no GPU.
        return set()
    return {int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", listed)}


def native_targets(known: list[int]) -> list[str]:
    """Returns code for each present GPU that nvcc can serve, and PTX for any newer one."""
    numbers = set()
    for gpu in present_gpus():
        suitable = [n for n in known if 70 <= n <= gpu and (n == gpu or n in ARCHITECTURES)]
        numbers.update(sorted(suitable)[-1:])
        if not suitable:
            say(f"leaving out a GPU of architecture {gpu / 10}, too old for twinstep or this nvcc")
    return [*(f"sm_{n}" for n in sorted(numbers)), f"compute_{min(numbers)}"] if numbers else []


def cuda_targets(requested: str, known: list[int], is_arm: bool = False) -> list[str]:
    """Turns a list such as "8.0;9.0+PTX", or "all", into sm_* and compute_* names.

    An empty list means the present GPUs. With none it means all, since the build may be meant for
    another machine.
    """
    if not requested.strip() and (native := native_targets(known)):
        return native
    if requested.strip().lower() in ("", "all"):
        numbers = sorted((ARCHITECTURES | JETSONS if is_arm else ARCHITECTURES).intersection(known))
        return [*(f"sm_{n}" for n in numbers), f"compute_{numbers[-1]}"]
    families = {"Volta": "7.0+PTX", "Turing": "7.5+PTX", "Ampere": "8.0;8.6+PTX"}
    families |= {"Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell": "10.0;12.0+PTX"}
    for family, versions in families.items():
        requested = requested.replace(family, versions)
    targets = []
    for item in filter(None, re.split(r"[;,\s]+", requested)):
        match = re.fullmatch(r"(\d+)\.?(\d)([af]?)(\+PTX)?", item)
        if match is None:
            raise RuntimeError(f"cannot read the CUDA architecture {item!r}; write it as 9.0")
        if int(match[1] + match[2]) not in known or int(match[1]) < 7:
            say(f"leaving out architecture {item}, which is too old or unknown to nvcc")
            continue
        name = match[1] + match[2] + match[3]
        targets += [f"sm_{name}", *([f"compute_{name}"] if match[4] else [])]
    if not targets:
        raise RuntimeError(f"this nvcc can build for none of the architectures {requested!r}")
    return list(dict.fromkeys(targets))


def pybind11_include() -> str:
    """An offline machine may lack pybind11, but torch brings its headers."""
    for package in ("pybind11", "torch"):
        spec = importlib.util.find_spec(package)
        if spec is not None and spec.origin is not None:
            return str(Path(spec.origin).parent / "include")
    raise RuntimeError("building twinstep needs pybind11: pip install pybind11")


class BuildCore(build_ext):
    """Compiles each object itself, since they need different flags and two compilers."""

    def run(self) -> None:
        super().run()
        if not self.inplace:
            self.add_shims()

    def add_shims(self) -> None:
        """A wheel carries the shim of each framework that this build can import."""
        package = Path(self.build_lib, "twinstep").resolve()
        shutil.rmtree(package / "prebuilt", ignore_errors=True)  # from an earlier build
        if any(map(importlib.util.find_spec, ("torch", "paddle"))):
            # From this folder, the package that has just been built is the one imported.
            command = [sys.executable, "-B", "-m", "twinstep", "build", "--into=twinstep/prebuilt"]
            if subprocess.run(command, cwd=package.parent).returncode != 0:
                say("what could not be compiled now will be tried on first use")

    def build_extension(self, extension: Extension) -> None:
        compiler = [*map(os.path.expanduser, shlex.split(os.environ.get("CXX") or "c++"))]
        host = [*compiler, *shlex.split(os.environ.get("CXXFLAGS", "")), *HOST_FLAGS]
        commands: dict[str, list[str]] = {}
        defines, libraries, back_ends = [], [], "no CUDA"

        if nvcc := find_nvcc():
            known = re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))
            requested = os.environ.get("TWINSTEP_CUDA_ARCHS") or os.environ.get(
                "TORCH_CUDA_ARCH_LIST", ""
            )
            targets = cuda_targets(requested, [*map(int, known)], platform.machine() == "aarch64")
            codes = [f"-gencode=arch={t.replace('sm', 'compute')},code={t}" for t in targets]
            commands["cuda"] = [nvcc, *DEVICE_FLAGS, *codes, str(SOURCE / "cuda/backend.cu")]
            commands["pinned"] = [nvcc, *DEVICE_FLAGS, codes[0], str(SOURCE / "cuda/pinned.cu")]
            version = re.findall(r"release ([\d.]+)", output_of(nvcc, "--version"))[0]
            back_ends = f"CUDA {version} for {' '.join(targets)}"
            defines = [f'-DTS_WITH_CUDA="{back_ends}"']
            # nvcc may be a wrapper script, so it is asked where its libraries are.
            dry_run = [nvcc, "--dryrun", "-x", "cu", os.devnull]
            plan = subprocess.run(dry_run, check=True, capture_output=True, text=True).stderr
            folders = set(re.findall(r'-L([^"\s]+)', plan))
            folders |= {f"{top}/lib" for top in re.findall(r"TOP=(\S+)", plan)}
            libraries = [*(f"-L{f}" for f in sorted(folders)), "-lcudart_static", "-ldl", "-lrt"]

        # The slowest come first, so that the cores finish together.
        is_gcc = "clang" not in output_of(*compiler, "--version")
        for name, flags in (PORTABLE | X86 if platform.machine() == "x86_64" else PORTABLE).items():
            table = f"-DTS_KERNELS={name}_kernels"
            tuning = GCC_FLAGS + GCC_FLAGS_OF.get(name, []) if is_gcc else []
            commands[name] = [*host, *tuning, table, *flags, str(SOURCE / "cpu/kernels.cc")]
        includes = [f"-isystem{folder}" for folder in [pybind11_include(), *self.include_dirs]]
        commands["module"] = [*host, *defines, *includes, str(SOURCE / "python/module.cc")]
        for name in ("api", "state_api", "fp8_api", "average_api", "matrix_api"):
            commands[name] = [*host, *defines, str(SOURCE / f"abi/{name}.cc")]
        for name in ("backend", "pool"):
            commands[name] = [*host, str(SOURCE / f"cpu/{name}.cc")]

        say(f"compiling {len(commands)} files with {back_ends}, which takes a few minutes")
        objects = self.compile_all(commands)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # The shims find the loaded core by its soname. The static cudart stays private.
        link = ["-shared", "-pthread", "-Wl,-soname,libtwinstep_core.so", "-Wl,--exclude-libs,ALL"]
        subprocess.run([*compiler, *link, *objects, *libraries, "-o", str(target)], check=True)

    def compile_all(self, commands: dict[str, list[str]]) -> list[str]:
        start = time.monotonic()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = {pool.submit(self.compile, *item): item[0] for item in commands.items()}
            for count, job in enumerate(as_completed(jobs), 1):
                if job.exception() is not None:
                    pool.shutdown(cancel_futures=True)
                    job.result()
                say(f"[{count}/{len(jobs)}] {jobs[job]}.o, after {time.monotonic() - start:.0f} s")
        return [job.result() for job in jobs]

    def compile(self, name: str, command: list[str]) -> str:
        output = Path(self.build_temp, f"{name}.o")
        output.parent.mkdir(parents=True, exist_ok=True)
        record, inputs = output.with_suffix(".command"), output.with_suffix(".d")
        used = {Path(word).name for word in inputs.read_text().split()} if inputs.exists() else None
        sources = [path for path in SOURCE.rglob("*.*") if used is None or path.name in used]
        fresh = record.exists() and record.stat().st_mtime > max(p.stat().st_mtime for p in sources)
        if self.force or not fresh or record.read_text() != shlex.join(command):
            logging.info(shlex.join(command))
            record.unlink(missing_ok=True)
            subprocess.run(
                [*command, "-MMD", "-MF", str(inputs), "-c", "-o", str(output)], check=True
            )
            record.write_text(shlex.join(command))
        return str(output)


# The shims are compiled against the installed framework on first use, so their sources ship.
SHIPPED = ("common_csrc", "paddle_ops", "torch_ops")

if __name__ == "__main__":
    setup(
        packages=[*find_packages("py"), *(f"twinstep.{folder}" for folder in SHIPPED)],
        package_dir={"": "py"} | {f"twinstep.{folder}": folder for folder in SHIPPED},
        package_data={
            "twinstep": ["py.typed", "*.pyi", "*/*.pyi"],
            "twinstep.common_csrc": ["twinstep*.h"],
            "twinstep.paddle_ops": ["*.cc", "*.h"],
            "twinstep.torch_ops": ["*.cc", "*.h"],
        },
        include_package_data=False,
        ext_modules=[Extension("twinstep._core", [str(SOURCE / "python/module.cc")])],
        cmdclass={"build_ext": BuildCore},
    )
