import contextlib
import ipaddress
import os
import resource
import signal
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.fixtures import flags, metrics
from tests.processes import COMMAND, alive, started, wait_for_step, wait_until
from truemesh import Engine
from truemesh.errors import RunError
from truemesh.launch.local import LocalRanks, launch
from truemesh.launch.torchrun import explain


def _second_rank_fails(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise ZeroDivisionError("planted")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.parametrize(("how", "cause"), [("raise", "ZeroDivisionError: planted"), ("kill", "killed by signal 9")])
def test_a_failed_rank_stops_the_others_and_is_reported_once(tmp_path, capfd, how, cause):
    with pytest.raises(RunError, match="Rank 1") as failure:
        launch(partial(_second_rank_fails, how, tmp_path), 3, "cpu")
    assert str(failure.value).count(cause) == 1
    assert "Traceback" not in capfd.readouterr().err
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def _crashes_in_native_code():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort() if dist.get_rank() == 1 else dist.barrier()


def test_a_rank_that_crashes_says_where_it_was(capfd):
    with pytest.raises(RunError, match="Rank 1 was killed by signal 6"):
        launch(_crashes_in_native_code, 2, "cpu")
    assert "in _crashes_in_native_code" in capfd.readouterr().err


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), ("", max(1, len(psutil.Process().cpu_affinity()) // 2))])
def test_threads_of_a_rank(monkeypatch, setting, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert launch(torch.get_num_threads, 2, "cpu") == threads


class _SlowToRead:
    """Stands for the import of torch. With more bytes after it than a pipe holds, as a job has."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return _wait_for_the_others, (self.folder,)


def _wait_for_the_others(folder):
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 3, seconds=30)
    return 3


def test_ranks_start_together(tmp_path):
    assert launch(partial(next, iter([_SlowToRead(tmp_path), bytes(1 << 20)])), 3, "cpu") == 3


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)", "waited 5 s"),
        ("Work WorkNCCL(SeqNum=7) timed out in blocking wait.", "waited 5 s"),
        ("Timed out waiting 5000ms for recv operation to complete", "waited 5 s"),
        ("NCCL error: ncclRemoteError: A call failed possibly due to a network error", "connection"),
        ("CUDA error: an illegal memory access was encountered", None),
    ],
)
def test_a_lost_rank_is_recognised_in_each_backends_words(said, cause):
    explained = explain(dist.DistBackendError(said), timedelta(seconds=5))
    assert cause in explained if cause else explained is None


def test_ranks_listen_on_loopback_and_die_with_a_killed_launcher(awkward, tmp_path):
    keys = awkward() | {"mesh.dp_shard": 2, "train.steps": 100_000, "out": str(tmp_path)}
    with started("train", *flags(keys)) as launcher:
        wait_for_step(launcher, tmp_path, 1)
        family = launcher.children(recursive=True)
        addresses = [socket.laddr.ip for process in [launcher, *family] for socket in process.net_connections("inet")]
        assert addresses
        assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
        launcher.kill()
        wait_until(lambda: not any(map(alive, family)), seconds=10)


def _torchrun(keys):
    port = ["--master-addr", "127.0.0.1", "--master-port", str(20_000 + os.getpid() % 10_000)]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *port, *COMMAND[1:]]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*command, "train", "--json", *flags(keys)], capture_output=True, text=True, timeout=180, env=environment
    )


def test_torchrun_gives_the_launchers_bits(truemesh, awkward, tmp_path):
    joined = _torchrun(awkward() | {"out": str(tmp_path / "joined")})
    assert joined.returncode == 0, joined.stderr
    assert joined.stdout.count('"ranks": 2') == 1
    truemesh("train", "--out", tmp_path / "own", "--mesh.dp-shard", 2, keys=awkward())
    assert metrics(tmp_path / "joined") == metrics(tmp_path / "own")


@pytest.mark.parametrize("tasks", [1, 8])
def test_sruns_tasks_are_told_that_they_are_separate_runs(truemesh, awkward, tmp_path, monkeypatch, tasks):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", str(tasks))
    said = truemesh("train", keys=awkward() | {"out": str(tmp_path / "run"), "train.steps": 1}).err
    assert said.count("each is a separate run") == (tasks > 1)


@pytest.mark.slow
def test_torchrun_with_too_few_ranks_is_told_once(awkward, tmp_path):
    joined = _torchrun(awkward() | {"out": str(tmp_path), "mesh.dp_shard": 2, "mesh.tp": 2})
    assert joined.returncode != 0
    assert joined.stderr.count("torchrun started 2. This would work: --mesh.dp-shard 1") == 1


def test_hosts_that_do_not_share_the_run_folder_are_refused(awkward, tmp_path):
    rendezvous = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(10_000 + os.getpid() % 10_000)}
    hosts = []
    with contextlib.ExitStack() as stack:
        for rank in "01":
            (tmp_path / rank).mkdir()
            environment = os.environ | rendezvous | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            options = {"cwd": tmp_path / rank, "env": environment, "stderr": subprocess.PIPE, "text": True}
            hosts.append(stack.enter_context(started("train", "--out", "run", *flags(awkward()), **options)))
        for host in hosts:
            assert "Rank 1 cannot see run/recipe.toml" in host.communicate(timeout=120)[1]
            assert host.returncode == 2


def _suspends_itself(which, size, rank):
    if dist.get_rank() == which:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()


def _pid(rank):
    return os.getpid()


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("which", "moment"), [(0, "in a call"), (2, "between calls"), (1, "with the server")])
def test_a_suspended_rank_is_named_and_leaves_no_process(which, moment):
    with LocalRanks(3, "cpu", timeout=0.5) as ranks:
        family = [*map(psutil.Process, ranks.call(_pid))]
        if moment != "in a call":
            family[which].suspend()
        if moment == "with the server":
            family[which].parent().suspend()
        with pytest.raises(RunError, match=rf"^Rank {which} was suspended[^\n]* 0.5 s \(train.timeout\).$"):
            ranks.call(partial(_suspends_itself, which, bytes(1 << 22)))  # more than a pipe holds
        assert not any(map(alive, family))


def _ranks_of(launcher):
    ranks = [each for each in launcher.children(recursive=True) if each.ppid() != launcher.pid]
    return sorted(ranks, key=lambda each: each.pid)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("event", ["nothing", "SIGTERM", "Ctrl-Z"])
def test_a_run_whose_rank_is_suspended_in_a_save(awkward, tmp_path, event):
    keys = awkward() | {"mesh.dp_shard": 2, "train.steps": 100_000, "out": str(tmp_path), "checkpoint.every": 1}
    keys |= {"train.timeout": 100 if event == "SIGTERM" else 5}
    with started("train", *flags(keys), stderr=subprocess.PIPE, text=True) as launcher:
        wait_for_step(launcher, tmp_path, 2)
        family, first = launcher.children(recursive=True), _ranks_of(launcher)[0]
        wait_until(lambda: any((tmp_path / "checkpoints").glob(".*step*")), seconds=60)
        if event == "Ctrl-Z":
            os.killpg(launcher.pid, signal.SIGSTOP)
            time.sleep(8)
            os.killpg(launcher.pid, signal.SIGCONT)
            wait_for_step(launcher, tmp_path, len(metrics(tmp_path)) + 3)
        else:
            first.suspend()
        if event != "nothing":
            launcher.terminate()
        said = launcher.communicate(timeout=30)[1]
        assert not any(map(alive, family))
    assert launcher.returncode == (1 if event == "nothing" else 143)
    assert ("Rank 0 was suspended" in said) == (event != "Ctrl-Z") and "Rank 1" not in said
    assert ("Stopped, and saved" in said) == (event != "nothing")


@pytest.mark.slow
def test_an_engine_names_a_suspended_rank():
    before = set(psutil.Process().children(recursive=True))
    with Engine(model={"name": "llama-tiny"}, mesh={"tp": 2}, train={"timeout": 5, "device": "cpu"}) as engine:
        max(set(psutil.Process().children(recursive=True)) - before, key=lambda each: each.pid).suspend()
        with pytest.raises(RunError, match="Rank 1 was suspended"):
            engine.logprobs([{"input_ids": [1, 2, 3]}])
