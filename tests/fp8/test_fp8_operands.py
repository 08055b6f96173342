"""The operators under a layer: the cast into both orientations, and the end of a product."""

import numpy as np
import pytest

from emulated_gpu import EmulatedGpu
from fp8_helpers import amax, quantizer
from helpers import INF, NAN, array, assert_same_bits, get_driver, normal, values
from twinstep.tools import reference
from twinstep.tools.check.fp8_scenario import FP8_CONFORMANCE
from twinstep.tools.check.scenario import first_difference
from twinstep.tools.reference import fp8 as fp8_reference

GUARD = 32


def guarded(d, shape, offset=GUARD, fill=0xAA, dtype="uint8"):
    """A tensor with room on both sides, and the whole."""
    whole = np.full(np.prod(shape) + 2 * GUARD, fill)
    whole = d.tensor(whole.astype(np.uint8) if dtype == "uint8" else array(whole, dtype))
    return d.fw.view(whole, offset, list(shape)), whole


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("plain", [True, False])
def test_edges_and_a_misaligned_input_with_guard_bytes(d, dtype, plain):
    for rows, columns, offset in [(1, 16, 0), (9, 144, 1), (129, 32, 3), (64, 272, 0)]:
        x = normal((rows, columns), rows, 3, dtype)
        source, _ = guarded(d, x.shape, offset, 1000, dtype)  # a read outside would raise the amax
        d.fw.assign(source, d.tensor(x))
        expected = fp8_reference.quantize(x, 7, "e4m3")
        turned = fp8_reference.transposed(expected)
        (codes, all_codes), (transposed, all_transposed) = (
            guarded(d, a.shape) for a in (expected, turned)
        )
        inverse, history, spare = d.tensor(0.0), d.tensor([0.0, 5.0]), d.tensor([0.0])
        outputs = (inverse, codes if plain else None, transposed)
        tensors = (*outputs, source, d.tensor(7.0), history, spare)
        d.fw.run("fp8_cast_operand", d.place(), tensors, (0,))
        written = expected if plain else np.full_like(expected, 0xAA)
        for whole, inside in ((all_codes, written), (all_transposed, turned)):
            assert_same_bits(d.numpy(whole), np.pad(inside.ravel(), GUARD, constant_values=0xAA))
        largest = amax(reference.widen(x))
        assert (values(d, history), values(d, spare)) == ([largest, 5], [largest])


@pytest.mark.parametrize("scale", [INF, NAN, -2.0, 0.0])
def test_a_spoiled_scale_gives_the_specified_codes_and_leaves_the_padding_zero(d, scale):
    x, transposed = array([[0, 1, -3, 1e30] * 4]), d.tensor(np.ones((16, 16), np.uint8))
    tensors = (d.tensor(0.0), None, transposed, d.tensor(x), d.tensor(scale), None, None)
    d.fw.run("fp8_cast_operand", d.place(), tensors, (1,))
    expected = fp8_reference.transposed(fp8_reference.quantize(x, scale, "e5m2"))
    assert_same_bits(d.numpy(transposed), expected)


@pytest.mark.parametrize("columns", [8, 13])
def test_a_misaligned_product_bias_and_result_with_guard_bytes(d, columns):
    arrays = normal((5, columns), 1, 99, "bfloat16"), normal(columns, 2, 1, "float16")
    product, bias = (
        guarded(d, a.shape, 1, NAN, t)[0]
        for a, t in zip(arrays, ("bfloat16", "float16"), strict=True)
    )
    for tensor, given in zip((product, bias), arrays, strict=True):
        d.fw.assign(tensor, d.tensor(given))
    result, whole = guarded(d, (5, columns), 3, 7, "float16")
    d.fw.run("fp8_finish", d.place(), (result, product, d.tensor(0.3), d.tensor(0.1), bias), ())
    expected = fp8_reference.finish(arrays[0], 0.3, 0.1, arrays[1], "float16").ravel()
    assert_same_bits(d.numpy(whole), np.pad(expected, (3, 2 * GUARD - 3), constant_values=7))


def test_a_missing_barrier_would_be_noticed(torch_cpu):
    scenario = FP8_CONFORMANCE["FP8 matrices"]
    with EmulatedGpu(seed=1, skip_barriers=1):
        assert "transposed" in first_difference(scenario.play(torch_cpu), scenario.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_format", ["e4m3", "e5m2"])
def test_a_gpus_conversion_equals_the_cpus_for_every_float32(fp8_format):
    gpu, cpu = get_driver("torch", "cuda"), get_driver("torch")
    torch, size = gpu.lib, 1 << 26
    on_gpu, on_cpu = quantizer(gpu, fp8_format), quantizer(cpu, fp8_format)
    for first in range(-(1 << 31), 1 << 31, size):
        x = (torch.arange(size, dtype=torch.int32, device=gpu.place()) + first).view(torch.float32)
        got, expected = on_gpu.quantize(x).data.cpu(), on_cpu.quantize(x.cpu()).data
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8)), hex(first)


def test_the_cast_refuses_before_it_writes(cpu):
    d = cpu

    def codes(*shape, offset=GUARD):
        return guarded(d, shape, offset, 0)[0]

    good = {
        "inverse": d.tensor(0.0),
        "codes": codes(3, 32),
        "transposed": codes(32, 16),
        "x": d.tensor(np.ones((3, 32), np.float32)),
        "scale": d.tensor(2.0),
        "history": d.tensor([0.0]),
        "spare": None,
    }
    narrow = {"x": d.tensor(np.ones((12, 8), np.float32)), "transposed": codes(8, 16)}
    for change, message in [
        ({"transposed": codes(32, 3)}, r"transposed must have shape \[32, 16\], got \[32, 3\]"),
        ({"transposed": codes(16, 32)}, "transposed must have shape"),
        ({"transposed": d.tensor(np.zeros((32, 16), np.int8))}, "transposed must be uint8"),
        ({"transposed": codes(32, 16, offset=8)}, "aligned to 16 bytes"),
        ({"codes": codes(3, 32, offset=1)}, "aligned to 16 bytes"),
        ({"codes": codes(3, 16)}, "48 codes for 96 values"),
        ({"codes": None, "transposed": None}, "codes must be uint8, got nothing"),
        ({"codes": d.fw.view(good["transposed"].flatten(), 0, [3, 32])}, "overlap"),
        ({"x": d.tensor(np.ones(96, np.float32))}, "must be a matrix"),
        (narrow, "multiple of 16 columns, got 8"),
        ({"inverse": good["scale"]}, "overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            d.fw.run("fp8_cast_operand", d.place(), tuple((good | change).values()), (0,))
        assert not any(
            d.numpy(good[n]).any() for n in ("inverse", "codes", "transposed", "history")
        )


def test_torch_refuses_codes_of_the_other_format(torch_cpu):
    d, codes = torch_cpu, torch_cpu.lib.zeros(4, dtype=torch_cpu.lib.float8_e5m2)
    with pytest.raises(ValueError, match="codes must be uint8"):
        d.fw.run("fp8_widen", d.place(), (d.tensor([0.0] * 4), codes), (0,))


def test_the_end_of_a_product_refuses_before_it_writes(cpu):
    d, ones = cpu, np.ones((2, 3), np.float32)
    good = {"values": d.tensor(0 * ones), "product": d.tensor(ones)}
    good |= {"left": d.tensor(1.0), "right": d.tensor(1.0), "bias": d.tensor(ones[0])}
    for change, message in [
        ({"product": d.tensor(ones[:1])}, "a product of 3 for 6 values"),
        ({"product": d.tensor(ones.astype(np.float16))}, "product must be float32 or bfloat16"),
        ({"product": good["values"]}, "overlap"),
        ({"bias": d.tensor(ones[:, 0])}, "a bias of 2 for 3 columns"),
        ({"right": d.tensor([1.0, 1.0])}, "right must have one element"),
    ]:
        with pytest.raises(ValueError, match=message):
            d.fw.run("fp8_finish", d.place(), tuple((good | change).values()), ())
        assert not d.numpy(good["values"]).any()
