import json
import tomllib

import pytest

from tests.fixtures import metrics
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import TASKS, recipe_keys


@pytest.mark.parametrize("flags", [["--train.steps", "60"], pytest.param([], marks=pytest.mark.slow)])
def test_the_demo_learns_on_two_ranks(truemesh, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    output = truemesh("train", "--json", *flags)
    lines = metrics(tmp_path / "runs" / "demo")
    assert json.loads(output.out) == {
        "steps": len(lines),
        "loss": lines[-1]["loss"],
        "ranks": 2,
        "graphs": 0,
        "out": "runs/demo",
    }
    assert lines[-1]["loss"] < 0.6 * lines[0]["loss"]


def test_the_runs_recipe_is_complete_and_eval_reads_its_checkpoint(truemesh, awkward, tmp_path):
    keys = {key: awkward()[key] for key in ("model.name", "data.train")}
    keys |= {"data.validation": keys["data.train"], "train.steps": 10, "optim.lr": 1e-2, "out": str(tmp_path)}
    before = json.loads(truemesh("eval", "--json", keys=keys).out)
    progress = truemesh("train", keys=keys).err
    assert all(word in progress for word in ("loss", "tokens/s", "MFU", "memory", "left"))

    saved = tomllib.loads((tmp_path / "recipe.toml").read_text())
    filled = {f"{table}.{key}" for table in saved.keys() - {"out", "task"} for key in saved[table]}
    assert saved["task"] == "lm"
    assert filled == {key for key in recipe_keys() if key.partition(".")[0] not in TASKS} - {
        "task",
        "out",
        "data.max_pixels",
        "train.epochs",
        "train.memory_gib",
        "lora.alpha",
        "lora.base",
        "lora.tokens",
    }  # unused
    after = json.loads(truemesh("eval", tmp_path / "recipe.toml", "--json").out)
    assert (after["step"], after["tokens"]) == (10, before["tokens"])
    assert after["loss"] < before["loss"]


def test_two_runs_cannot_share_a_folder(truemesh, awkward, tmp_path):
    with RunFolder(tmp_path).locked():
        assert "Another run" in truemesh("train", "--out", tmp_path, keys=awkward(), status=2).err


def test_a_runs_own_recipe_follows_it_to_another_folder_and_mesh(truemesh, awkward, tmp_path):
    keys = {key: awkward()[key] for key in ("model.name", "data.train")}
    truemesh("train", "--out", tmp_path / "old", "--train.steps", 2, keys=keys)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    truemesh("train", moved / "recipe.toml", "--mesh.dp-shard", 2, "--train.steps", 3, "--train.check", "false")
    assert [line["step"] for line in metrics(moved)] == [1, 2, 3]


def test_more_steps_do_not_start_a_second_warm_up(truemesh, awkward, tmp_path):
    keys = {key: awkward()[key] for key in ("model.name", "data.train")} | {"optim.schedule": "constant"}
    for steps in (1, 30):
        truemesh("train", "--out", tmp_path, "--train.steps", steps, keys=keys)
    assert {line["lr"] for line in metrics(tmp_path)} == {3e-4}


def test_the_users_own_files_in_the_folder_are_kept(truemesh, awkward, tmp_path):
    for name in ("recipe.toml", "metrics.jsonl"):
        (tmp_path / name).write_text("# mine")
    truemesh("train", "--out", tmp_path, keys=awkward())
    assert [path.read_text() for path in tmp_path.glob("*.orig")] == ["# mine"] * 2
    record = (tmp_path / "recipe.toml").read_text()
    truemesh("train", "--out", tmp_path, keys=awkward() | {"optim.lr": 1.0})
    assert (tmp_path / "recipe.toml").read_text() == record


def test_chosen_steps_are_traced_on_each_stage(truemesh, awkward, tmp_path):
    truemesh("train", "--out", tmp_path, "--train.profile", 2, "--mesh.pp", 2, "--mesh.tp", 2, keys=awkward())
    traces = sorted((tmp_path / "traces").iterdir())
    assert [path.name for path in traces] == ["step-00000002-rank-00000.json", "step-00000002-rank-00002.json"]
    assert "aten::mm" in {event["name"] for event in json.loads(traces[0].read_text())["traceEvents"]}
