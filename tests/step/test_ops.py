"""The registered operators, called directly."""

import numpy as np
import pytest

from helpers import array, assert_same_bits, get_driver, normal, with_grads
from twinstep import _core

OPS = ["norm", "clip", "unscale", "step", "update_scale", "write"]
OPS += ["clip_parameters", "step_parameters", "average", "narrow", "mix"]
PLAN = 7  # its place among the tensors of `step`
STATE = 5
KEPT = []  # the last optimizer and average, since the handles do not keep its state alive
FIRST_OPTIONAL = {"average": 5, "mix": 1}  # The tensors from here on may be left out.
SKIP_LOG = 2 + _core.SKIP_RING


def recorded_calls(d, monkeypatch, clip=None):
    """Each operator's tensors and numbers, as the public classes pass them."""
    calls, run, run_once = {}, d.fw.run, d.fw.run_once

    def record(op, device, tensors, numbers):
        # Of the calls to `mix`, the one that has a product and both operands is kept.
        if op != "mix" or all(tensor is not None for tensor in tensors[2:]):
            calls[op] = list(tensors), list(numbers)
        run(op, device, tensors, numbers)

    def record_once(op, given):
        calls[op] = list(given[0][1]), list(given[0][2])
        return run_once(op, given)

    with monkeypatch.context() as patch:
        patch.setattr(d.fw, "run", record)
        d.optimizer(with_grads(d, normal((3, 4))), "Muon").step()
        params = with_grads(d, normal(5000), normal((3, 4), dtype="bfloat16"))
        scaler = d.scaler(init_scale=2.0)
        d.ts.grad_norm(params)
        d.ts.clip_grad_norm_(params, 1.0)
        d.ts.ClipGradByGlobalNorm(1.0)(
            params if d.name == "torch" else [(p, p.grad) for p in params]
        )
        scaler.unscale_(d.optimizer(params))
        scaler.update()
        optimizer = d.optimizer(params, grad_clip=clip or d.ts.ClipGradByGlobalNorm(1.0))
        for _ in range(2):
            scaler.step(optimizer)
            scaler.update()
        ema = d.ts.WeightEMA({"a": params[0], "b": params[1]}, lambda n: 0.5, optimizer=optimizer)
        with ema.applied():
            pass
        scaler.step(optimizer)
        patch.setattr(d.fw, "run_once", record_once)
        ema.update()
    calls.pop("hold", None)
    KEPT[:] = [optimizer, ema]
    assert set(calls) == set(OPS)
    return calls


# It would copy the handles of a step, and leave the gradients off its copies of parameters.
@pytest.mark.parametrize(
    "op", ["norm", "clip", "unscale", "update_scale", "write", "narrow", "mix"]
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(where, op, monkeypatch):
    d = get_driver("torch", where)
    tensors, numbers = recorded_calls(d, monkeypatch)[op]

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return None if value is None else value.detach().clone()

    arguments = plain(tensors)
    if op == "update_scale":
        arguments[-1] = None  # a clone of the notice would not be pinned
    d.lib.library.opcheck(getattr(d.lib.ops.twinstep, op).default, (*arguments, *numbers, 1))


def test_an_operator_mutates_inside_a_full_graph(torch_cpu):
    torch = torch_cpu.lib

    @torch.compile(fullgraph=True, backend="aot_eager")
    def clipped_sum(grad):
        sums, norms = torch.empty(2, dtype=torch.float64), torch.empty(2)
        workspace = torch.empty(100, dtype=torch.int64)
        torch.ops.twinstep.clip(workspace, [grad], sums, norms, None, 2.0, 2.5, 0.0, 0, 0, 7, 1)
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
        if op.endswith("_parameters") and index == 1:  # Only their gradients matter.
            strided = with_grads(d, np.zeros(4, np.float32))
            d.set_grads(strided, [d.tensor(np.zeros(8, np.float32))[::2]])
            wrong = [d.fw.held(strided)]
        elif isinstance(good, list):
            wrong = [[*good[:-1], *wrong]]
        elif good is not None and (
            d.name == "torch"
            or (d.fw.numel(good) not in (1, SKIP_LOG) and index < FIRST_OPTIONAL.get(op, 99))
        ):
            # To Paddle, an empty tensor is a way to leave out an optional one.
            wrong.append(d.fw.empty([0], d.fw.dtype(good), d.fw.device(good)))
        for bad in wrong:
            with pytest.raises(ValueError, match="twinstep: "), d.fw.no_grad():
                d.fw.run(op, d.place(), (*tensors[:index], bad, *tensors[index + 1 :]), numbers)
    assert_same_bits([d.numpy(t) for t in flat], before)


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_a_plan_cannot_reach_outside_the_state(cpu, is_adaptive, monkeypatch):
    clip = cpu.ts.ClipGradByAdaptiveNorm() if is_adaptive else None
    tensors, numbers = recorded_calls(cpu, monkeypatch, clip)["step"]
    good = cpu.numpy(tensors[PLAN])
    unread = {"origin", "l1", "written", "master_wins", "sparse", "array_at[2]", "replay_offset"}
    unread |= set() if is_adaptive else {"clip_at", "clip_offset"}
    unread |= {"power_at[1]"} if cpu.name == "torch" else set()
    for name in set(_core.PLAN_FIELDS) - unread:
        for value in (_core.IN_POWERS - 1, 2**40, 2**63 - 1):
            plan = good.copy()
            plan[1, _core.PLAN_FIELDS.index(name)] = value
            tensors[PLAN] = cpu.tensor(plan)
            with pytest.raises(ValueError, match="plan"):
                cpu.fw.run("step", cpu.place(), tensors, numbers)


def test_handles_to_state_that_is_gone_and_copies_of_handles_are_refused(cpu, monkeypatch):
    tensors, numbers = recorded_calls(cpu, monkeypatch)["step"]
    copied = [*tensors[:STATE], list(map(cpu.fw.copy, tensors[STATE])), *tensors[STATE + 1 :]]
    with pytest.raises(ValueError, match="what the operator hold has returned"), cpu.fw.no_grad():
        cpu.fw.run("step", cpu.place(), copied, numbers)
    (KEPT[0].state if cpu.name == "torch" else KEPT[0]._accumulators).clear()
    with pytest.raises(ValueError, match="state has moved"), cpu.fw.no_grad():
        cpu.fw.run("step", cpu.place(), tensors, numbers)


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
    assert [n for n in seen if "profiler" not in n] == [
        "twinstep::step_parameters",
        "twinstep::update_scale",
    ]


def test_a_steady_paddle_step_reads_and_makes_no_tensor(device, monkeypatch):
    d = get_driver("paddle", device)
    params = with_grads(d, normal(5000), normal(7, dtype="float16"))
    optimizer = d.optimizer(params, grad_clip=d.ts.ClipGradByGlobalNorm(1.0))
    scaler = d.scaler()
    for _ in range(2):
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
    assert d.state(optimizer, params[0])["step"] == 3
