"""Tensors that are not on Paddle's current place: on another GPU, on the CPU, or pinned."""

import copy
import pickle

import numpy as np
import pytest

from helpers import INF, assert_same_bits, get_driver, normal, snapshot, values, with_grads

pytestmark = pytest.mark.gpu


@pytest.fixture(
    params=["GPU 1 under GPU 0", "GPU 0 under GPU 1", "GPU 1 under CPU", "CPU under GPU 0"]
)
def away(request, d):
    """A driver whose device is not the current one."""
    if "1" in request.param:
        request.getfixturevalue("second")
    device, current = request.param.lower().replace("gpu ", "gpu:").split(" under ")
    d.lib.set_device(current)
    yield get_driver("paddle", device.replace("gpu", "cuda"))
    assert d.lib.get_device() == current


def everything(d, folder, kind):
    """Each public call, on weights of several dtypes and layouts."""
    params = [d.parameter(normal(5, 1)), d.parameter(normal(3, 2, dtype="bfloat16"))]
    params += [d.parameter(normal((2, 3), 3)), d.parameter(normal(2, 4))]
    optimizer = d.optimizer(params, kind, grad_clip=d.ts.ClipGradByGlobalNorm(0.1))
    scaler, found = d.scaler(init_scale=2.0), []
    for step in range(3):
        turned = d.fw.permute(d.tensor(normal((3, 2), step)), (1, 0))
        first = [INF] * 5 if step == 1 else normal(5, step)
        d.set_grads(params, [first, normal(3, step, dtype="bfloat16"), turned, None])
        found.append(d.numpy(scaler.scale(d.tensor([3.0]))))
        if step == 2:
            scaler.unscale_(optimizer)
            found.append(d.numpy(d.ts.grad_norm(params, per_tensor=True)))
            found.append(d.numpy(d.ts.clip_grad_norm_(params, 0.2)))
        scaler.step(optimizer)
        scaler.update()
        found += [d.numpy(optimizer.grad_norm), len(optimizer.nonfinite_parameters())]
    assert set(d.fw.devices([*params, optimizer.grad_norm])) == {d.place()}

    state = optimizer.state_dict()
    assert {d.fw.device(v) for key, v in state.items() if "moment" in key} == {d.place()}
    with d.fw.working_on(d.place()):  # Paddle 2.6 saves only from CUDA's current device
        d.lib.empty([1])
        d.lib.save(state, str(folder / "state"))
    optimizer.set_state_dict(d.lib.load(str(folder / "state")))
    optimizer.set_state_dict(optimizer.state_dict())
    scaler.load_state_dict(pickle.loads(pickle.dumps(scaler.state_dict())))
    model = d.lib.nn.ParameterList(params)
    d.ts.save_checkpoint(folder / "checkpoint", model, optimizer, scaler)
    d.ts.load_checkpoint(folder / "checkpoint", model, optimizer, scaler)
    return [*found, *snapshot(d, optimizer, params), copy.copy(scaler).get_scale()]


@pytest.fixture
def expected(d, tmp_path):
    return everything(d, tmp_path, "AdamW")


def test_every_call_gives_the_bits_of_the_current_gpu(expected, away, tmp_path):
    assert_same_bits(everything(away, tmp_path, "AdamW"), expected)


def test_a_step_leaves_cuda_on_its_device(away):
    """Some methods of Paddle 2.6, such as `clear_gradient`, run wherever CUDA was left."""
    away.lib.zeros([1])
    before = away.lib.base.core.get_cuda_current_device_id()
    params = with_grads(away, [6])
    away.scaler().step(away.optimizer(params))
    away.ts.clip_grad_norm_(params, 1.0)
    assert away.lib.base.core.get_cuda_current_device_id() == before


def test_the_sharded_optimizer(away):
    params = with_grads(away, [6], [8])
    clip = away.ts.ClipGradByGlobalNorm(1.0)
    optimizer = away.optimizer(params, "Distributed", lr=1.0, grad_clip=clip)
    away.scaler(init_scale=2.0).step(optimizer)
    assert optimizer.grad_norm.item() == 5
    assert [values(away, param) for param in params] == [pytest.approx([-1])] * 2
    assert set(away.fw.devices(params)) == {away.place()}


def test_the_sharded_optimizer_loads_whole_state_from_its_own_device(away):
    def fresh():
        params = with_grads(away, [[2, 4], [6, 8]], [10])
        return params, away.optimizer(params, "Distributed", betas=(0.5, 0.5))

    _, optimizer = fresh()
    plain = away.optimizer(with_grads(away, [[2, 4], [6, 8]], [10]), betas=(0.5, 0.5))
    optimizer.step()
    plain.step()
    expected = optimizer.state_dict()
    _, optimizer = fresh()
    optimizer.set_state_dict(plain.state_dict())
    moments = [
        [values(away, tensor) for key, tensor in state.items() if "moment1" in key]
        for state in (optimizer.state_dict(), expected)
    ]
    assert moments[0] == moments[1] and len(moments[0]) == 2


@pytest.mark.parametrize("kind", ["AdamW", "Distributed"])
@pytest.mark.parametrize("set_to_zero", [True, False])
def test_clear_grad(away, kind, set_to_zero):
    (param,) = params = with_grads(away, [6, 8])
    away.optimizer(params, kind).clear_grad(set_to_zero)
    if set_to_zero and kind == "AdamW":
        assert values(away, param.grad) == [0, 0]
    else:
        assert param.grad is None


def test_the_scalers_tensors_that_trainers_read_and_assign(away):
    params, scaler = with_grads(away, [6], [INF]), away.scaler(init_scale=2.0)
    optimizer = away.optimizer(params)
    scaler._scale = away.tensor(8.0)
    scaler.unscale_(optimizer)
    assert values(away, params[0].grad) == [0.75]
    assert scaler._found_inf.item()
    scaler._found_inf = away.tensor(np.array(True))
    scaler.step(optimizer)
    scaler.update()
    assert (scaler._scale.item(), optimizer.skipped_steps.item()) == (4, 1)


def test_a_rate_that_is_changed_and_a_weight_without_elements(away):
    params = with_grads(away, [6], np.zeros((0, 2), np.float32))
    optimizer = away.optimizer(params, "Adam", lr=1.0, capturable=True)
    optimizer.step()
    optimizer.set_lr(0.5)
    optimizer.sync_hyperparameters()
    optimizer.set_state_dict(optimizer.state_dict())
    optimizer.step()
    assert values(away, params[0]) == pytest.approx([-1.5])


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_sparse_gradient(away, repeats):
    paddle = away.lib
    weight = away.parameter([[0], [0]])
    with away.fw.working_on(away.place()):
        rows = paddle.to_tensor([1] * repeats, place=away.place())
        paddle.nn.functional.embedding(rows, weight, sparse=True).sum().backward()
    assert away.ts.grad_norm(weight).item() == repeats
    away.optimizer([weight], "Adam", lr=1.0).step()
    assert values(away, weight) == [[0], [pytest.approx(-1)]]


def test_lazy_mode_steps_only_the_rows_of_a_sparse_gradient(away):
    paddle, weight = away.lib, away.parameter([[1], [1], [1]])
    optimizer = away.optimizer([weight], "SGD", lr=0.5, weight_decay=1.0, lazy_mode=True)
    for _ in range(2):
        with away.fw.working_on(away.place()):
            rows = paddle.to_tensor([2, 0, 2], place=away.place())
            paddle.nn.functional.embedding(rows, weight, sparse=True).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert values(away, weight) == [[-0.5], [1], [-1.25]]


def test_fp8(away):
    layer = away.ts.fp8.Linear(2, 1)
    layer.weight, layer.bias = away.parameter([[1], [2]]), away.parameter([4])
    for quantizer in layer.sublayers():
        quantizer.__init__(fp8_format=quantizer.format, device=away.place())
    y = layer(away.tensor([[[8, 1]]]))
    away.ts.fp8.update_scales(layer)
    assert (y.item(), layer.input_quantizer.scale.item()) == (pytest.approx(14), 56)
    assert away.fw.device(y) == away.place()


def test_a_view_is_a_view(away):
    flat = away.fw.full(6, 1, "float32", away.place())
    away.fw.clear(away.fw.view(flat, 2, [1, 2]))
    assert values(away, flat) == [1, 1, 0, 0, 1, 1]


def test_pinned_weights_and_gradients_are_stepped_where_they_are(d):
    def pinned(numbers):
        return d.lib.to_tensor(np.float32(numbers), place=d.lib.CUDAPinnedPlace())

    params = [d.wrap(pinned([0, 0])), *with_grads(d, [12])]
    d.set_grad(params[0], pinned([3, 4]))
    addresses = [param.data_ptr() for param in params]
    assert d.ts.clip_grad_norm_(params, 6.5).item() == 13
    d.optimizer(params, "Adam", lr=1.0, grad_clip=d.ts.ClipGradByGlobalNorm(1.0)).step()
    assert values(d, params[0].grad) == pytest.approx([1.5, 2])
    assert values(d, params[0]) + values(d, params[1]) == pytest.approx([-1] * 3)
    d.fw.assign(params[0].detach(), d.tensor([5, 6]))
    assert values(d, params[0]) == [5, 6]
    d.fw.clear(params[0].detach())
    assert values(d, params[0]) == [0, 0]
    assert [param.data_ptr() for param in params] == addresses


def test_a_model_that_moves_takes_its_state_along(d, second):
    layer = d.lib.nn.Linear(1, 1, bias_attr=False)
    optimizer = d.optimizer(layer.parameters(), betas=(0.5, 0.5))
    for home, moment in ((get_driver("paddle"), 0.5), (d, 0.75), (second, 0.875)):
        home.fw.drop_gradient(layer.weight)
        d.fw.convert(layer.weight, None, home.place())._share_underline_tensor_to(layer.weight)
        home.set_grads([layer.weight], [[[1]]])
        optimizer.step()
        assert home.fw.device(layer.weight) == home.place()
        assert d.state(optimizer, layer.weight)["exp_avg"] == moment
