"""What a script gives the command, and what it reads back."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib

import pytest

from tests.promises.release import RELEASE, assert_kept, lines_of, write_rows
from truemesh.cli.main import main

WITH_RECIPE = ["train", "eval", "data", "plan", "check", "verify"]
EXAMPLE = {"model.name": "tests.promises.gated_bigram:build", "mesh.tp": 2}
WRONG = {"model.name": "tests.promises.own_model:wrong_on_tp", "mesh.tp": 2}


@pytest.fixture
def keys(tmp_path):
    return {"out": str(tmp_path / "run"), "data.train": write_rows(tmp_path), "data.seq_len": 16, "train.device": "cpu"}


def types_of(value):
    """A list stands for what all of its items have in common."""
    if isinstance(value, dict):
        return {key: types_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"[]": functools.reduce(in_common, map(types_of, value))} if value else {}
    return type(value).__name__


def in_common(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: in_common(one[key], other[key]) for key in one if key in other}
    return one if one == other else "mixed"


def assert_json(name, output):
    result = json.loads(output.out)
    assert_kept("json", name, types_of(result))
    return result


def flags_in(text):
    """Each flag's facts: how many values it takes, its choices, and a default that is given as a number."""
    flags = {}
    for entry in re.findall(r"^  (-.*(?:\n {3,}.*)*)", text, re.MULTILINE):
        spellings, _, description = entry.replace("\n", "  ").partition("  ")
        for spelling in spellings.split(", "):
            flag, _, value = spelling.partition(" ")
            count = "many" if "..." in value else "optional" if "[" in value else "one" if value else "none"
            facts = flags[flag] = {f"takes {count}"}
            if re.search(r"[|,]", value):
                facts.update(re.findall(r"\w+", value))
            if default := re.search(r"Default:\s+(\d[\d.e-]*)[.,](\s|$)", description):
                facts.add(f"default {float(default[1]):g}")
    return flags


def recipe_of(run):
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    del recipe["data"]["cache"]  # differs from machine to machine
    return recipe


def files_in(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return {re.sub(r"(?<=tfevents).*", "*", name) for name in names}


@pytest.mark.parametrize("command", ["", *WITH_RECIPE, "export", "generate"])
def test_flags(command, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    flags = flags_in(capfd.readouterr().out)
    if command in WITH_RECIPE:
        assert_kept("flags", "recipe", flags)
    assert_kept("flags", command or "truemesh", flags)


def test_every_choice_is_accepted(truemesh, keys):
    """Each call gives every key its next choice. The machine may have no GPU."""
    choices = {
        flag.removeprefix("--"): [fact for fact in facts if " " not in fact and fact != "cuda"]
        for flag, facts in RELEASE["flags"]["recipe"].items()
    }
    for turn in range(max(map(len, choices.values()))):
        truemesh("data", keys=keys | {key: values[turn % len(values)] for key, values in choices.items() if values})


def test_tables_inside_a_recipe(truemesh, tmp_path):
    source = f'path = "{write_rows(tmp_path)}", weight = 3, config = "c", split = "s", columns = {{ text = "body" }}'
    (tmp_path / "recipe.toml").write_text(
        f"data = {{ train = [{{ {source} }}], validation = [{{ {source} }}], seq_len = 16 }}\n"
        'optim.groups = [{ match = "*embed*", lr = 1e-4, weight_decay = 0.0 }]\n'
    )
    truemesh("check", tmp_path / "recipe.toml", "--train.device", "cpu")


def test_defaults_of_the_demo_and_other_spellings(truemesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = ["--train.steps=1", "--train.micro_batch", 2, "--report.no-picture", "--checkpoint.background"]
    truemesh("train", "--mesh.tp", 1, *spellings)
    assert_kept("recipes", "demo", recipe_of(tmp_path / "runs/demo"))
    assert json.loads(truemesh("check", "--json").out)["ranks"] == 2


def test_defaults_that_follow_from_the_model(truemesh, keys, tmp_path):
    del keys["data.seq_len"]
    truemesh("train", keys=keys | {"train.steps": 1, "train.batch": 1, "lora.rank": 2, "report.picture": False})
    recipe = recipe_of(tmp_path / "run")
    assert_kept("recipes", "lora", {"lora": recipe["lora"], "data": {"seq_len": recipe["data"]["seq_len"]}})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_defaults_and_status_of_a_stopped_run(number, tmp_path):
    """Only a run that is stopped can keep the default length."""
    write_rows(tmp_path)
    command = [sys.executable, "-m", "truemesh", "train", "--data.train", "rows.jsonl", "--data.seq-len", "16"]
    run = tmp_path / "runs/llama-tiny"
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    try:
        while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    finally:
        process.kill()
        process.wait()
    assert (run / f"checkpoints/step-{lines_of(run / 'metrics.jsonl')[-1]['step']:08}").is_dir()
    assert_kept("recipes", "defaults", recipe_of(run))


def test_a_run_and_the_commands_that_read_it(truemesh, keys, tmp_path):
    run = tmp_path / "run"
    keys |= {"train.steps": 2, "data.validation": keys["data.train"], "train.profile": [2]}
    assert_json("train", truemesh("train", "--json", keys=keys))
    assert_kept("files", "run", files_in(run))
    assert_kept("json", "metrics.jsonl", types_of(lines_of(run / "metrics.jsonl")))
    assert_kept("json", "validation.jsonl", types_of(lines_of(run / "validation.jsonl")))
    manifest = json.loads((run / "checkpoints/step-00000002/manifest.json").read_text())
    assert manifest.keys() >= {"format_version", "step", "identity", "files", "sha256"}

    assert_json("eval", truemesh("eval", run / "recipe.toml", "--json"))
    assert_json("generate", truemesh("generate", run, "Hello", "--max-tokens", 2, "--json"))
    assert_json("export", truemesh("export", run, tmp_path / "model", "--json"))
    assert_kept("files", "export", files_in(tmp_path / "model"))


def test_metrics_of_experts(truemesh, keys, tmp_path):
    truemesh("train", keys=keys | {"model.name": "qwen3-moe-tiny", "train.steps": 1, "report.picture": False})
    assert_kept("json", "metrics.jsonl with experts", types_of(lines_of(tmp_path / "run/metrics.jsonl")))
    assert_kept("recipes", "experts", {"moe": recipe_of(tmp_path / "run")["moe"]})


def test_data(truemesh, keys):
    assert_json("data", truemesh("data", "--json", keys=keys))
    assert_json("data --dump", truemesh("data", "--dump", "--json", keys=keys))


def test_plan(truemesh, tmp_path):
    keys = {"model.name": "llama-tiny", "data.seq_len": 16, "mesh.pp": 1, "mesh.cp": 1}
    output = truemesh("plan", "--devices", 2, "--hardware", "h100", "--write", tmp_path / "a.toml", "--json", keys=keys)
    assert_json("plan", output)


@pytest.mark.parametrize("command", ["check", "verify"])
def test_the_example_passes(truemesh, command):
    assert assert_json(command, truemesh(command, "--json", keys=EXAMPLE))["ok"]


@pytest.mark.parametrize("command", ["check", "verify"])
def test_a_wrong_layout_gives_status_1(truemesh, command):
    assert not assert_json(f"{command}, failing", truemesh(command, "--json", keys=WRONG, status=1))["ok"]


def test_a_failed_run_gives_status_1(truemesh, keys):
    truemesh("train", keys=keys | {"model.name": "tests.promises.own_model:not_finite", "train.steps": 1}, status=1)


@pytest.mark.parametrize("bad", [{"train.no_such_key": 1}, {"train.dtype": "int3"}, {"mesh.tp": 0}], ids=str)
def test_bad_input_gives_status_2(truemesh, keys, bad):
    assert truemesh("train", "--json", keys=keys | bad, status=2).out == ""
