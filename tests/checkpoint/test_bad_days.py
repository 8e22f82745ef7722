"""A full disk, a reader beside a run that prunes, damage that one rank finds, and hosts with folders of their own."""

import contextlib
import errno
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.checkpoint.test_checkpoint import flip_a_byte
from tests.fixtures import flags, metrics
from tests.processes import COMMAND
from truemesh.checkpoint import reading
from truemesh.checkpoint.reading import saved_steps
from truemesh.hf import export
from truemesh.run import loop

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def keys(awkward, tmp_path):
    short = {"train.batch": 2, "train.steps": 1, "checkpoint.every": 1, "checkpoint.keep": 1}
    return awkward() | short | {"out": str(tmp_path / "run"), "optim.schedule": "constant"}


def left_in(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize("name", ["recipe.toml", "metrics.jsonl", "rank-00000-0000", "config.json", "manifest.json"])
def test_a_full_disk_names_the_file(truemesh, keys, tmp_path, monkeypatch, name):
    """The file opens, and writing to it then fails, with an error that has no path."""
    real = Path.open

    def opened(path, mode="r", *rest, **options):
        is_full = name in path.name and tmp_path in path.parents and "r" not in mode
        return real(Path("/dev/full") if is_full else path, mode, *rest, **options)

    truemesh("train", keys=keys)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opened)
        at_start = name in ("recipe.toml", "metrics.jsonl")
        failures = [truemesh("train", keys=keys | {"train.steps": 2}, status=2 if at_start else 1).err]
        if name == "config.json":
            failures.append(truemesh("export", tmp_path / "run", tmp_path / "export", status=2).err)
    for error in (each.partition("error:")[2] for each in failures):
        assert all(word in error for word in (str(tmp_path), name, "No space left"))
    assert not list(tmp_path.rglob("*.partial"))
    assert left_in(tmp_path / "run") == ["step-00000001"]


def test_a_file_system_that_fails_is_taken_neither_for_damage_nor_for_a_new_run(truemesh, keys, tmp_path, monkeypatch):
    def failing(real, name, error):
        def call(path, *rest, **options):
            if name not in str(path):
                return real(path, *rest, **options)
            if error:
                raise error
            return Unreadable()

        return call

    class Unreadable(io.BytesIO):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    truemesh("train", keys=keys)
    keys, before = keys | {"train.steps": 2}, metrics(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing(Path.open, "step-00000001/rank-00000-0000", None))
        assert "rank-00000-0000.safetensors" in truemesh("train", keys=keys, status=1).err
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            denied = PermissionError(errno.EACCES, "Permission denied", "checkpoints")
            patch.setattr(os, name, failing(getattr(os, name), "run/checkpoints", denied))
        assert "Permission denied" in truemesh("train", keys=keys, status=2).err
    assert (left_in(tmp_path / "run"), metrics(tmp_path / "run")) == (["step-00000001"], before)


def test_keep_is_restored_by_a_run_with_nothing_left_to_do(truemesh, keys, tmp_path):
    """As it is left by a kill or a full disk between a save and the deletion that follows."""
    truemesh("train", keys=keys | {"train.steps": 3, "checkpoint.keep": 0})
    (tmp_path / "run/checkpoints/step-00000001").rename(tmp_path / "run/checkpoints/.step-00000001.partial")
    truemesh("train", keys=keys | {"train.steps": 3})
    assert left_in(tmp_path / "run") == ["step-00000003"]


@pytest.mark.slow
def test_a_real_disk_that_fills(truemesh, keys, tmp_path):
    truemesh("train", keys=keys)
    size = sum(path.stat().st_size + 4096 for path in (tmp_path / "run").rglob("*"))
    (disk := tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size={3 * size // 2} none {disk} && cp -r {tmp_path}/run {disk} || exit 9
        "$@" && exit 8
        mount -o remount,size={3 * size} {disk} && "$@" && ls -A {disk}/run/checkpoints
    """
    command = [*COMMAND, "train", *flags(keys | {"out": str(disk / "run"), "train.steps": 3})]
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script, "-", *command], capture_output=True, text=True)
    assert (done.returncode, re.findall(r"\S*step-\S*", done.stdout)) == (0, ["step-00000003"]), done.stderr
    assert f"No space left on device: '{disk}/run/checkpoints/.step-00000002.partial/rank-00000" in done.stderr


@pytest.mark.parametrize("reader", ["export", pytest.param("train", marks=pytest.mark.slow)])
def test_a_checkpoint_stays_while_it_is_read(truemesh, keys, tmp_path, monkeypatch, reader):
    run, (module, name) = tmp_path / "run", (export, "export") if reader == "export" else (loop, "train")
    truemesh("train", keys=keys)
    real = getattr(module, name)

    def after_two_saves(*arguments, **options):
        monkeypatch.setattr(module, name, real)
        assert "step-00000001 is being read" in truemesh("train", keys=keys | {"train.steps": 3}).err
        return real(*arguments, **options)

    monkeypatch.setattr(module, name, after_two_saves)
    if reader == "export":
        assert "Exported step 1" in truemesh("export", run, tmp_path / "export").out
    else:
        truemesh("train", keys=keys | {"model.name": str(run), "out": str(tmp_path / "next")})
    assert list(saved_steps(run / "checkpoints")) == [1, 3]
    truemesh("train", keys=keys | {"train.steps": 3})
    assert left_in(run) == ["step-00000003"]


def test_a_checkpoint_that_goes_before_it_is_opened_gives_way_to_the_next(truemesh, keys, tmp_path, monkeypatch):
    truemesh("train", keys=keys)
    real = reading.open_checkpoint

    def too_late(*arguments, **options):
        monkeypatch.setattr(reading, "open_checkpoint", real)
        truemesh("train", keys=keys | {"train.steps": 2})
        return real(*arguments, **options)

    monkeypatch.setattr(reading, "open_checkpoint", too_late)
    assert "Exported step 2" in truemesh("export", tmp_path / "run", tmp_path / "export").out


@contextlib.contextmanager
def on_hosts(folders, *arguments):
    """As under torchrun, each rank in its own working directory."""
    rendezvous = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(12_000 + os.getpid() % 8_000)}
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank, folder in enumerate(folders):
            environment = os.environ | rendezvous | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            options = {"cwd": folder, "env": environment, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen(arguments, **options)
            stack.callback(process.kill)
            hosts.append(process)
        yield [(host.communicate(timeout=300)[1], host.returncode) for host in hosts]


@pytest.mark.parametrize("launcher", ["own", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_all_ranks_fall_back_when_one_finds_damage(truemesh, keys, tmp_path, launcher):
    keys |= {"mesh.dp_shard": 2, "checkpoint.keep": 2, "train.steps": 2}
    truemesh("train", keys=keys)
    before = metrics(tmp_path / "run")
    flip_a_byte(tmp_path / "run/checkpoints/step-00000002/rank-00001-0000.safetensors")
    keys |= {"train.steps": 3}
    if launcher == "own":
        said = truemesh("train", keys=keys).err
    else:
        with on_hosts([tmp_path] * 2, *COMMAND, "train", *flags(keys)) as ((said, first), (_, second)):
            assert (first, second) == (0, 0), said
    assert "rank-00001-0000.safetensors does not match its checksum. Falling back to step 1" in said
    assert metrics(tmp_path / "run")[:2] == before
    assert left_in(tmp_path / "run") == ["step-00000002", "step-00000002.damaged", "step-00000003"]


@pytest.mark.slow
def test_damage_that_the_second_host_finds_in_the_fallback_changes_nothing(truemesh, keys, tmp_path):
    keys |= {"mesh.dp_shard": 2, "checkpoint.keep": 2, "train.steps": 2}
    truemesh("train", keys=keys)
    for file in tmp_path.rglob("rank-00001-0000.safetensors"):
        flip_a_byte(file)
    with on_hosts([tmp_path] * 2, *COMMAND, "train", *flags(keys)) as ((said, first), (_, second)):
        assert (first, second) == (2, 2) and "no sound checkpoint" in said, said
    assert left_in(tmp_path / "run") == ["step-00000001", "step-00000002"] and len(metrics(tmp_path / "run")) == 2


@pytest.mark.slow
def test_a_copys_folder_that_the_hosts_do_not_share_is_refused(keys, tmp_path):
    (tmp_path / "copy").mkdir()
    apart = ["unshare", "-rm", "sh", "-c", '[ $RANK = 0 ] || mount -t tmpfs tmpfs copy; exec "$@"', "host"]
    with on_hosts([tmp_path] * 2, *apart, *COMMAND, "train", *flags(keys | {"checkpoint.copy_to": "copy"})) as ended:
        assert all("Rank 1 cannot see" in said and status == 2 for said, status in ended), ended


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["train", "Engine"])
def test_stale_folders_of_the_same_name_do_not_pass_for_a_shared_one(truemesh, keys, tmp_path, entry):
    truemesh("train", keys=keys)
    for host in "01":
        shutil.copytree(tmp_path / "run", tmp_path / host / "run")
    script = f"import truemesh; truemesh.{entry}(**{keys | {'out': 'run', 'train.steps': 2}})"
    # An Engine makes its folder's path absolute, and each host has its own folder there.
    script = script if entry == "train" else f"{MOUNTING}; {script}"
    command = [COMMAND[0], "-c", script]
    with on_hosts([tmp_path / "0", tmp_path / "1"], *["unshare", "-rm"] * (entry == "Engine"), *command) as ended:
        assert all("Rank 1 cannot see what rank 0 writes in" in said and status for said, status in ended), ended
    assert len(metrics(tmp_path / "0/run")) == 1
    assert not list(tmp_path.rglob(".shared*"))


MOUNTING = "import os; assert not os.system('mount --bind . ../0'); os.chdir(os.path.abspath('../0'))"
