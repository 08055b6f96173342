"""Starts real ranks on loopback. Each runs the cases of one module, and reports on each."""

import importlib
import json
import os
import socket
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import gpu_stand_in
from helpers import PYTHONPATH, get_driver

TIMEOUT = 240


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports


def launch(framework, size, module, folder, timeout=TIMEOUT, device="cpu"):
    """For each rank: its exit code, its output, and {case: a traceback or None}.

    With `device="cuda"`, which is for Paddle, each rank has a GPU of its own, and they use NCCL.
    """
    get_driver(framework)  # compiles the shim once
    endpoints = [f"127.0.0.1:{port}" for port in free_ports(size)]
    shared = os.environ | {
        "PYTHONPATH": PYTHONPATH,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": endpoints[0].partition(":")[2],
        "PADDLE_DISTRI_BACKEND": "gloo" if device == "cpu" else "nccl",
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "FLAGS_stop_check_timeout": "60",
    }
    shared |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"TMPDIR": str(folder)}
    python = [sys.executable, "-m", *(["gpu_stand_in"] if gpu_stand_in.library else [])]
    processes = []
    try:
        for rank, endpoint in enumerate(endpoints):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            own |= {} if device == "cpu" else {"FLAGS_selected_gpus": str(rank)}
            command = [*python, "ranks.launch", framework, module, folder, rank, size, device]
            with (folder / f"log{rank}").open("w") as log:
                options = {"env": shared | own, "cwd": folder, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(list(map(str, command)), **options))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(p.poll() is None for p in processes):
            time.sleep(0.1)
    finally:
        codes = [process.poll() for process in processes]
        for process in processes:
            process.kill()
            process.wait()
    reports = [folder / f"report{rank}" for rank in range(size)]
    return [
        (code, (folder / f"log{rank}").read_text(), json.loads(r.read_text()) if r.exists() else {})
        for rank, (code, r) in enumerate(zip(codes, reports, strict=True))
    ]


def assert_passed(ranks, case):
    """`ranks` is what `launch` has returned."""
    faults = [
        f"rank {rank}: {report[case]}\n{log[-2000:]}"
        for rank, (_, log, report) in enumerate(ranks)
        if report.get(case)
    ]
    assert not faults, "\n".join(faults)
    for code, log, report in ranks:
        assert case in report, f"it did not get this far (exit code {code}):\n{log[-2000:]}"


def cases_of(modules):
    """By name. Modules that are joined by "+" share a launch. One without a dot is in here."""
    return {
        name: case
        for module in (name if "." in name else f"ranks.{name}" for name in modules.split("+"))
        for name, case in vars(importlib.import_module(module)).items()
        if name.startswith("case_")
    }


def _give_each_paddle_group_a_store(paddle):
    """Paddle's gloo groups all meet under the same keys, so a new one may read an old address."""
    collective = paddle.distributed.collective
    create = collective._new_process_group_impl

    def create_apart(backend, store, rank, size, name, *others, **keywords):
        port = free_ports(1)[0] if rank == 0 else int(store.get(f"port of {name}"))
        own = paddle.base.core.TCPStore("127.0.0.1", port, rank == 0, 0, timeout=60)
        if rank == 0:
            store.set(f"port of {name}", str(port))
        return create(backend, own, rank, size, name, *others, **keywords)

    collective._new_process_group_impl = create_apart


class World:
    """What a case gets."""

    def __init__(self, d, folder, rank, size):
        self.d, self.folder, self.rank, self.size = d, folder, rank, size
        self.dist = d.lib.distributed
        if d.name == "torch":
            store = f"file://{folder / 'store'}"
            self.dist.init_process_group("gloo", store, timedelta(seconds=60), size, rank)
            self.group = self.dist.group.WORLD
        else:
            self.group = self.dist.init_parallel_env()
            if d.device == "cpu":
                _give_each_paddle_group_a_store(d.lib)
            else:
                gpu_stand_in.lend_fp8_dtypes(d.lib)

    def gather(self, value):
        return self.d.fw.ranks(None).gather_objects(value)

    def new_groups(self, memberships):
        """The one that this rank is in."""
        groups = [self.dist.new_group(members) for members in memberships]
        return next(
            g for g, members in zip(groups, memberships, strict=True) if self.rank in members
        )


def main(framework, module, folder, rank, size, device):
    d = get_driver(framework, device if device == "cpu" else f"cuda:{rank}")
    world = World(d, Path(folder), int(rank), int(size))
    report = {}
    for name, case in cases_of(module).items():
        try:
            case(world)
            faults = gpu_stand_in.take_faults()
            assert not faults, faults
            report[name] = None
        except BaseException:
            report[name] = traceback.format_exc()
        Path(folder, f"report{rank}").write_text(json.dumps(report))
        if report[name]:
            os._exit(1)  # the ranks are out of step now
    world.gather(None)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
