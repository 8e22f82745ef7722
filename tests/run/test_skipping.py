"""Steps that are not finite, and spikes of the loss."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.fixtures import mesh_keys, metrics, write_jsonl
from tests.promises import own_model
from truemesh.checkpoint.reading import newest_checkpoint, open_checkpoint, saved_steps
from truemesh.layers import Layer, Model
from truemesh.verifier.exports import whole_state

POISON = 66
BAD, SILENT = {"input_ids": [5, POISON, 7, 8]}, {"input_ids": [5, 6, 7, 8], "labels": [-100] * 4}
IN_ORDER = {"data.pack": False, "data.shuffle": False, "data.seq_len": 8, "train.batch": 2, "optim.warmup": 0}
LAYOUTS = ["", "pp=2", "tp=2", "cp=2", "dp_replicate=2,train.reproducible=true", "dp_shard=2,train.weights=graph"]


def good(count):
    return [{"input_ids": [5 + index % 7, 6, 7, 8, 9]} for index in range(count)]


@pytest.fixture
def keys_for(awkward, tmp_path):
    """Of a model in which one token's embedding is NaN."""

    def keys(name, rows):
        if not (folder := tmp_path / "model").exists():
            shutil.copytree(awkward("deepseek")["model.name"], folder)
            weights = load_file(folder / "model.safetensors")
            weights["model.embed_tokens.weight"][POISON] = torch.nan
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        own = {"model.name": str(folder), "model.freeze": ["*embed_tokens*"], "data.train": [str(data)]}
        return awkward("deepseek") | IN_ORDER | own | {"train.steps": len(rows) // 2, "out": str(tmp_path / name)}

    return keys


def state_of(run):
    return {key: piece.values for key, piece in whole_state(newest_checkpoint(run / "checkpoints")).items()}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "layout", ["dp_shard=2,ep=2", *(pytest.param(each, marks=pytest.mark.slow) for each in LAYOUTS)]
)
def test_a_bad_row_costs_its_step_and_nothing_else(truemesh, keys_for, tmp_path, layout):
    keys = keys_for("bad", [*good(3), BAD, *good(2)]) | mesh_keys(layout)
    said = truemesh("train", keys=keys).err
    assert said.count("Step 2 is skipped, since its loss is not finite") == 1
    assert "bad.jsonl:3, 4." in said.replace("\n", " ")
    lines = metrics(tmp_path / "bad")
    assert [line.get("skipped") for line in lines] == [None, True, None]
    assert (lines[1]["loss"], "NaN" in (tmp_path / "bad/metrics.jsonl").read_text()) == (None, False)
    truemesh("train", keys=keys_for("silent", [*good(2), SILENT, SILENT, *good(2)]))
    torch.testing.assert_close(state_of(tmp_path / "bad"), state_of(tmp_path / "silent"), equal_nan=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_bad_pair_is_skipped(truemesh, keys_for, tmp_path):
    pairs = [{"prompt_ids": [5, token], "chosen_ids": [6], "rejected_ids": [7]} for token in (8, 9, 8, POISON, 9, 8)]
    keys = keys_for("run", pairs) | mesh_keys("pp=2,optim.kind=muon") | {"task": "dpo"}
    assert "run.jsonl:3, 4." in truemesh("train", keys=keys).err.replace("\n", " ")
    assert [line.get("skipped") for line in metrics(tmp_path / "run")] == [None, True, None]
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_any_steps_rows_are_shown(truemesh, keys_for, tmp_path):
    keys = keys_for("run", [*good(3), BAD, *good(2)])
    found = json.loads(truemesh("data", "--step", 2, "--json", keys=keys).out)["dump"]
    assert [(each["row"], each["input_ids"]) for each in found] == [(1, good(3)[2]["input_ids"]), (2, BAD["input_ids"])]
    assert f"Row 2: {tmp_path / 'run.jsonl'}:4" in truemesh("data", "--step", 2, keys=keys).out
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}])
    lines = truemesh("data", "--step", 1, "--dump", keys=keys | {"task": "dpo", "data.train": [str(pairs)]}).out
    assert [json.loads(line)["input_ids"] for line in lines.splitlines()] == [[5, 6], [5, 7]] * 2


def test_rows_that_are_no_longer_the_runs_are_shown_with_a_warning(truemesh, keys_for):
    truemesh("train", keys=(keys := keys_for("run", good(4))))
    assert "warning" not in truemesh("data", "--step", 1, keys=keys).err
    assert "train.seed" in truemesh("data", "--step", 1, keys=keys | {"train.seed": 7}).err
    assert "not the rows that" in truemesh("data", "--step", 1, keys=keys_for("run", good(5))).err


def test_several_in_a_row_save_and_stop_and_the_run_goes_on_after_them(truemesh, keys_for, tmp_path):
    keys = keys_for("run", [*good(4), *[BAD] * 6, *good(4)]) | {"checkpoint.every": 2, "checkpoint.keep": 1}
    assert "3 skipped steps in a row, and saved step 5" in truemesh("train", keys=keys, status=1).err
    assert {2, 5} <= saved_steps(tmp_path / "run/checkpoints").keys()
    assert math.isfinite(json.loads(truemesh("train", "--json", keys=keys).out)["loss"])
    assert [line["step"] for line in metrics(tmp_path / "run") if "skipped" in line] == [3, 4, 5]
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [7]


def test_a_diverged_run_stops_and_keeps_its_older_checkpoint(truemesh, awkward, tmp_path):
    keys = awkward() | {"train.dtype": "float32", "checkpoint.keep": 1, "out": str(tmp_path)}
    truemesh("train", keys=keys | {"train.steps": 1})
    assert "diverged" in truemesh("train", keys=keys | {"optim.lr": 1e30, "train.steps": 9}, status=1).err
    assert list(saved_steps(tmp_path / "checkpoints")) == [1, 5]


def test_a_run_that_applies_no_step_fails(truemesh, keys_for, tmp_path):
    assert "learnt nothing" in truemesh("train", keys=keys_for("run", [BAD] * 2), status=1).err
    assert not saved_steps(tmp_path / "run/checkpoints")


def test_a_spike_is_skipped_alike_after_a_resume(truemesh, awkward, tmp_path):
    usual, odd = good(1) * 2, [{"input_ids": [50, 41, 32, 23, 14]}] * 2
    data = write_jsonl(tmp_path / "rows.jsonl", usual * 40 + odd + usual * 2)
    keys = awkward() | IN_ORDER | {"data.train": [str(data)], "optim.schedule": "constant", "train.skip_spikes": 3}
    assert "Step 41 is skipped" in truemesh("train", "--out", tmp_path / "whole", keys=keys | {"train.steps": 43}).err
    for steps in (40, 41, 43):
        truemesh("train", "--out", tmp_path / "resumed", keys=keys | {"train.steps": steps})
        if steps == 40:
            before = state_of(tmp_path / "resumed")
        elif steps == 41:
            torch.testing.assert_close(state_of(tmp_path / "resumed"), before, rtol=0, atol=0)
    assert [line["step"] for line in metrics(tmp_path / "resumed") if "skipped" in line] == [41]
    torch.testing.assert_close(state_of(tmp_path / "resumed"), state_of(tmp_path / "whole"), rtol=0, atol=0)


class RunningMean(Layer):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x, batch):
        x = x / (batch.tokens != 30).unsqueeze(-1)
        self.mean.lerp_(x.detach().mean().to(self.mean.dtype), 0.1)
        return x - self.mean.clone()


def with_running_mean(mesh, small):
    first, *rest = own_model.build(mesh, small).units.items()
    return Model(dict([first, ("centre", RunningMean(mesh)), *rest]), own_model.VOCABULARY)


def test_a_bad_row_leaves_running_statistics_as_they_were(truemesh, awkward, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [*good(3), {"input_ids": [5, 30, 7]}, *good(2)])
    keys = awkward() | IN_ORDER | {"model.name": f"{__name__}:with_running_mean", "data.train": [str(data)]}
    truemesh("train", "--out", tmp_path / "run", keys=keys)
    assert [line.get("skipped") for line in metrics(tmp_path / "run")] == [None, True, None]


def test_a_validation_that_is_not_finite_costs_no_step(truemesh, keys_for, tmp_path):
    keys = keys_for("run", good(8)) | {"data.validation": [str(write_jsonl(tmp_path / "held.jsonl", [BAD]))]}
    assert "not finite on" in truemesh("train", keys=keys, status=1).err and not metrics(tmp_path / "run")
    truemesh("train", keys=keys | {"data.validation": [], "train.steps": 1})
    said = truemesh("train", keys=keys | {"train.validate_every": 2}, status=1).err
    assert "held.jsonl. The validation after step 2 is left out" in " ".join(said.split())
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [1, 4]


class Kink(Layer):
    def forward(self, x, batch):
        """Its value is x. For one token, its gradient is NaN."""
        return x + 0 * (x * 0 + (batch.tokens != 30).unsqueeze(-1).all()).sqrt()


def with_a_kink(mesh, small):
    first, *rest = own_model.build(mesh, small).units.items()
    return Model(dict([first, ("kink", Kink(mesh)), *rest]), own_model.VOCABULARY)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "layout",
    [
        "pp=2,optim.kind=muon",
        "tp=2,mesh.sequence_parallel=false,train.dtype=bfloat16",
        "dp_shard=2,train.reproducible=true",
    ],
)
def test_a_gradient_that_alone_is_not_finite_changes_nothing(truemesh, awkward, tmp_path, layout):
    """Only the first unit's is, on one data rank."""
    rows = [*good(3), {"input_ids": [5, 30, 7]}, *good(2)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    own = {"model.name": f"{__name__}:with_a_kink", "data.train": [str(data)], "train.check": False}
    keys = awkward() | IN_ORDER | own | mesh_keys(layout) | {"checkpoint.every": 1, "out": str(tmp_path / "run")}
    assert "Step 2 is skipped, since its gradient is not finite" in truemesh("train", keys=keys).err
    assert [line.get("skipped") for line in metrics(tmp_path / "run")] == [None, True, None]
    first, second, _ = (
        whole_state(open_checkpoint(each)) for each in saved_steps(tmp_path / "run/checkpoints").values()
    )
    assert all(torch.equal(piece.values, second[key].values) for key, piece in first.items())
