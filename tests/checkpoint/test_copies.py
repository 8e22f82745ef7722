"""checkpoint.copy_to: copies are made in the background, resumed from, and never mistaken for another run's."""

import json
import os
import shutil
import signal
import threading
import uuid

import fsspec
import pytest
import torch
from safetensors.torch import load_file

from tests.api.engines import ROWS
from tests.checkpoint.test_checkpoint import flip_a_byte
from tests.fixtures import flags, mesh_keys, metrics
from tests.processes import started, wait_until
from tests.s3 import s3_server
from truemesh import Engine
from truemesh.checkpoint import copying
from truemesh.checkpoint.places import place_of
from truemesh.checkpoint.reading import copied_steps, saved_steps

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def keys(awkward, tmp_path):
    short = {"train.batch": 2, "train.steps": 2, "optim.schedule": "constant", "checkpoint.every": 1}
    return awkward() | short | {"out": str(tmp_path / "run"), "checkpoint.copy_to": str(tmp_path / "copy")}


def copied(keys):
    return list(copied_steps(place_of(keys["checkpoint.copy_to"]) / "checkpoints"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def goes_on_from_the_copy(truemesh, keys, tmp_path, first="", second=""):
    keys, run, whole = keys | {"checkpoint.keep": 2}, tmp_path / "run", tmp_path / "whole"
    truemesh("train", keys=keys | {"train.steps": 5, "out": str(whole), "checkpoint.copy_to": ""})
    truemesh("train", keys=keys | mesh_keys(first) | {"train.steps": 3})
    assert copied(keys) == [2, 3]
    # On a fresh machine, and then on the first again, whose folder is behind.
    elsewhere = keys | mesh_keys(second) | {"train.steps": 4, "out": str(tmp_path / "fresh")}
    assert "from which step 3 is read" in truemesh("train", keys=elsewhere).err
    assert "from which step 4 is read" in truemesh("train", keys=keys | {"train.steps": 5}).err
    assert metrics(run) == [pytest.approx(line, abs=1e-9) for line in metrics(whole)]
    url = keys["checkpoint.copy_to"]
    assert list(saved_steps(place_of(url) / "checkpoints")) == [4, 5]
    for name in ("recipe.toml", "metrics.jsonl"):
        with fsspec.open(f"{url}/{name}") as file:
            assert file.read() == (run / name).read_bytes()
    for source, name in ((url, "of-copy"), (whole, "of-whole")):
        truemesh("export", source, tmp_path / name)
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("of-copy", "of-whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)


def test_a_run_goes_on_from_a_url(truemesh, keys, tmp_path):
    goes_on_from_the_copy(truemesh, keys | {"checkpoint.copy_to": f"memory://{uuid.uuid4()}/run"}, tmp_path)


@pytest.mark.slow
def test_ranks_go_on_from_s3_on_another_mesh_and_pass_a_damaged_copy(truemesh, keys, tmp_path):
    keys |= {"checkpoint.copy_to": "s3://bucket/run", "checkpoint.background": True}
    with s3_server(tmp_path / "server") as storage:
        goes_on_from_the_copy(truemesh, keys, tmp_path, "dp_shard=2,tp=2", "pp=2")
        storage.pipe("bucket/run/checkpoints/step-00000005/rank-00000-0000.safetensors", b"short")
        shutil.rmtree(tmp_path / "run")
        assert "Falling back to step 4" in truemesh("train", keys=keys | {"train.steps": 5, "mesh.tp": 2}).err
        truemesh("export", "s3://bucket/run/checkpoints/step-00000005", tmp_path / "mended")
        refused = truemesh("train", keys=keys | {"train.steps": 6, "checkpoint.copy_to": "s3://none/run"}, status=2)
        assert "s3://none/run" in refused.err


def test_slow_storage_neither_stalls_the_run_nor_loses_its_files(truemesh, keys, tmp_path, monkeypatch):
    copy_file, order = copying.copy_file, []

    def slowly(source, target):
        wait_until(lambda: (tmp_path / "run/checkpoints/step-00000004").exists(), seconds=60)
        assert threading.current_thread() is not threading.main_thread()
        copy_file(source, target)
        order.append((target.parent.name, target.name))

    monkeypatch.setattr(copying, "copy_file", slowly)
    assert "not copied" not in truemesh("train", keys=keys | {"train.steps": 4, "checkpoint.keep": 1}).err
    last_of = {folder: name for folder, name in order if folder.startswith("step")}
    assert last_of == {"step-00000001": "manifest.json", "step-00000004": "manifest.json"}
    assert copied(keys) == list(saved_steps(tmp_path / "run/checkpoints")) == [4]


def test_a_failed_copy_is_reported_and_made_at_the_next_start(truemesh, keys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(copying, "share_of_files", lambda *_: ["no-such-file"])
        assert "Step 2 was not copied" in truemesh("train", keys=keys).err
    assert not copied(keys)
    assert "All 2 steps are done" in truemesh("train", keys=keys).err
    assert copied(keys) == [1, 2]


@pytest.mark.slow
def test_the_copy_stands_in_for_a_damaged_checkpoint(truemesh, keys, tmp_path):
    truemesh("train", keys=keys)
    flip_a_byte(tmp_path / "run/checkpoints/step-00000002/rank-00000-0000.safetensors")
    assert "Falling back to step 2 in" in truemesh("train", keys=keys | {"train.steps": 3}).err
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [1, 3]


def test_nothing_is_given_up_for_a_fallback_that_is_damaged_too(truemesh, keys, tmp_path):
    keys |= {"checkpoint.keep": 2}
    truemesh("train", keys=keys)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000001")
    for file in tmp_path.rglob("*.safetensors"):
        flip_a_byte(file)
    before = contents(tmp_path / "copy/checkpoints"), contents(tmp_path / "run/checkpoints"), metrics(tmp_path / "run")
    assert "no sound checkpoint" in truemesh("train", keys=keys, status=2).err
    after = contents(tmp_path / "copy/checkpoints"), contents(tmp_path / "run/checkpoints"), metrics(tmp_path / "run")
    assert after == before


def test_another_runs_copy_is_refused_and_untouched(truemesh, keys, tmp_path):
    other = keys | {"out": str(tmp_path / "other"), "checkpoint.keep": 1}
    truemesh("train", keys=keys)
    before = contents(tmp_path / "copy")
    assert "given other rows" in truemesh("train", keys=other | {"train.seed": 1}, status=2).err
    assert "holds another run" in truemesh("train", keys=other | {"optim.lr": 0.5}, status=2).err
    truemesh("train", keys=other | {"checkpoint.copy_to": ""})
    assert "holds another run" in truemesh("train", keys=other, status=2).err
    assert "holds another run" in truemesh("train", keys=keys | {"checkpoint.copy_to": other["out"]}, status=2).err
    assert "own folder" in truemesh("train", keys=keys | {"checkpoint.copy_to": keys["out"]}, status=2).err
    assert contents(tmp_path / "copy") == before
    shutil.rmtree(tmp_path / "copy/checkpoints")  # as before its first save
    assert "holds another run" in truemesh("train", keys=other | {"optim.lr": 0.5}, status=2).err


@pytest.mark.slow
def test_the_copy_outlives_a_signal_and_kills_with_the_folder_lost(truemesh, keys, tmp_path):
    keys |= {"mesh.dp_shard": 2, "train.steps": 100_000, "checkpoint.keep": 1, "checkpoint.background": True}
    run, newest = tmp_path / "run", 0
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with started("train", *flags(keys)) as launcher:
            wait_until(lambda: max(copied(keys), default=0) > newest + 5, seconds=120)  # noqa: B023
            os.killpg(launcher.pid, number)
            launcher.wait(60)
        newest = copied(keys)[-1]
        assert number == signal.SIGKILL or copied(keys) == [len(metrics(run))]
        shutil.rmtree(run)
    keys |= {"train.steps": newest + 2}
    truemesh("train", keys=keys)
    truemesh("train", keys=keys | {"out": str(tmp_path / "whole"), "checkpoint.copy_to": ""})
    assert metrics(run) == metrics(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "copy/checkpoints").iterdir()] == [f"step-{newest + 2:08}"]


@pytest.mark.slow
def test_generate_takes_a_url(truemesh, tmp_path):
    url, keys = f"memory://{uuid.uuid4()}", {"train.steps": 1, "data.seq_len": 16, "mesh.dp_shard": 1}
    truemesh("train", "--out", tmp_path, "--checkpoint.copy-to", url, keys=keys)
    texts = [truemesh("generate", name, "Hi", "--max-tokens", 4, "--temperature", 0).out for name in (url, tmp_path)]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_a_run_that_is_taken_over_stops_copying(keys, tmp_path, capfd):
    import truemesh

    owner = tmp_path / "copy" / copying.OWNER
    truemesh.train(**keys, on_step=lambda line: owner.write_text("{}"))
    assert "Another run has taken over" in capfd.readouterr().err
    assert 2 not in copied(keys)


@pytest.mark.slow
def test_the_best_stays_in_the_copy_and_eval_finds_it_from_a_fresh_folder(truemesh, keys, tmp_path):
    keys |= {"checkpoint.keep": 1, "checkpoint.keep_best": True, "data.hold_out": 0.3, "train.validate_every": 1}
    keys |= {"train.steps": 4, "optim.lr": 3.0}
    result = json.loads(truemesh("train", "--json", keys=keys).out)
    assert result["best"]["step"] < 4
    assert copied(keys) == [result["best"]["step"], 4]
    shutil.rmtree(tmp_path / "run")
    assert json.loads(truemesh("eval", "--json", keys=keys).out)["loss"] == pytest.approx(result["validation_loss"])
    truemesh("train", keys=keys | {"train.steps": 5})
    assert len(copied(keys)) == 2


@pytest.mark.slow
def test_an_engine_saves_to_the_copy_and_goes_on_from_it(tmp_path):
    tables = {"model": {"name": "llama-tiny"}, "train": {"check": False}, "out": tmp_path / "run"}
    for step in (1, 2):
        with Engine(**tables, checkpoint={"copy_to": tmp_path / "copy", "keep": 1}) as engine:
            engine.forward_backward(ROWS)
            assert engine.step()["step"] == step
            assert engine.save().exists()
        assert list(copied_steps(tmp_path / "copy/checkpoints")) == [step]
        shutil.rmtree(tmp_path / "run")
