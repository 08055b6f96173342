"""The CUDA back end's host code, against the emulator's runtime."""

import numpy as np
import pytest

from helpers import assert_same_bits, normal, snapshot, with_grads
from twinstep.tools import reference

STEP = ["upload", "measure", "decide", "update", "update_scale"]


def whole_step(d, gpu, sizes, group_each=False, dtypes=("bfloat16",)):
    grads = [normal(size, i, dtype=dtypes[i % len(dtypes)]) for i, size in enumerate(sizes)]
    scales = [1 + i * group_each for i in range(len(sizes))]
    params = with_grads(d, *grads)
    groups = [{"params": [p], "lr_scale": float(s)} for p, s in zip(params, scales, strict=True)]
    optimizer = d.optimizer(
        groups if group_each else params, grad_clip=d.ts.ClipGradByGlobalNorm(1.0)
    )
    scaler = d.scaler(init_scale=1.0)
    gpu.launches()
    scaler.step(optimizer)
    scaler.update()

    clip = reference.Clip(1.0)
    pairs = zip(grads, scales, strict=True)
    expected = [reference.Parameter(0 * g, 1e-3 * s, decay=0.01, clip=clip) for g, s in pairs]
    reference.Optimizer(expected).step(grads)
    assert_same_bits([d.numpy(p) for p in params], [p.weight for p in expected])
    return gpu.launches()


@pytest.mark.parametrize(
    ("sizes", "group_each"),
    [([1], False), ([300_000, 5], False), ([7] * 400, False), ([7] * 400, True)],
    ids=["one", "large", "400", "400 groups"],
)
def test_a_whole_step_is_five_launches(cpu, gpu, sizes, group_each):
    assert [launch.kernel for launch in whole_step(cpu, gpu, sizes, group_each)] == STEP


@pytest.mark.parametrize(("group_each", "most_uploads"), [(False, 3), (True, 6)])
def test_more_tensors_add_only_uploads_and_share_blocks(cpu, gpu, group_each, most_uploads):
    """How many it takes depends on how many parts of the addresses are alike."""
    launches = whole_step(cpu, gpu, [256] * 1000, group_each)
    kernels = [launch.kernel for launch in launches]
    assert kernels in [["upload"] * more + STEP for more in range(most_uploads)]
    assert launches[-4].blocks == 250


def test_an_odd_tensor_costs_only_a_launch_over_itself(cpu, gpu):
    dtypes = "bfloat16", "float32", "bfloat16", "bfloat16", "float64"
    launches = whole_step(cpu, gpu, [9 * 4096, 768, 10 * 4096, 4096, 5], dtypes=dtypes)
    assert [(launch.is_general, launch.blocks) for launch in launches[3:-1]] == [
        (False, 40),  # 20 tiles, in eighths, and 4 warps to a block
        (False, 2),
        (True, 2),
    ]


def test_a_small_model_gets_several_warps_for_a_tile_and_a_large_one_does_not(torch_cpu, gpu):
    gpu.settings.only_outer_blocks = 1
    warps = []
    for tiles in (576, 6000, 16384):  # LoRA, ResNet-50, and half of GPT-2
        weight = torch_cpu.lib.empty(tiles * 4096, requires_grad=True)
        weight.grad = torch_cpu.lib.empty(tiles * 4096)
        torch_cpu.optimizer([weight], "SGD").step()
        warps.append(4 * gpu.launches()[-1].blocks)
    assert warps == [576 * 8, 6000 * 4, 16384]


def test_an_old_driver_gets_arguments_of_at_most_4_kb(cpu, gpu):
    gpu.settings.driver_version = 12000
    launches = whole_step(cpu, gpu, [7] * 400, group_each=True)
    assert max(launch.argument_bytes for launch in launches) <= 4096


def test_launches_go_to_the_tensors_device_and_the_callers_stream(cpu, gpu):
    gpu.settings.tensor_device, gpu.settings.stream = 1, 0x7F0012345678
    launches = whole_step(cpu, gpu, [5])
    assert {(launch.device, launch.stream) for launch in launches} == {(1, 0x7F0012345678)}
    assert gpu.settings.current_device == 0


@pytest.mark.parametrize("current", [-1, 0, 1], ids=["no context", "another device", "the same"])
def test_a_step_leaves_the_threads_context_as_it_was_and_creates_no_other(cpu, gpu, current):
    gpu.settings.tensor_device, gpu.settings.current_device = 1, current
    whole_step(cpu, gpu, [5])
    assert gpu.settings.current_device == current
    assert gpu.settings.selected_devices == (0 if current == 1 else 0b10)


def test_the_other_operations_launch_counts(cpu, gpu):
    params = with_grads(cpu, *[[1.0]] * 400)
    optimizer = cpu.optimizer(params)
    for call, kernels in [
        (optimizer.step, ["upload", "decide", "update"]),
        (lambda: cpu.ts.grad_norm(params), STEP[:3]),
        (lambda: cpu.ts.clip_grad_norm_(params, 1), [*STEP[:3], "clip"]),
    ]:
        call()
        assert [launch.kernel for launch in gpu.launches()] == kernels


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fail_launch": 1, "fail_with": 719}, "launch the upload kernel: launch failure"),
        ({"fail_launch": 2, "fail_with": 209}, r"measure kernel.*ARCHS=8\.6 pip install"),
        ({"fail_launch": 1, "fail_with": 222}, r"not built for this GPU.*ARCHS=8\.6 pip install"),
        ({"driver_version": 0}, "NVIDIA driver"),
        ({"tensor_device": 5}, "invalid device"),
    ],
)
def test_a_runtime_error_is_raised_and_the_device_restored(cpu, gpu, settings, words):
    gpu.settings.tensor_device = 1
    params = with_grads(cpu, np.ones(9, np.float32))
    optimizer = cpu.optimizer(params, skip_nonfinite=True)
    optimizer.step()
    before = snapshot(cpu, optimizer, params)
    for name, value in settings.items():
        setattr(gpu.settings, name, value)
    with pytest.raises(RuntimeError, match=words):
        optimizer.step()
    assert gpu.settings.current_device == 0
    assert_same_bits(snapshot(cpu, optimizer, params), before)
