"""Signals, kills, a full disk and numbers that are not finite lose nothing."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.fixtures import flags, mesh_keys, metrics, step, validation, with_slow
from tests.processes import COMMAND, started, wait_for_step, wait_until
from truemesh.checkpoint import saving
from truemesh.checkpoint.reading import open_checkpoint, saved_steps
from truemesh.run.job import prepare_training
from truemesh.run.recipe_file import read_recipe
from truemesh.spmd import Mesh

# At least so many are made in the runs that are killed.
CHANGES_IN_A_RUN = 100


def sound_steps(run):
    """Whatever has a checkpoint's name must be whole."""
    return [open_checkpoint(folder).step for folder in saved_steps(run / "checkpoints").values()]


def assert_same_state(run, other, index=-1):
    folders = (list(saved_steps(each / "checkpoints").values())[index] for each in (run, other))
    tensors = ({path.name: load_file(path) for path in folder.glob("*.safetensors")} for folder in folders)
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert metrics(run) == metrics(other)


@pytest.mark.parametrize(("background", "kills"), with_slow([(False, 12), (True, 12)], [(False, 100), (True, 100)]))
@pytest.mark.timeout(1200)
def test_a_kill_at_any_moment_of_a_save_loses_only_steps(truemesh, awkward, tmp_path, background, kills):
    keys = awkward() | {"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.background": background}
    keys |= {"train.batch": 2, "train.steps": 4}
    truemesh("train", "--out", tmp_path / "whole", keys=keys)
    command = [sys.executable, "-m", "tests.checkpoint.killing", "train", *flags(keys)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    seen = set()
    with subprocess.Popen(command, **pipes) as driver:
        for moment in random.Random(background).sample(range(CHANGES_IN_A_RUN), kills):
            run = tmp_path / str(moment)
            print(run, moment, file=driver.stdin, flush=True)
            assert int(driver.stdout.readline()) == -signal.SIGKILL
            # A step's line is written before its save begins, and the save before it has ended by the next line.
            newest = max(sound_steps(run), default=0)
            assert newest >= len(metrics(run)) - 1 - background
            seen.add((newest, bool(list(run.glob("checkpoints/.*")))))
            truemesh("train", "--out", run, keys=keys)
            assert_same_state(run, tmp_path / "whole")
    assert {(step, True) for step in range(3)} <= seen


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_ranks_killed_at_seeded_times_end_with_the_same_bits(truemesh, awkward, tmp_path):
    keys = awkward() | mesh_keys("dp_shard=2,tp=2") | {"train.steps": 150, "train.batch": 2}
    keys |= {"checkpoint.every": 1, "checkpoint.keep": 2, "checkpoint.background": True}
    whole, run, draw, newest = tmp_path / "whole", tmp_path / "run", random.Random(0), 0
    truemesh("train", "--out", whole, keys=keys)
    for _ in range(20):
        lines = len(metrics(run)) if run.exists() else 0
        with started("train", "--out", run, *flags(keys)) as launcher:
            wait_for_step(launcher, run, lines + 1)
            time.sleep(draw.uniform(0, 0.3))
            ranks = [each for each in launcher.children(recursive=True) if each.ppid() != launcher.pid]
            draw.choice([launcher, *ranks]).kill()
            assert launcher.wait(30)
        assert newest <= (newest := max(sound_steps(run), default=0))
    truemesh("train", "--out", run, keys=keys)
    assert_same_state(run, whole)


@pytest.mark.parametrize(
    ("number", "to", "layout"),
    with_slow(
        [(signal.SIGINT, "group", "dp_shard=2"), (signal.SIGTERM, "launcher", "pp=2")],
        itertools.product([signal.SIGINT, signal.SIGTERM], ["group", "launcher"], ["", "dp_shard=2,tp=2"]),
    ),
)
def test_a_signal_saves_the_step_and_exits(truemesh, awkward, tmp_path, number, to, layout):
    keys = awkward() | mesh_keys(layout) | {"train.steps": 100_000, "optim.schedule": "constant", "checkpoint.every": 0}
    keys |= {"data.hold_out": 0.5, "train.validate_every": 1}  # so that it is most likely stopped in a validation
    with started("train", "--out", tmp_path / "run", *flags(keys), stderr=subprocess.PIPE, text=True) as launcher:
        wait_for_step(launcher, tmp_path / "run", 2)
        (os.killpg if to == "group" else os.kill)(launcher.pid, number)
        _, errors = launcher.communicate(timeout=60)
    steps = len(metrics(tmp_path / "run"))
    assert (launcher.returncode, sound_steps(tmp_path / "run")) == (128 + number, [steps])
    assert errors.endswith(f"saved step {steps}. The same command goes on from there.\n")
    for out in ("run", "whole"):
        truemesh("train", "--out", tmp_path / out, keys=keys | {"train.steps": steps + 1})
    assert_same_state(tmp_path / "run", tmp_path / "whole")
    assert validation(tmp_path / "run") == validation(tmp_path / "whole")


@pytest.mark.slow
def test_torchrun_passes_sigterm_on(awkward, tmp_path):
    port = ["--master-addr", "127.0.0.1", "--master-port", str(30_000 + os.getpid() % 2_000)]
    keys = awkward() | {"train.steps": 100_000, "checkpoint.every": 0, "out": str(tmp_path)}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *port, *COMMAND[1:]]
    with psutil.Popen([*command, "train", *flags(keys)], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as agent:
        try:
            wait_for_step(agent, tmp_path, 2)
        finally:
            agent.terminate()
    assert sound_steps(tmp_path) == [len(metrics(tmp_path))]


def test_training_goes_on_while_a_background_save_writes_the_state_of_its_own_step(
    truemesh, awkward, tmp_path, monkeypatch
):
    keys = awkward() | {"train.steps": 4, "checkpoint.every": 2}
    truemesh("train", "--out", tmp_path / "plain", keys=keys)
    write = saving.write_pieces

    def late(*arguments):
        wait_until(lambda: len(metrics(tmp_path / "run")) > 2, seconds=30)
        return write(*arguments)

    monkeypatch.setattr(saving, "write_pieces", late)
    truemesh("train", "--out", tmp_path / "run", "--checkpoint.background", keys=keys)
    assert sound_steps(tmp_path / "run") == [2, 4]
    assert_same_state(tmp_path / "run", tmp_path / "plain", index=0)


def test_only_whole_checkpoints_count_among_those_kept(truemesh, awkward, tmp_path):
    keys = awkward() | {"out": str(tmp_path), "checkpoint.every": 1, "checkpoint.keep": 2}
    truemesh("train", keys=keys)
    assert sound_steps(tmp_path) == [2, 3]
    next(tmp_path.glob("checkpoints/step-00000003/*.safetensors")).write_bytes(b"short")
    truemesh("train", keys=keys | {"train.steps": 4, "checkpoint.every": 0})
    assert sound_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_full_disk_leaves_the_last_checkpoint_and_no_litter(truemesh, awkward, tmp_path, background):
    keys = awkward() | {"out": str(tmp_path), "mesh.dp_shard": 2, "checkpoint.keep": 1, "checkpoint.every": 1}
    truemesh("train", keys=keys | {"train.steps": 1})
    # The kernel refuses to let a file grow past this, as it does on a full disk.
    limit = ["bash", "-c", 'ulimit -f 40 && exec "$@"', "-"]
    command = [*limit, *COMMAND, "train", *flags(keys | {"checkpoint.background": background})]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "Cannot save step 2" in failed.stderr
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]
    assert "resumed after step 1" in truemesh("train", keys=keys).err


@pytest.mark.parametrize("poisoned", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_no_state(awkward, tmp_path, poisoned):
    with ExitStack() as held:
        job = prepare_training(read_recipe(None, awkward("deepseek") | {"out": str(tmp_path)}), held)
    engine = job.build_engine(mesh := Mesh())
    step(engine, job.micro_batches(1, mesh))
    before = {name: piece.values.clone() for name, piece in engine.state.pieces().items()}
    if poisoned == "loss":
        engine.model.register_forward_hook(lambda model, batch, loss: loss + torch.inf)
    else:
        engine.model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    result = step(engine, job.micro_batches(2, mesh))
    assert [result["loss"].isfinite(), result["grad_norm"].isfinite()] == [poisoned != "loss", poisoned == "loss"]
    torch.testing.assert_close(
        {name: piece.values for name, piece in engine.state.pieces().items()}, before, rtol=0, atol=0
    )


def test_weights_that_overflow_are_not_saved(truemesh, awkward, tmp_path):
    keys = awkward() | {"train.dtype": "float32", "train.steps": 1, "optim.lr": 1e39, "out": str(tmp_path)}
    assert "is not finite" in truemesh("train", keys=keys, status=1).err
    assert not sound_steps(tmp_path)
