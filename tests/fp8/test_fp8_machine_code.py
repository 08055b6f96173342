"""The machine code of the FP8 casts."""

import re

import pytest

from cuda_backend.test_cuda_code import dump, split, targets

CASTS = re.compile(r"\d(transpose|quantize)_kernel.*(E4M3|E5M2)")


def casts_for(architecture):
    """Disassembling takes long, so only sm_90 is read for every dtype."""
    dump("-lelf")
    if architecture not in targets("sm"):
        pytest.skip(f"this build has no code for sm_{architecture}")
    functions = set(filter(CASTS.search, re.findall(r"Function (\S+):", dump("-res-usage"))))
    assert len(functions) == 12
    bfloat16 = "KnownDtypeILi2E"
    names = ",".join(sorted(name for name in functions if architecture == "90" or bfloat16 in name))
    kernels = split(
        dump("-sass", "-arch", f"sm_{architecture}", "-fun", names), r"Function : (\S+)"
    )
    assert sorted(kernels) == names.split(",")
    return [(*CASTS.search(name).groups(), code) for name, code in kernels.items()]


@pytest.mark.parametrize("architecture", ["89", "90"])
def test_the_hardware_converts_two_values_at_a_time(architecture):
    for kernel, fp8_format, code in casts_for(architecture):
        conversions = re.findall(r"F2FP\.SATFINITE\.(E\dM\d)\.F32\.PACK_AB", code)
        assert set(conversions) == {fp8_format}
        assert kernel == "quantize" or len(conversions) == 8 * 8 // 2


def test_an_older_gpu_gets_the_specifications_arithmetic():
    assert not any("SATFINITE" in code for *_, code in casts_for("80"))


def test_a_thread_issues_all_its_loads_before_it_converts_and_stores_whole_words():
    for kernel, _, code in casts_for("90"):
        if kernel == "transpose":
            before, _, after = code.partition("F2FP.SATFINITE")
            assert len(re.findall(r"LDG\.E\S*\.128", before)) in (8, 16) and "LDG" not in after
            assert re.findall(r"STG\.E\S*", after) == ["STG.E.64"] * 16
