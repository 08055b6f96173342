"""`python -m twinstep run`."""

import os
import signal
import subprocess
import sys

import pytest

from helpers import PYTHONPATH, get_driver, run_python
from ranks.launch import free_ports

RUN = ("-m", "twinstep", "run")

ABOUT_ITSELF = """
import os, signal, sys
print(__name__, sys.argv, sys.path, getattr(__spec__, "name", None), sys.flags, sys.warnoptions)
print(sorted({"numpy", "torch", "paddle", "twinstep"} & sys.modules.keys()))
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], input())
print(os.environ.get("CUSTOMIZED"), sys.modules["sitecustomize"].__file__)
raise SystemExit(int(sys.argv[1]) or 1 / 0)
"""


@pytest.mark.parametrize(
    ("options", "target", "code"),
    [([], ["script.py"], 3), (["-uO", "-W", "ignore"], ["-m", "script"], 0)],
)
def test_the_script_sees_what_it_sees_in_a_plain_run(tmp_path, options, target, code):
    (tmp_path / "script.py").write_text(ABOUT_ITSELF)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import os; os.environ['CUSTOMIZED'] = str(os.getpid() > 0)"
    )

    def outcome(*runner):
        arguments = *options, *runner, *target, code, "--help", "-m", "two words"
        env = {"PYTHONPATH": f"{site}{os.pathsep}{PYTHONPATH}"}
        result = run_python(*arguments, env=env, check=False, cwd=tmp_path, input="typed\n")
        return result.returncode, result.stdout, result.stderr

    assert outcome(*RUN) == outcome()
    assert outcome()[0] == (code or 1) and "typed\nTrue" in outcome()[1]


@pytest.mark.parametrize(("handler", "code"), [("signal.SIG_DFL", -15), ("lambda *_: exit(9)", 9)])
def test_a_signal_reaches_the_script(handler, code):
    script = f"import signal; signal.signal(15, {handler}); print(flush=True); input()"
    command, env = [sys.executable, *RUN, "-c", script], os.environ | {"PYTHONPATH": PYTHONPATH}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        assert child.wait(60) == code


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "name a script"), (("-I", "x.py"), "needs PYTHONPATH"), (("absent.py",), "can't open")],
)
def test_a_wrong_command_says_what_is_wrong(arguments, words):
    result = run_python(*RUN, *arguments, check=False)
    assert result.returncode and words in result.stderr


def test_a_module_of_the_scripts_own_may_be_called_paddle(tmp_path):
    (tmp_path / "paddle.py").write_text("WIDTH = 4")
    result = run_python(*RUN, "-c", "import paddle; print(paddle.WIDTH)", cwd=tmp_path)
    assert result.stdout == "4\n" and "twinstep: replaced nothing" in result.stderr


SPAWNS = """
import multiprocessing, sys, twinstep

def child():
    from torch.optim import AdamW
    import torch
    AdamW([torch.zeros(1, requires_grad=True)]).step()

if __name__ == "__main__":
    with twinstep.patch():
        (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    sys.exit(process.exitcode or "torch" in sys.modules or "paddle" in sys.modules)
"""


def test_patch_imports_no_framework_and_reaches_a_spawned_child(tmp_path):
    get_driver("torch")
    (script := tmp_path / "script.py").write_text(SPAWNS)
    assert "twinstep: replaced torch.optim.AdamW" in run_python(script).stderr


TORCH_RANK = """
import datetime, sys, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.full((1, 4), 1.0 + dist.get_rank())).sum().backward()
norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
optimizer.step()
moment = optimizer.state[model.bias]["exp_avg"].full_tensor() * norm
layer = torch.nn.Linear(4, 4)
zero = ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD, lr=1.0, momentum=0.5)
for _ in range(2):
    layer.weight.grad, layer.bias.grad = torch.ones(4, 4), torch.ones(4)
    before = layer.bias.sum() + layer.weight.sum()
    zero.step()
moved = before - layer.bias.sum() - layer.weight.sum()
with open(f"rank{dist.get_rank()}", "w") as file:
    numbers = (round(x.item(), 2) for x in (norm**2, moment[-1], moved))
    dtype = optimizer.state[model.bias]["exp_avg"].dtype
    print("paddle" in sys.modules, *numbers, dtype, file=file)
# The mesh keeps gloo's threads alive, and one that frees a tensor while Python exits aborts the
# process: https://github.com/pytorch/pytorch/pull/179291
time.sleep(1)
dist.destroy_process_group()
"""


def test_under_torchrun(tmp_path):
    get_driver("torch")
    (tmp_path / "script.py").write_text(TORCH_RANK)
    (port,) = free_ports(1)
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    arguments = *launcher, f"--master-port={port}", "--local-addr=127.0.0.1", *RUN
    arguments += "--moment-dtype", "bfloat16", "script.py"
    result = run_python(*arguments, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path)
    for rank in range(2):
        assert (tmp_path / f"rank{rank}").read_text() == "False 40.0 0.1 30.0 torch.bfloat16\n"
    assert result.stderr.count("twinstep: replaced torch.optim.AdamW") == 1
    assert "replaced torch.optim.SGD.step" in result.stderr and ".step stock" not in result.stderr
    assert "clip_grad_norm_ stock: a gradient is sparse or spread over ranks" in result.stderr


PADDLE_RANK = """
import sys, paddle
paddle.distributed.init_parallel_env()
rank, layer = paddle.distributed.get_rank(), paddle.nn.Linear(1, 1)
optimizer = getattr(paddle.optimizer, "SGD")(1.0, layer.parameters())
model = paddle.DataParallel(layer)
(model(paddle.ones([1, 1])).sum() * (1 + rank)).backward()
optimizer.step()
with open(f"rank{rank}", "w") as file:
    print("_twinstep" in vars(optimizer), "torch" in sys.modules, layer.bias.item(), file=file)
"""


def test_under_paddles_launcher(tmp_path):
    get_driver("paddle")
    (tmp_path / "script.py").write_text(PADDLE_RANK)
    launcher = "-m", "paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1"
    env = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo", "POD_IP": "127.0.0.1"}
    run_python(*RUN, *launcher, "script.py", env=env, cwd=tmp_path)
    for rank in range(2):
        expected = "True False -1.5\n"
        assert (tmp_path / f"rank{rank}").read_text() == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--moment-dtype", "int4"], "invalid choice: 'int4'"), (["--skip-spike"], "unrecognized")],
)
def test_a_wrong_flag_fails_before_the_script_starts(flags, words):
    result = run_python(*RUN, *flags, "-c", "print('started')", check=False)
    assert result.returncode == 2 and words in result.stderr and not result.stdout


def test_the_help_explains_each_flag():
    words = "--moment-dtype", "--master-weights", "--offload-state", "--skip-spikes", "--no-fuse"
    output = run_python(*RUN, "--help").stdout
    assert all(word in output for word in (*words, "Runs a PyTorch or Paddle script unedited"))


STEPS_IN_A_CHILD = """
import subprocess, sys
print(sys.argv[1:])
subprocess.run([sys.executable, "-c", '''
import torch
weight = torch.zeros(32000, dtype=torch.bfloat16, requires_grad=True)
weight.grad = torch.ones_like(weight)
torch.optim.AdamW([weight]).step()
'''], check=True)
"""


def test_flags_reach_a_child_whose_last_line_gives_the_totals():
    get_driver("torch")
    flags = "--moment-dtype", "int8", "--master-weights=stochastic", "--offload-state"
    result = run_python(*RUN, *flags, "--skip-spikes", "-c", STEPS_IN_A_CHILD, "--no-fuse")
    assert result.stdout == "['--no-fuse']\n"
    given = (
        "moment_dtype='int8', master_weights='stochastic', offload_state=True, skip_spikes=Spike"
    )
    assert f"AdamW.step with twinstep's, with {given}" in result.stderr
    line = "took 1 step and skipped 0; the state took 68.0 kB, and stock's would take 128.0 kB"
    assert f"twinstep: {line}\n" in result.stderr
