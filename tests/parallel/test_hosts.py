"""Two torchrun agents on this machine stand for two hosts."""

import contextlib
import signal
import socket
import sys

import psutil
import pytest

from tests import fixtures
from tests.processes import alive, wait_for_step, wait_until

STEPS = 40


@contextlib.contextmanager
def hosts(keys, logs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
    agents, everyone = [], []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, *torchrun, str(index), "-m", "truemesh", "train", *fixtures.flags(keys)]
                agents.append(psutil.Popen(command, stdout=file, stderr=file))
        wait_until(lambda: all(agent.children() for agent in agents), seconds=100)
        everyone = [[agent, *agent.children()] for agent in agents]
        yield everyone
    finally:
        for process in [*agents, *(process for host in everyone for process in host)]:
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
