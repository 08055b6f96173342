"""Two Paddle ranks with a GPU each, over NCCL."""

import functools

import pytest

from ranks.launch import assert_passed, cases_of, launch
from runs import Run

pytestmark = pytest.mark.gpu

JOBS = (
    "sharded+sharded_state+fp8+files+disagreements",
    "paddle_gpu.group_sharded_cases+paddle_gpu.auto_parallel_cases",
    "paddle_gpu.fleet_cases+paddle_gpu.fused_clip_cases",
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def run(d, modules):
        folder = tmp_path_factory.mktemp("ranks")
        Run(d, master_weights="remainder").train(range(6)).save(folder / "given.safetensors")
        return launch("paddle", 2, modules, folder, device="cuda")

    return run


@pytest.mark.parametrize(("modules", "case"), [(m, case) for m in JOBS for case in cases_of(m)])
def test_on_two_gpus(job, d, second, modules, case):
    assert_passed(job(d, modules), case)
