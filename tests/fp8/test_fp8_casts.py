"""The FP8 casts, against ml_dtypes and the NumPy specification."""

import itertools

import numpy as np
import pytest

import twinstep
from emulated_gpu import EmulatedGpu
from fp8_helpers import quantizer, set_trainable
from helpers import INF, NAN, array, assert_same_bits, need_module, normal, values
from twinstep.tools import reference
from twinstep.tools.check.fp8_scenario import FP8_CONFORMANCE, codes_of, every_value
from twinstep.tools.check.scenario import first_difference
from twinstep.tools.reference import fp8 as fp8_reference

ml_dtypes = need_module("ml_dtypes")

FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344}
DTYPES = ["float32", "bfloat16", "float16"]


@np.errstate(all="ignore")
def check_every_value(d, fp8_format, dtype, scale):
    x = every_value(dtype)
    codes = codes_of(d, quantizer(d, fp8_format, scale).quantize(d.tensor(x)))
    assert_same_bits(codes, fp8_reference.quantize(x, scale, fp8_format))
    finite = np.isfinite(wide := reference.widen(x))
    scaled = np.clip(wide[finite] * np.float32(scale), -LARGEST[fp8_format], LARGEST[fp8_format])
    assert_same_bits(codes[finite], scaled.astype(FORMATS[fp8_format]).view(np.uint8))
    assert not np.isfinite(codes[~finite].view(FORMATS[fp8_format]).astype(np.float32)).any()


@np.errstate(all="ignore")
def check_every_code(d, fp8_format, dtype, scale):
    codes = np.arange(256, dtype=np.uint8)
    made = quantizer(d, fp8_format, scale).quantize(d.tensor(np.zeros(256, np.float32)))
    d.fw.assign(made.data.view(d.lib.uint8), d.tensor(codes))
    got = reference.widen(d.numpy(made.dequantize(getattr(d.lib, dtype))))
    exact = codes.view(FORMATS[fp8_format]).astype(np.float32) / np.float32(scale)
    assert_same_bits(got, reference.widen(array(exact, dtype)))
    assert_same_bits(
        got, reference.widen(fp8_reference.dequantize(codes, scale, fp8_format, dtype))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fp8_format", FORMATS)
def test_every_value_and_every_code(d, fp8_format, dtype):
    for scale in (2.0, 0.3, 2.0**126, 2.0**-126):
        check_every_value(d, fp8_format, dtype, scale)
        check_every_code(d, fp8_format, dtype, scale)


@pytest.mark.parametrize("title", FP8_CONFORMANCE)
def test_conformance(d, title):
    scenario = FP8_CONFORMANCE[title]
    assert first_difference(scenario.play(d), scenario.expected()) is None


@pytest.mark.parametrize("instruction_set", twinstep.instruction_sets())
def test_instruction_sets_and_threads(cpu, instruction_set):
    twinstep.set_instruction_set(instruction_set)
    for threads, scenario in zip(itertools.cycle((1, 3)), FP8_CONFORMANCE.values()):
        twinstep.set_num_threads(threads)
        assert first_difference(scenario.play(cpu), scenario.expected()) is None
    for fp8_format in FORMATS:
        for dtype in DTYPES:
            check_every_value(cpu, fp8_format, dtype, 2.0)
            check_every_code(cpu, fp8_format, dtype, 3.0)


@pytest.mark.parametrize(("seed", "most_blocks"), [(0, 1), (2, 3)])
def test_small_grids(torch_cpu, seed, most_blocks):
    with EmulatedGpu(seed=seed, most_blocks=most_blocks):
        for scenario in FP8_CONFORMANCE.values():
            assert first_difference(scenario.play(torch_cpu), scenario.expected()) is None


def test_flush_to_zero_has_no_effect(torch_cpu):
    d, x = torch_cpu, array([1e-39, -3e-40])
    q, tensor = quantizer(d, scale=2.0**126, amax_history_len=2), d.tensor(x)
    d.lib.set_flush_denormal(True)
    try:
        made = q.quantize(tensor)
        d.ts.fp8.update_scales(q)
    finally:
        d.lib.set_flush_denormal(False)
    assert_same_bits(codes_of(d, made), fp8_reference.quantize(x, 2.0**126, "e4m3"))
    assert_same_bits(d.numpy(q.amax_history), array([0, 1e-39]))


@pytest.mark.parametrize(
    ("fp8_format", "expected"),
    [("e4m3", [448, -448, NAN, NAN, NAN]), ("e5m2", [57344, -57344, INF, -INF, NAN])],
)
def test_finite_values_saturate_and_others_stay_non_finite(d, fp8_format, expected):
    made = quantizer(d, fp8_format, 4.0).quantize(d.tensor([1e6, -3e38, INF, -INF, NAN]))
    assert made.data.dtype == getattr(
        d.lib, {"e4m3": "float8_e4m3fn"}.get(fp8_format, "float8_e5m2")
    )
    np.testing.assert_array_equal(d.numpy(made.dequantize()) * 4, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tails_and_alignment_with_guard_bytes(d, dtype):
    for size, offset in [(1, 0), (7, 1), (33, 0), (4097, 0), (4200, 3)]:
        x = normal(size + 32, size, 3, dtype)
        x[offset + size :] = array(1000, dtype)  # a read past the end would show in the amax
        source, inside = d.tensor(x), slice(offset, offset + size)
        codes, back = d.tensor(np.full(x.shape, 0xAA, np.uint8)), d.tensor(np.zeros_like(x))
        history, scale, used = d.tensor([0.0, 5.0]), d.tensor(7.0), d.tensor(0.0)
        part, code_part, back_part = (d.fw.view(t, offset, [size]) for t in (source, codes, back))
        d.fw.run("fp8_choose_scale", d.place(), (used, part, None), (0, 0))
        assert used.item() == np.float32(448) / fp8_reference.amax(x[inside])
        d.fw.run("fp8_quantize", d.place(), (used, code_part, part, scale, history, None), (0,))
        d.fw.run("fp8_dequantize", d.place(), (back_part, code_part, used), (0,))

        wanted, wanted_back = np.full(x.shape, 0xAA, np.uint8), np.zeros_like(x)
        wanted[inside] = fp8_reference.quantize(x[inside], 7, "e4m3")
        wanted_back[inside] = fp8_reference.dequantize(wanted[inside], 7, "e4m3", dtype)
        assert_same_bits([d.numpy(codes), d.numpy(back)], [wanted, wanted_back])
        assert values(d, history) == [np.abs(reference.widen(x[inside])).max(), 5]


def test_strided_scalar_and_empty_inputs(d):
    x, q = normal((6, 10)), quantizer(d, scale=100.0)
    leaf = set_trainable(d.tensor(x))
    views = [(leaf.t(), x.T), (leaf[:, ::3], x[:, ::3]), (leaf[2, 3], x[2, 3]), (leaf[:0], x[:0])]
    for view, same in [*views, (leaf[0].expand([2, 10]), x[[0, 0]])]:
        strides = d.fw.strides(view)
        made = q.quantize(view)
        assert_same_bits(codes_of(d, made), fp8_reference.quantize(np.array(same), 100, "e4m3"))
        assert tuple(made.dequantize().shape) == same.shape
        assert d.fw.strides(view) == strides


@pytest.mark.parametrize(
    ("x", "margin", "scale"), [([-8, 1], 1, 28), ([INF, 2, NAN], 0, 224), ([0], 0, 2.0**126)]
)
def test_before_an_update_the_largest_finite_value_sets_the_scale(d, x, margin, scale):
    assert quantizer(d, margin=margin).quantize(d.tensor(array(x))).scale.item() == scale


def test_a_quantized_tensor_keeps_its_scale(d):
    q = quantizer(d)
    made = q.quantize(d.tensor([8.0, -2.0]))
    q.quantize(d.tensor([16.0]))
    d.ts.fp8.update_scales(q)
    assert (q.scale.item(), made.scale.item()) == (28, 56)
    assert values(d, made.dequantize()) == [8, -2]


def test_bad_dtypes_are_refused_by_name(cpu):
    q = quantizer(cpu)
    for dtype in ("float64", "int32"):
        with pytest.raises(TypeError, match=f"x has dtype {dtype}"):
            q.quantize(cpu.tensor(np.ones(2, dtype)))
    with pytest.raises(TypeError, match="got ndarray"):
        q.quantize(np.ones(2, np.float32))
    with pytest.raises(TypeError, match="dense"):
        matrix = cpu.tensor([[1.0]])
        q.quantize(matrix.to_sparse() if cpu.name == "torch" else matrix.to_sparse_coo(2))
    assert not cpu.numpy(q.amax_history).any()
    with pytest.raises(TypeError, match="float64"):
        q.quantize(cpu.tensor([1.0])).dequantize("float64")


def test_the_operator_refuses_before_it_writes(cpu):
    d = cpu
    good = {
        "used": d.tensor(0.0),
        "codes": d.tensor(np.zeros(4, np.uint8)),
        "x": d.tensor([1.0] * 4),
        "scale": d.tensor(2.0),
        "history": d.tensor([0.0]),
        "spare": None,
    }
    for change, fp8_format, message in [
        ({"codes": d.tensor(np.zeros(3, np.uint8))}, 0, "3 codes for 4 values"),
        ({"codes": d.tensor([0.0] * 4)}, 0, "codes must be uint8"),
        ({"x": d.tensor(np.ones(4))}, 0, "got float64"),
        ({"scale": d.tensor([1.0, 1.0])}, 0, "scale must have one element"),
        ({"history": d.tensor(np.zeros(1, np.float16))}, 0, "history must be float32"),
        ({"history": good["scale"]}, 0, "overlap"),
        ({}, 2, "unknown FP8 format"),
    ]:
        with pytest.raises(ValueError, match=message):
            d.fw.run("fp8_quantize", d.place(), tuple((good | change).values()), (fp8_format,))
        assert not any(d.numpy(good[name]).any() for name in ("used", "codes", "history"))


def test_opcheck(torch_cpu):
    torch = torch_cpu.lib
    ops, codes = torch.ops.twinstep, torch.arange(5, dtype=torch.uint8)

    def floats(*shape):
        return torch.rand(shape) + 1

    recipes, turned = torch.tensor([[0, 0, 0], [1, 2, 1]]), torch.zeros(16, 16, dtype=torch.uint8)
    for op, arguments in [
        (ops.fp8_quantize, (floats(), codes, floats(5), floats(), floats(3), floats(1), 0)),
        (ops.fp8_quantize, (floats(), codes, floats(5), floats(), None, None, 1)),
        (ops.fp8_dequantize, (floats(5), codes, floats(), 1)),
        (
            ops.fp8_cast_operand,
            (floats(), None, turned, floats(5, 16), floats(), floats(3), None, 0),
        ),
        (ops.fp8_cast_operand, (floats(), codes, None, floats(5), floats(), None, floats(1), 1)),
        (ops.fp8_choose_scale, (floats(1), floats(5), None, 0, 1)),
        (ops.fp8_widen, (floats(5), codes, 1)),
        (ops.fp8_finish, (floats(2, 3), floats(2, 3), floats(), floats(), floats(3))),
        (ops.fp8_collect, (floats(2), [floats(3), floats(1)], [floats(1), floats(1)])),
        (ops.fp8_update, (floats(1), [floats(3), floats(1)], [floats(), floats()], recipes, 1)),
    ]:
        torch.library.opcheck(op.default, (*arguments, 1))
