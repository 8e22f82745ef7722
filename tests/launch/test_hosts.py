"""Two torchrun agents on this machine stand for two hosts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests import fixtures
from tests.launch import slurm
from tests.launch.test_launch import _torchrun
from tests.parallel.test_pipeline import around
from tests.processes import alive, wait_for_step, wait_until
from truemesh.errors import InputError
from truemesh.launch.store import Mailbox
from truemesh.launch.torchrun import name_attempt
from truemesh.layers import Layer

STEPS = 40


@contextlib.contextmanager
def hosts(keys, logs, restarts=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = f"--master-addr 127.0.0.1 --master-port {port} --node-rank {{0}}"
    if restarts:
        meeting = (
            f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 --rdzv-conf is_host={{1}}"
        )
    torchrun = f"-m torch.distributed.run --nnodes 2 --max-restarts {restarts} {meeting}"
    agents, everyone = [], []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as file:
                flags = torchrun.format(index, int(index == 0)).split()
                command = [sys.executable, *flags, "-m", "truemesh", "train", *fixtures.flags(keys)]
                agents.append(psutil.Popen(command, stdout=file, stderr=file))
        wait_until(lambda: all(agent.children() for agent in agents), seconds=100)
        everyone = [[agent, *agent.children()] for agent in agents]
        yield everyone
    finally:
        restarted = [child for agent in agents if alive(agent) for child in agent.children()]
        for process in [*agents, *(process for host in everyone for process in host), *restarted]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for agent in agents:
            agent.wait()


def kill(host):
    for process in host:
        process.kill()


def cut_off(host):
    """No connection closes, as when a cable is pulled."""
    for process in host:
        process.send_signal(signal.SIGSTOP)


def kill_torchrun(host):
    host[0].kill()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("lose", "lost", "message"),
    [
        pytest.param(kill, 1, "its host is lost", marks=pytest.mark.slow),
        (cut_off, 1, "rank 1 has given no sign of life for 5 s"),
        pytest.param(cut_off, 0, "no sign of life for 5 s", marks=pytest.mark.slow),
        pytest.param(kill_torchrun, 1, "its host is lost", marks=pytest.mark.slow),
    ],
)
def test_a_lost_host_ends_the_run_and_a_restart_resumes_it(
    truemesh, awkward, tmp_path, monkeypatch, lose, lost, message
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    keys = awkward() | {"mesh.pp": 2, "train.steps": STEPS, "train.timeout": 5, "checkpoint.every": 2}
    out, logs = tmp_path / "run", [tmp_path / f"host-{index}.log" for index in range(2)]
    with hosts(keys | {"out": str(out)}, logs) as both:
        survivor = both[1 - lost]
        wait_for_step(survivor[0], out, 3)
        lose(both[lost])
        wait_until(lambda: not alive(survivor[0]), seconds=60)
        assert survivor[0].wait() != 0
    assert message in logs[1 - lost].read_text()
    assert len(fixtures.metrics(out)) < STEPS

    with hosts(keys | {"out": str(out)}, logs) as both:
        assert [host[0].wait(200) for host in both] == [0, 0]
    truemesh("train", "--out", tmp_path / "unbroken", keys=keys)
    assert fixtures.metrics(out) == fixtures.metrics(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_torchrun_restarts_the_run_by_itself(truemesh, awkward, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    keys, out = awkward() | {"mesh.pp": 2, "train.steps": STEPS, "checkpoint.every": 2}, tmp_path / "run"
    with hosts(keys | {"out": str(out)}, [tmp_path / "0.log", tmp_path / "1.log"], restarts=2) as both:
        wait_for_step(both[0][0], out, 3)
        kill(both[1][1:])
        assert [host[0].wait(200) for host in both] == [0, 0]
    assert "resumed after step" in "".join(log.read_text() for log in tmp_path.glob("*.log"))
    truemesh("train", "--out", tmp_path / "unbroken", keys=keys)
    assert fixtures.metrics(out) == fixtures.metrics(tmp_path / "unbroken")


def test_each_attempt_has_a_name_of_its_own_whoever_comes_first():
    store, names = dist.HashStore(), []
    for order in ([0, 1, 2], [2, 1, 0], [3, 1, 0, 2]):
        with ThreadPoolExecutor(4) as pool:
            futures = [(pool.submit(name_attempt, store, rank, len(order)), time.sleep(0.1))[0] for rank in order]
        names += {future.result() for future in futures}
    assert len(names) == len(set(names)) == 3


class Stuck(Layer):
    def forward(self, x, batch):
        time.sleep(100 * self.mesh.rank)
        return x


def stuck(mesh, small):
    return around(mesh, Stuck(mesh))


def test_a_stuck_rank_is_not_waited_for_without_end(truemesh, awkward, tmp_path):
    keys = awkward() | {"model.name": f"{__name__}:stuck", "mesh.tp": 2, "train.longest_wait": 5}
    said = truemesh("train", "--out", tmp_path, keys=keys, status=1).err
    assert "Timed out waiting 5000ms" in said and "error: Rank 1 is stuck" in said


@pytest.mark.timeout(60)
def test_a_large_value_goes_through_the_store_after_its_time_limit_and_leaves_nothing():
    limit, value = timedelta(seconds=1), os.urandom(9 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port = listening.getsockname()[1]
        server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listening.detach())

    def run(rank):
        mailbox = Mailbox(dist.TCPStore("127.0.0.1", port, timeout=limit), rank, 3)
        time.sleep(1.5 * (rank == 0))
        got = [mailbox.from_first(None if rank else each) for each in (value, "next")]
        assert mailbox.meet("end")
        return got

    with ThreadPoolExecutor(3) as pool:
        assert all(got == [value, "next"] for got in pool.map(run, range(3)))
    assert server.num_keys() < 8


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_slurm_example_on_a_bad_day():
    assert slurm.is_available(), "This test needs root, Slurm and munge. docs/clusters.md says what to install."
    subprocess.run(slurm.isolated("tests.launch.soak"), check=True, cwd=Path(__file__).parents[2])


class Refusing(Layer):
    def forward(self, x, batch):
        if self.mesh.rank == 1:
            raise InputError("a row that only this rank reads")
        return x


def refusing(mesh, small):
    return around(mesh, Refusing(mesh))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_bad_input_that_one_rank_meets_is_told_and_ends_the_run(awkward, tmp_path):
    keys = {"model.name": f"{__name__}:refusing", "mesh.tp": 2, "train.timeout": 5, "out": str(tmp_path)}
    joined = _torchrun(awkward() | keys)
    assert joined.returncode != 0 and joined.stderr.count("error: Rank 1: a row that only this rank reads") == 1


@pytest.mark.parametrize(("status", "requeues"), [(0, 0), (2, 0), (1, 5), (137, 5), (143, 5)])
def test_the_slurm_example_requeues_a_failure_only_so_often(tmp_path, status, requeues):
    """Stand-ins for Slurm's commands. SIGTERM comes at once here, so it would come as soon the next time."""
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@" >> calls; echo host'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    given = {f"SLURM_{name}": "7" for name in ("JOB_ID", "JOB_NODELIST", "NTASKS", "NTASKS_PER_NODE")}
    environment = given | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    ends = [subprocess.call(["bash", slurm.EXAMPLE], cwd=tmp_path, env=environment) for _ in range(requeues + 1)]
    assert ends == [0] * requeues + [status] and (tmp_path / "calls").read_text().count("requeue 7") == requeues


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_job_that_is_suspended_as_a_whole_goes_on(awkward, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    keys = awkward() | {"mesh.pp": 2, "train.steps": STEPS, "train.timeout": 5, "out": str(tmp_path)}
    with hosts(keys, [tmp_path / "0.log", tmp_path / "1.log"]) as (first, second):
        wait_for_step(first[0], tmp_path, 3)
        cut_off(first + second)
        time.sleep(8)
        for process in first + second:
            process.resume()
        assert first[0].wait(200) == second[0].wait(200) == 0
