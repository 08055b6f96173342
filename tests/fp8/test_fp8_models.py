"""Models of FP8 layers: reused weights, recompute, conversion and saved state."""

import contextlib
import copy
import functools
import re
import runpy
import sys

import numpy as np
import pytest

from fp8_helpers import (
    GRAD,
    MAY_LACK_A_KERNEL,
    X,
    amax,
    linear,
    load,
    mlp,
    run,
    state,
    stock_linear,
    turn,
)
from helpers import (
    ROOT,
    assert_same_bits,
    get_driver,
    need_module,
    normal,
    relative_error,
    values,
)

pytestmark = MAY_LACK_A_KERNEL


def casts(gpu):
    return sum(launch.kernel in ("quantize", "transpose") for launch in gpu.launches())


def test_every_forward_sees_the_current_weight(d):
    layer = linear(d, bias=False)
    first = d.numpy(layer(d.tensor(X)))
    d.fw.assign(layer.weight.detach(), -layer.weight.detach())
    np.testing.assert_array_equal(d.numpy(layer(d.tensor(X))), -first)


def test_reuse_quantizes_each_weight_once_and_changes_no_result(cpu, gpu):
    def steps(block):
        layer, outputs = linear(cpu, amax_history_len=2), []
        run(cpu, linear(cpu), X, GRAD)  # tries the framework's kernel
        gpu.launches()
        for _ in range(2):
            with block(layer):
                outputs += [run(cpu, layer, X * size, GRAD) for size in (8, 1, 2)]
            cpu.ts.fp8.update_scales(layer)
        return [outputs, cpu.numpy(layer.weight.grad), state(cpu, layer)], casts(gpu)

    (plain, many), (reused, few) = steps(contextlib.nullcontext), steps(cpu.ts.fp8.reuse_weights)
    assert_same_bits(reused, plain)
    assert (many, few) == (18, 14)


def test_a_reused_weight_keeps_its_scale_through_updates(d):
    layer = linear(d, amax_history_len=2)
    with d.ts.fp8.reuse_weights(layer):
        layer.eval()
        layer(d.tensor(X))  # this records nothing, so it cannot stand in for training
        layer.train()
        for _ in range(4):
            y, _ = run(d, layer, X, GRAD)
            d.ts.fp8.update_scales(layer)
    weight = d.numpy(layer.weight)
    assert values(d, layer.weight_quantizer.amax_history) == [0, amax(weight)]
    assert relative_error([y], [X @ turn(d, weight).T + d.numpy(layer.bias)]) < 0.06


def test_reuse_ends_with_the_outer_block_even_on_an_error(cpu, gpu):
    d, layer = cpu, linear(cpu, bias=False)
    with pytest.raises(KeyError), d.ts.fp8.reuse_weights(layer):
        with d.ts.fp8.reuse_weights(layer):
            first = d.numpy(layer(d.tensor(X)))
        gpu.launches()
        assert_same_bits(d.numpy(layer(d.tensor(X))), first)
        assert casts(gpu) == 1
        twin = copy.deepcopy(layer)
        raise KeyError
    for one in (layer, twin, twin):
        one(d.tensor(X))
        assert casts(gpu) == 2


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_changes_nothing(cpu, reentrant, reuse):
    if cpu.name == "torch":
        from torch.utils.checkpoint import checkpoint as recompute
    else:
        from paddle.distributed.fleet.utils import recompute

    def steps(wrap):
        model, log = mlp(cpu), []
        optimizer = cpu.optimizer(model.parameters())
        for step in range(3):
            with (cpu.ts.fp8.reuse_weights if reuse else contextlib.nullcontext)(model):
                log += [run(cpu, wrap(model), normal((16, 16), step + i), GRAD) for i in (0, 9)]
            optimizer.step()
            log += [state(cpu, model), [cpu.numpy(p.grad) for p in model.parameters()]]
        return log

    again = steps(lambda model: functools.partial(recompute, model, use_reentrant=reentrant))
    assert_same_bits(again, steps(lambda model: model))


def test_convert_keeps_parameters_names_hooks_and_mode(cpu):
    d, nn = cpu, cpu.lib.nn

    class Special(nn.Linear):
        pass

    shared, calls = stock_linear(d, 16, 16), []
    model = nn.Sequential(
        shared,
        nn.Sequential(stock_linear(d, 16, 16), shared),
        Special(16, 16),
        stock_linear(d, 16, 4),
    )
    shared.register_forward_pre_hook(lambda *_: calls.append(1))
    model.eval()
    before = [(name, id(p)) for name, p in model.named_parameters()]
    assert d.ts.fp8.convert(model, filter=lambda name, layer: name != "3") is model
    assert [(name, id(p)) for name, p in model.named_parameters()] == before
    ours = [isinstance(m, d.ts.fp8.Linear) for m in (model[0], model[1][0], model[2], model[3])]
    assert ours == [True, True, False, False]
    model(d.tensor(X[:, :16]))
    assert len(calls) == 2 and not shared.input_quantizer.training
    quantizer = shared.input_quantizer
    d.ts.fp8.convert(model)
    model.train()
    assert shared.input_quantizer is quantizer and quantizer.training


def test_convert_leaves_out_layers_that_cannot_gain(cpu):
    shapes = {(64, 64): True, (48, 96): True, (48, 80): False, (16, 4096): False, (100, 128): False}
    model = cpu.lib.nn.Sequential(*(stock_linear(cpu, *shape) for shape in shapes))
    with pytest.raises(ValueError, match="min_width"):
        cpu.ts.fp8.convert(model, min_width=-1)
    cpu.ts.fp8.convert(model, min_width=64)
    assert [isinstance(layer, cpu.ts.fp8.Linear) for layer in model] == list(shapes.values())


def test_convert_refuses_before_it_changes_anything(cpu):
    d = cpu
    model = d.lib.nn.Sequential(stock_linear(d), stock_linear(d).to(dtype=d.lib.float64))
    for arguments, message in [
        ((model,), r"1\.weight has dtype float64"),
        ((model, "hybrid"), "recipe"),
        ((model, None, ["0"]), "filter"),
        (([model],), "model must be"),
    ]:
        with pytest.raises(TypeError, match=message):
            d.ts.fp8.convert(*arguments)
    model[0].forward = lambda x: x
    with pytest.raises(TypeError, match="replaced forward"):
        d.ts.fp8.convert(model)
    assert type(model[0]) is d.lib.nn.Linear


def trained(d, seed=0):
    model = mlp(d, seed)
    for step in range(2):
        run(d, model, normal((16, 16), step), GRAD)
        d.ts.fp8.update_scales(model)
    return model


def test_state_dict_through_the_frameworks_own_file(cpu, tmp_path):
    model, fresh, path = trained(cpu), mlp(cpu, 7), str(tmp_path / "model")
    cpu.lib.save(model.state_dict(), path)
    load(fresh, cpu.lib.load(path))
    assert_same_bits(state(cpu, fresh), state(cpu, model))
    assert_same_bits(run(cpu, fresh, X[:, :16], GRAD), run(cpu, model, X[:, :16], GRAD))


def test_checkpoints_cross_frameworks(cpu, tmp_path):
    other = get_driver("paddle" if cpu.name == "torch" else "torch")
    model, fresh = trained(cpu), mlp(other, 7)
    cpu.ts.save_checkpoint(tmp_path / "file", model, None)
    other.ts.load_checkpoint(tmp_path / "file", fresh, None)
    assert_same_bits(state(other, fresh), state(cpu, model))
    outputs = [d.numpy(m[0](d.tensor(X[:, :16]))) for d, m in ((cpu, model), (other, fresh))]
    assert relative_error(outputs[:1], outputs[1:]) < 1e-6


def test_the_mixture_of_experts_is_within_2_points_of_float32(cpu, monkeypatch, capsys):
    need_module("sklearn")
    monkeypatch.setattr(sys, "argv", ["fp8_moe.py", "--framework", cpu.name])
    runpy.run_path(str(ROOT / "examples" / "fp8_moe.py"), run_name="__main__")
    output = capsys.readouterr().out
    plain, in_fp8, idle, history = map(float, re.findall(r"(?<= )[\d.]+", output))
    assert plain > 90 and abs(in_fp8 - plain) < 2 and idle > history


def test_a_transformers_loss_on_real_text_follows_that_of_bfloat16(torch_cpu):
    train = runpy.run_path(str(ROOT / "examples" / "fp8_transformer.py"))["train"]
    threads = torch_cpu.lib.get_num_threads()
    torch_cpu.lib.set_num_threads(1)
    try:
        plain, in_fp8 = (train("torch", recipe, steps=60) for recipe in (None, "hybrid"))
    finally:
        torch_cpu.lib.set_num_threads(threads)
    assert plain != in_fp8 and np.mean(plain[-20:]) < 0.6 * plain[0]
    assert np.mean(in_fp8[-20:]) == pytest.approx(np.mean(plain[-20:]), rel=0.01)
