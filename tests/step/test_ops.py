"""The registered operators, called directly."""

import numpy as np
import pytest

from helpers import array, assert_same_bits, get_driver, normal, with_grads
from twinstep import _core

OPS = ["norm", "clip", "unscale", "step", "adam", "update_scale", "write"]
PLAN = 7  # its place among the tensors of `step` and `adam`
ADAM_FIELDS = _core.PLAN_FIELDS[:16]


def recorded_calls(d, monkeypatch, clip=None):
    """Each operator's tensors and numbers, as the public classes pass them."""
    calls, run = {}, d.fw.run

    def record(op, device, tensors, numbers):
        calls[op] = list(tensors), list(numbers)
        run(op, device, tensors, numbers)

    with monkeypatch.context() as patch:
        patch.setattr(d.fw, "run", record)
        params = with_grads(d, normal(5000), normal((3, 4), dtype="bfloat16"))
        scaler = d.scaler(init_scale=2.0)
        d.ts.grad_norm(params)
        d.ts.clip_grad_norm_(params, 1.0)
        scaler.unscale_(d.optimizer(params))
        scaler.update()
        scaler.step(d.optimizer(params, grad_clip=clip or d.ts.ClipGradByGlobalNorm(1.0)))
        scaler.update()
    # The classes never call `adam`. Its plan has fewer columns, and a flag in place of `arrays`.
    tensors, numbers = calls["step"]
    plan = d.numpy(tensors[PLAN])[:, : len(ADAM_FIELDS)].copy()
    plan[:, ADAM_FIELDS.index("arrays")] = 0
    calls["adam"] = [*tensors[:PLAN], d.fw.from_numpy(plan), *tensors[PLAN + 1 :]], numbers[1:]
    assert set(calls) == set(OPS)
    return calls


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(where, op, monkeypatch):
    d = get_driver("torch", where)
    tensors, numbers = recorded_calls(d, monkeypatch)[op]

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return None if value is None else value.detach().clone()

    arguments = plain(tensors)
    if notice := {"step": -2, "adam": -2, "update_scale": -1}.get(op):
        arguments[notice] = None  # a clone would not be pinned
    d.lib.library.opcheck(getattr(d.lib.ops.twinstep, op).default, (*arguments, *numbers, 1))


def test_an_operator_mutates_inside_a_full_graph(torch_cpu):
    torch = torch_cpu.lib

    @torch.compile(fullgraph=True, backend="aot_eager")
    def clipped_sum(grad):
        sums, norms = torch.empty(2, dtype=torch.float64), torch.empty(2)
        workspace = torch.empty(100, dtype=torch.int64)
        torch.ops.twinstep.clip(workspace, [grad], sums, norms, 2.0, 2.5, 0.0, 7, 1)
        return grad.sum(), norms[0]

    assert [t.item() for t in clipped_sum(torch.tensor([3.0, 4.0]))] == [3.5, 5]


@pytest.mark.parametrize("op", OPS)
def test_no_wrong_tensor_crashes_an_operator_or_is_half_used(d, op, monkeypatch):
    tensors, numbers = recorded_calls(d, monkeypatch)[op]
    flat = [t for item in tensors for t in (item if isinstance(item, list) else [item])]
    flat = [t for t in flat if t is not None]
    before = [d.numpy(t) for t in flat]
    for index, good in enumerate(tensors):
        wrong = [d.tensor(np.zeros(7, np.int8))]
        if isinstance(good, list):
            wrong = [[*good[:-1], *wrong]]
        elif good is not None and (d.name == "torch" or d.fw.numel(good) > 1):
            # To Paddle, an empty tensor is a way to leave out an optional scalar.
            wrong.append(d.fw.empty([0], d.fw.dtype(good), d.fw.device(good)))
        for bad in wrong:
            with pytest.raises(ValueError, match="twinstep: "), d.fw.no_grad():
                d.fw.run(op, d.place(), (*tensors[:index], bad, *tensors[index + 1 :]), numbers)
    assert_same_bits([d.numpy(t) for t in flat], before)


@pytest.mark.parametrize("kind", ["step", "adam", "step with tallies"])
def test_a_plan_cannot_reach_outside_the_buffers(cpu, kind, monkeypatch):
    op, tallies = kind.split()[0], kind.endswith("tallies")
    clip = cpu.ts.ClipGradByAdaptiveNorm() if tallies else None
    tensors, numbers = recorded_calls(cpu, monkeypatch, clip)[op]
    good = cpu.numpy(tensors[PLAN])
    free = {"origin", "l1", "written"} | ({"arrays", "counted"} if op == "adam" else set())
    free |= set() if tallies else {"tally_buffer", "tally_offset"}
    for name in set(ADAM_FIELDS if op == "adam" else _core.PLAN_FIELDS) - free:
        for value in (-1, 2**40, 2**63 - 1):
            plan = good.copy()
            plan[1, _core.PLAN_FIELDS.index(name)] = value
            tensors[PLAN] = cpu.tensor(plan)
            with pytest.raises(ValueError, match=r"plan\[1\]"):
                cpu.fw.run(op, cpu.place(), tensors, numbers)


def test_torchs_operators_refuse_strides(torch_cpu, monkeypatch):
    tensors, numbers = recorded_calls(torch_cpu, monkeypatch)["clip"]
    tensors[1] = [torch_cpu.tensor(array([1, 2, 3, 4]))[::2]]
    with pytest.raises(ValueError, match=r"grads\[0\] must be dense and contiguous"):
        torch_cpu.fw.run("clip", torch_cpu.place(), tensors, numbers)


def test_a_steady_torch_step_is_two_operators_and_nothing_else(device):
    """So it neither allocates a tensor, nor reads one on the host, nor copies one."""
    d = get_driver("torch", device)
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    params = with_grads(d, normal(5000), normal(7, dtype="float16"))
    optimizer = d.optimizer(params, grad_clip=d.ts.ClipGradByGlobalNorm(1.0))
    scaler = d.scaler()
    for _ in range(2):
        seen = []
        with Recorder():
            scaler.step(optimizer)
            scaler.update()
    assert [n for n in seen if "profiler" not in n] == ["twinstep::step", "twinstep::update_scale"]


def test_a_steady_paddle_step_reads_and_makes_no_tensor(device, monkeypatch):
    d = get_driver("paddle", device)
    params = with_grads(d, normal(5000), normal(7, dtype="float16"))
    optimizer = d.optimizer(params, grad_clip=d.ts.ClipGradByGlobalNorm(1.0))
    scaler = d.scaler()
    scaler.step(optimizer)
    scaler.update()
    with monkeypatch.context() as patch:
        for name in ("item", "numpy", "__bool__", "__float__", "cpu", "_copy_to", "clone"):
            patch.setattr(d.lib.Tensor, name, None)
        for name in ("empty", "full", "assign", "copy", "view", "from_numpy"):
            patch.setattr(d.fw, name, None)
        optimizer.set_lr(0.5)
        scaler.step(optimizer)
        scaler.update()
    assert d.state(optimizer, params[0])["step"] == 2
