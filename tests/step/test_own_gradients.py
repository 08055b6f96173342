"""A steady step, and `clip_grad_norm_`, let the operator read the parameters' gradients itself."""

import gc
import weakref

import numpy as np
import pytest

from helpers import assert_same_bits, need_paddle, normal, values, with_grads


@pytest.fixture
def ops(d, monkeypatch):
    """The names of the operators that have been called."""
    called, run = [], d.fw.run
    monkeypatch.setattr(d.fw, "run", lambda op, *rest: (called.append(op), run(op, *rest))[1])
    return called


def steady(d, params):
    """Returns plain SGD at a rate of 1, after two steps."""
    optimizer = d.optimizer(params, "SGD", lr=1.0)
    optimizer.step()
    optimizer.step()
    return optimizer


def test_only_the_first_step_passes_a_list_of_gradients(d, ops):
    params = [*with_grads(d, [1.0, 2.0], np.float32(3)), d.parameter([7.0])]
    optimizer = steady(d, params)
    d.set_grads(params, [[10.0, 20.0], np.float32(30), None])
    optimizer.step()
    assert ops == ["step", "step_parameters", "step_parameters"]
    assert [values(d, p) for p in params] == [[-12, -24], -36, [7]]


def test_gradients_may_come_go_and_move_to_another_parameter(d):
    params = [d.parameter([0.0]) for _ in range(3)]
    optimizer, expected = d.optimizer(params, "SGD", lr=1.0), np.zeros(3)
    for present in np.repeat([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 0], [0, 0, 1]], 3, axis=0):
        d.set_grads(params, [[i + 1.0] if has else None for i, has in enumerate(present)])
        optimizer.step()
        expected -= present * [1, 2, 3]
        assert [p.item() for p in params] == expected.tolist()


def test_a_refusal_is_not_paid_for_in_every_step(d, ops):
    params = with_grads(d, [1.0], [2.0])
    optimizer = steady(d, params)
    if d.name == "paddle":
        params[1].stop_gradient = True  # and it keeps its gradient
    else:
        with d.lib.inference_mode():  # which makes another kind of tensor than the parameter
            params[1].grad = params[1].grad.clone()
    for _ in range(5):
        ops.clear()
        optimizer.step()
    assert ops == ["step"]
    assert [p.item() for p in params] == [-7, -4 if d.name == "paddle" else -14]


def test_a_gradient_that_paddle_has_cleared_is_absent(paddle_cpu):
    params = with_grads(paddle_cpu, [3.0], [4.0])
    optimizer = steady(paddle_cpu, params)
    params[1].clear_gradient(False)
    assert paddle_cpu.ts.clip_grad_norm_(params, 100.0).item() == 3
    optimizer.step()
    assert [p.item() for p in params] == [-9, -8]


def test_a_gradient_with_a_lazy_sign_is_not_read_as_plain_memory(torch_cpu):
    (param,) = params = with_grads(torch_cpu, [1.0])
    optimizer = steady(torch_cpu, params)
    param.grad = torch_cpu.lib._neg_view(torch_cpu.tensor([5.0]))
    optimizer.step()
    assert param.item() == 3


def test_a_subclass_that_overrides_grad_is_asked(torch_cpu):
    class Doubling(torch_cpu.lib.nn.Parameter):
        grad = property(lambda self: 2 * self.other)

    param = Doubling(torch_cpu.tensor([0.0]))
    param.other = torch_cpu.tensor([1.0])
    torch_cpu.lib.Tensor.grad.__set__(param, param.other)
    steady(torch_cpu, [param]).step()
    assert (param.item(), torch_cpu.ts.clip_grad_norm_([param], 9.0).item()) == (-6, 2)


def test_torch_can_still_swap_a_parameter(torch_cpu):
    (param,), (other,) = with_grads(torch_cpu, [1.0]), with_grads(torch_cpu, [5.0])
    optimizer = steady(torch_cpu, [param])
    torch_cpu.ts.clip_grad_norm_([param], 9.0)
    torch_cpu.lib.utils.swap_tensors(param, other)
    optimizer.step()
    assert (param.item(), other.item()) == (-5, -2)


def test_paddle_follows_a_parameter_whose_old_contents_live_on(paddle_cpu):
    d = paddle_cpu
    (param,) = params = with_grads(d, [1.0])
    optimizer, old = steady(d, params), param.detach()
    param._set_impl(d.tensor([50.0]))
    optimizer.step()
    assert (param.item(), old.item()) == (49, -2)


def test_the_clip_has_the_bits_of_the_lists_and_leaves_out_what_has_no_gradient(d, ops):
    grads = [normal(5000, 1), None, normal((3, 4), 2, dtype="bfloat16"), normal((), 3)]
    runs = [[d.parameter(0 * (grads[0] if g is None else g)) for g in grads] for _ in range(2)]
    for params in runs:
        d.set_grads(params, grads)
    own = d.ts.clip_grad_norm_(runs[0], 0.1)
    clip = d.ts.ClipGradByGlobalNorm(0.1, eps=1e-6)
    clip(runs[1] if d.name == "torch" else [(p, p.grad) for p in runs[1]])
    assert ops == ["clip_parameters", "clip"]
    assert_same_bits(d.numpy(own), d.numpy(clip.grad_norm))
    assert_same_bits(*([d.numpy(p.grad) for p in run if p.grad is not None] for run in runs))


def test_the_clip_sees_a_gradient_that_becomes_strided(d):
    (param,) = params = with_grads(d, np.ones((2, 2), np.float32))
    d.ts.clip_grad_norm_(params, 9.0)
    matrix = d.tensor([[6.0, 1.0, 0.0], [0.0, 1.0, 8.0]])
    d.set_grads(params, [matrix[:, ::2]])
    assert d.ts.clip_grad_norm_(params, 5.0).item() == 10
    assert d.numpy(param.grad).ravel() == pytest.approx([3, 0, 0, 4])


def test_the_clip_passes_over_a_first_parameter_that_has_no_memory(cpu):
    first, (second,) = cpu.parameter([1.0]), with_grads(cpu, [3.0, 4.0])
    if cpu.name == "paddle":
        first._clear_data()
    else:
        first = cpu.wrap(cpu.lib.empty(1, device="meta"))
    assert cpu.ts.clip_grad_norm_([first, second], 2.5).item() == 5
    assert values(cpu, second.grad) == pytest.approx([1.5, 2])


def test_autograd_hears_of_the_clipped_gradient_and_the_stepped_weight(cpu):
    def versions():
        name = "_version" if cpu.name == "torch" else "inplace_version"
        return np.array([getattr(t, name) for t in (param.grad, param)])

    (param,) = params = with_grads(cpu, [3.0, 4.0])
    optimizer = steady(cpu, params)
    before = versions()
    cpu.ts.clip_grad_norm_(params, 1.0)
    optimizer.step()
    assert (versions() - before).tolist() == [1, 1]


def test_paddles_handles_keep_no_memory_alive(paddle_cpu):
    d = paddle_cpu
    need_paddle(d, (3, 0), "a tensor on an array does not let go of it")
    arrays = [np.ones(4, np.float32), np.ones(4, np.float32)]
    param = d.wrap(d.fw.from_numpy(arrays[0]))
    d.set_grad(param, d.fw.from_numpy(arrays[1]))
    steady(d, [param])
    d.ts.clip_grad_norm_([param], 1.0)
    watched = list(map(weakref.ref, arrays))
    del param, arrays
    gc.collect()
    assert [array() for array in watched] == [None, None]
