"""Reads the machine code and the PTX in the built extension."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import native
from helpers import missing, need_tool
from twinstep import _core

# The kernels that stream tensors, and those on the way from a gradient to a weight.
HOT = re.compile(r"update_kernelINS|clip_kernel|measure_kernel.*L2Norm")
ON_UPDATE_PATH = re.compile(rf"{HOT.pattern}|decide_kernel.*L2Norm|update_scale_kernel")
# Each rule has a sparse kernel beside 27 others. 10 are plain SGD's, 3 AMSGrad's, and 1 is Muon's.
HOT_COUNT = 28 * 3 + 10 + 3 + 1 + 3


@functools.cache
def dump(*options):
    if _core.CUDA_BUILD is None:
        missing("twinstep was built without CUDA")
    folders = [str(path) for path in Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"], "/usr/local/cuda/bin"])
    tool = shutil.which("cuobjdump", path=path) or missing("cuobjdump is not installed")
    command = [tool, *options, _core.__file__]
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})


def targets(kind):
    return re.findall(rf"{kind}_(\w+)", _core.CUDA_BUILD or "")


def split(text, pattern):
    parts = re.split(pattern, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_nvcc_has_no_warning_and_the_runtime_calls_neither_wait_nor_allocate():
    flags = [*native.setup_script().DEVICE_FLAGS, "-Werror=all-warnings", "-c"]
    # The build has optimized it, and made the machine code.
    flags += ["-arch=compute_75", "-code=compute_75", "-Xcicc=-O0"]
    built = native.cached_output(
        [need_tool("nvcc"), *flags, str(native.SOURCE / "cuda/backend.cu")], ".o"
    )
    used = set(re.findall(r" U (cuda\w+)", subprocess.check_output(["nm", built], text=True)))
    assert "cudaLaunchKernelExC" in used
    assert not [
        name for name in used if re.search("Malloc|Alloc|Free|Memcpy|Memset|Sync|Event", name)
    ]


def test_no_kernel_of_any_architecture_spills_or_uses_local_memory():
    parts = re.split(r"Fatbin elf code:\s+=+\s+arch = sm_(\w+)", dump("-res-usage"))
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    by_architecture = {name: text for name, text in pairs if "Function" in text}  # not pinned.cu's
    assert sorted(by_architecture) == sorted(targets("sm"))
    for architecture, text in by_architecture.items():
        usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
        assert sum(bool(HOT.search(name)) for name, *_ in usage) == HOT_COUNT
        for name, _, stack, local in usage:
            assert (stack, local) == ("0", "0"), (architecture, name)


def test_the_passes_over_gradients_move_16_bytes_at_a_time():
    names = set(re.findall(r"Function (\S+(?:clip_kernel|measure_kernel)\S+):", dump("-res-usage")))
    kernels = split(dump("-sass", "-fun", ",".join(filter(HOT.search, names))), r"Function : (\S+)")
    assert len(kernels) == 3
    for name, code in kernels.items():
        assert len(re.findall(r"\bLDG\.E\S*\.128", code)) >= 4, name
        assert re.search(r"\bSTG\.E\S*\.128", code), name


def inexact_instructions(ptx):
    """Approximate, flushing, fused, or without a rounding mode and so free to be fused."""
    floats = set(
        re.findall(r"^\s*(?:@\S+\s+)?\{?\s*([a-z]\w*(?:\.\w+)*\.f(?:32|64)\S*)\s", ptx, re.M)
    )
    assert floats
    rule = r"\.approx|\.full|\.ftz|\.sat|^(fma|mad|atom|red)\.|^(add|sub|mul)\.f"
    return {name for name in floats if re.search(rule, name)}


def test_the_update_path_has_only_correctly_rounded_operations():
    dump("-lelf")
    if not targets("compute"):
        pytest.skip("this build was made without PTX")
    kernels = split(dump("-ptx"), r"(?m)^(?:\.visible |\.weak )?\.(?:entry|func) ([^\n]+)")
    checked = {name: ptx for name, ptx in kernels.items() if ON_UPDATE_PATH.search(name)}
    assert len(checked) == HOT_COUNT + 3
    for name, ptx in checked.items():
        exact = {"fma.rn.f64"} if "measure" in name else set()  # of a float32's square
        assert inexact_instructions(ptx) <= exact, name
        assert not re.search(r"\bcall\b", ptx), name  # a called function would go unchecked
    # The check can fail: `pow`, for other norms, is made of such instructions.
    with_pow = [ptx for name, ptx in kernels.items() if re.search(r"OtherNorm|pow\(", name)]
    assert any(map(inexact_instructions, with_pow))
