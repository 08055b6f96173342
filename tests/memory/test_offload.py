"""`offload_state=True`."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import gpu_stand_in
from emulated_gpu import EmulatedGpu
from helpers import KINDS, assert_same_bits, get_driver, load_state, normal, snapshot, with_grads
from runs import Run
from twinstep import _core
from twinstep.core.checkpoint import tensor_file
from twinstep.tools.drivers import FRAMEWORKS

FORMATS = [
    {},
    {"master_weights": "remainder", "moment_dtype": "bfloat16"},
    {"master_weights": "stochastic", "moment_dtype": "int8"},
]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_gpu(request):
    return request.param


@pytest.fixture(params=FRAMEWORKS)
def offloading(request, any_gpu):
    """A driver for which `offload_state=True` has an effect."""
    if any_gpu == "cuda":
        yield get_driver(request.param, "cuda")
        return
    d = get_driver(request.param)
    with EmulatedGpu(seed=1) as gpu, gpu.offloading(d.fw):
        yield d


@pytest.fixture
def emulated(cpu):
    with EmulatedGpu(seed=1) as gpu, gpu.offloading(cpu.fw):
        yield gpu


def state_buffers(optimizer):
    return [buffer for site in optimizer._engine._plan.buffers.values() for buffer in site]


def arrays_in(d, state_dict):
    """All tensors of a state dict, in its order."""
    if isinstance(state_dict, dict):
        return [array for value in state_dict.values() for array in arrays_in(d, value)]
    return [d.numpy(state_dict)] if d.fw.is_tensor(state_dict) else []


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "Distributed"])
def test_the_bits_and_files_are_those_without_offload(offloading, tmp_path, kind, options):
    d = offloading
    plain, offloaded = (Run(d, kind=kind, offload_state=on, **options) for on in (False, True))
    for run, name in ((plain, "plain"), (offloaded, "offloaded")):
        run.train(range(6)).save(tmp_path / name)
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "offloaded").read_bytes()
    resumed = Run(d, 1, kind=kind, offload_state=True, **options).load(tmp_path / "plain")
    for run in (plain, offloaded, resumed):
        assert_same_bits(run.train([6, 7]).everything(), plain.everything())


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_state_dicts_pass_in_both_directions(offloading, options):
    d, runs = offloading, []
    for on in (True, False, True):
        with d.lib.utils.unique_name.guard() if d.name == "paddle" else d.fw.no_grad():
            runs.append(Run(d, offload_state=on, **options))
    first, plain, last = runs
    load_state(plain.optimizer, saved := first.train(range(6)).optimizer.state_dict())
    load_state(last.optimizer, plain.optimizer.state_dict())
    for run in (plain, last):
        assert_same_bits(arrays_in(d, run.optimizer.state_dict()), arrays_in(d, saved))


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_gpu_holds_only_step_counts_and_never_waits(framework, options):
    d = get_driver(framework, "cuda")
    params = with_grads(d, normal(5000, dtype="bfloat16"), normal(70))
    optimizer, scaler = (
        d.optimizer(params, grad_clip=1.0, offload_state=True, **options),
        d.scaler(),
    )
    scaler.step(optimizer)
    scaler.update()
    with gpu_stand_in.no_host_waits():
        for _ in range(4):
            scaler.step(optimizer)
            scaler.update()
    on_gpu = [b for b in state_buffers(optimizer) if d.fw.is_gpu(d.fw.device(b))]
    assert [d.fw.numel(buffer) for buffer in on_gpu] == [2 * _core.HEADER_WORDS]


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_gpu_refuses_host_memory_that_is_not_pinned(framework):
    d = get_driver(framework, "cuda")
    optimizer = d.optimizer(with_grads(d, normal(5000)), offload_state=True)
    optimizer.step()
    calls = []
    with mock.patch.object(d.fw, "run", lambda *call: calls.append(call)):
        optimizer.step()
    op, device, tensors, numbers = calls[0]
    header, moments = tensors.buffers
    pageable = d.fw.full(d.fw.numel(moments), 0, "float32", d.fw.host)
    with pytest.raises(ValueError, match=r"buffers\[1\] must be on GPU 0 or in pinned memory"):
        d.fw.run(op, device, tensors._replace(buffers=[header, pageable]), numbers)


def test_pinned_memory_comes_in_two_exact_pieces_and_is_given_back(cpu, emulated):
    before = emulated.settings.pinnable_bytes
    params = with_grads(cpu, *(normal(4800, dtype="bfloat16") for _ in range(50)))
    optimizer = cpu.optimizer(params, grad_clip=1.0, offload_state=True)
    for _ in range(4):
        optimizer.step()
    assert (emulated.settings.pinned_pieces, emulated.settings.waits) == (2, 0)
    assert before - emulated.settings.pinnable_bytes == 12 * 4800 * 50
    emulated.settings.lags = 1
    optimizer.step()  # which must finish before its memory goes
    # A real GPU's allocator reuses memory in the order of the stream, and the host's does not.
    device_memory = state_buffers(optimizer)[0], optimizer._engine._buffers
    del optimizer
    gc.collect()
    assert (emulated.settings.pinned_pieces, emulated.settings.pinnable_bytes) == (0, before)
    assert cpu.numpy(device_memory[0])[0] == 5  # the first step count


def test_too_little_pinned_memory_loses_nothing(cpu, emulated):
    runs = [with_grads(cpu, normal(4800, dtype="bfloat16"), normal(4800)) for _ in range(2)]
    optimizers = [
        cpu.optimizer(p, offload_state=on) for p, on in zip(runs, (False, True), strict=True)
    ]
    for params, optimizer in zip(runs, optimizers, strict=True):
        cpu.set_grads(params, [None, normal(4800)])
        optimizer.step()
        cpu.set_grads(params, [normal(4800, dtype="bfloat16"), normal(4800)])
    emulated.settings.pinnable_bytes = 10 * 4800  # enough for the moments, but not for the master
    with pytest.raises(MemoryError, match=r"could not pin .* GiB of host memory"):
        optimizers[1].step()
    assert_same_bits(*map(snapshot, (cpu, cpu), optimizers, runs))
    gc.collect()
    assert emulated.settings.pinnable_bytes == 10 * 4800
    emulated.settings.pinnable_bytes = 12 * 4800
    for optimizer in optimizers:
        optimizer.step()
    assert_same_bits(*map(snapshot, (cpu, cpu), optimizers, runs))


def shown_moment(d, optimizer, param):
    if d.name == "torch":
        return optimizer.state[param]["exp_avg"].clone()
    return optimizer._accumulators["moment1"][param.name]


@pytest.mark.parametrize("moment_dtype", ["float32", "int8"])
@pytest.mark.parametrize("way", ["state dict", "file", "state", "pickle"])
def test_whatever_reads_state_waits_for_the_last_step(cpu, emulated, tmp_path, way, moment_dtype):
    """It compares moments alone. A copy from a real GPU waits by itself, and one from here not."""
    found = []
    for lags in (0, 1):
        run = Run(cpu, offload_state=True, moment_dtype=moment_dtype).train([0, 2, 3, 4])
        emulated.settings.lags = lags
        run.optimizer.step()
        if way == "file":
            run.save(tmp_path / "file")
            found.append(tensor_file.read(tmp_path / "file")[0]["exp_avg/out.bias"].array.copy())
        elif way == "state":
            found.append(cpu.numpy(shown_moment(cpu, run.optimizer, run.params["out.bias"])))
        else:
            saved = run.optimizer.__getstate__()["_engine"][1] if way == "pickle" else None
            arrays = arrays_in(cpu, saved or run.optimizer.state_dict())
            found.append([array for array in arrays if array.ndim == 2])
    assert len(found[0])
    assert_same_bits(*found)


def test_a_load_waits_for_the_last_step(cpu, emulated):
    params = with_grads(cpu, normal(100))
    optimizer, other = (cpu.optimizer(params, offload_state=on) for on in (True, False))
    for each in (optimizer, optimizer, other):
        each.step()
    emulated.settings.lags = 1
    optimizer.step()
    load_state(optimizer, other.state_dict())
    assert_same_bits(*(cpu.state(each, params[0]) for each in (optimizer, other)))


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_captured_step_reaches_the_host(cpu, emulated, options):
    runs = [Run(cpu, capturable=True, offload_state=on, **options) for on in (True, False)]
    for run in runs:
        run.train([4])
        run.optimizer.step()
    with emulated.capture(cpu.fw) as replay:
        runs[0].optimizer.step()
        with pytest.raises(RuntimeError, match="cannot be captured"):
            runs[0].optimizer.state_dict()
    for _ in range(3):
        replay()
        runs[0].optimizer.state_dict()
        runs[1].optimizer.step()
    assert_same_bits(*(run.everything() for run in runs))


def test_memory_that_is_dropped_during_a_capture_is_freed_later(cpu, emulated):
    optimizers = [cpu.optimizer(with_grads(cpu, normal(9)), offload_state=True) for _ in range(2)]
    for index in range(2):
        optimizers[index].step()
    with emulated.capture(cpu.fw):
        del optimizers[0]
        gc.collect()
    assert emulated.settings.pinned_pieces == 2
    del optimizers[0]
    gc.collect()
    assert emulated.settings.pinned_pieces == 0


def test_memory_that_another_thread_drops_is_freed_later(cpu, emulated):
    optimizers = [cpu.optimizer(with_grads(cpu, normal(9)), offload_state=True) for _ in range(2)]
    optimizers[0].step()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (optimizers.pop(0) and None, gc.collect())).result()
    assert (emulated.settings.pinned_pieces, emulated.settings.waits) == (1, 0)
    optimizers[0].step()
    assert emulated.settings.pinned_pieces == 1


@pytest.mark.parametrize("offload", [False, True])
def test_torch_loads_a_full_state_dict_that_it_wants_on_one_device(any_gpu, offload):
    d = get_driver("torch", "cuda" if any_gpu == "cuda" else "cpu")
    from torch.distributed.checkpoint import state_dict as states

    def trained(steps):
        params = with_grads(d, normal(300, dtype="bfloat16"), normal(0))
        optimizer = d.ts.FusedAdamW(params, moment_dtype="int8", offload_state=offload)
        for _ in range(steps):
            optimizer.step()
        return d.lib.nn.ParameterList(params), optimizer

    def note_devices(optimizer, saved):
        tensors = [t for entry in saved["state"].values() for t in entry.values() if t.ndim]
        devices.update(tensor.device for tensor in tensors)
        loans.extend(held.packed.loan for held in by_param().values() if held.packed)

    options = states.StateDictOptions(full_state_dict=True)
    (model, first), (other, second), devices, loans = trained(3), trained(1), set(), []
    by_param = lambda: second._engine.store.by_param  # noqa: E731
    with second.register_state_dict_post_hook(note_devices):
        saved = states.get_optimizer_state_dict(model, first, options=options)
        states.set_optimizer_state_dict(other, second, saved, options=options)
    assert len(devices) == 1
    assert any(loans) == (offload and any_gpu == "cuda")  # A loan is on the host.
    assert_same_bits(*(arrays_in(d, each.state_dict()) for each in (first, second)))


def test_it_has_no_effect_on_a_cpu(cpu):
    runs = [Run(cpu, offload_state=on).train(range(4)) for on in (False, True)]
    assert_same_bits(*(run.everything() for run in runs))
    param = runs[1].params["out.bias"]
    if cpu.name == "torch":
        assert type(runs[1].optimizer.state[param]["exp_avg"]) is cpu.lib.Tensor
    with pytest.raises(TypeError, match="offload_state must be True or False"):
        cpu.optimizer([param], offload_state="cpu")
    with pytest.raises(ValueError, match="offload_state belongs to the whole optimizer"):
        cpu.optimizer([{"params": [param], "offload_state": True}])
