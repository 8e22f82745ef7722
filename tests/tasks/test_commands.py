"""`check` and `verify` cover each task, and find the faults that are particular to them."""

import json

import pytest
import torch

from tests import fixtures
from tests.api.engines import assert_close
from tests.tasks import runs
from truemesh.run.recipe import Recipe
from truemesh.run.tasks.kto import Kto
from truemesh.tasks import AnswersTask, Dpo, Grpo

TASKS = {
    "dpo": {},
    "kto": {},
    "reward": {},
    "distill": {"distill.teacher": "gemma3-tiny", "distill.hard_share": 0.5},
    "grpo": {"grpo.beta": 0.1, "grpo.updates": 2, "grpo.ratio": "sequence"},
    "examples.own_task:Slic": {},
}
EVERY_AXIS = "pp=2,dp_shard=2,cp=2,tp=2,ep=2"


class OwnMean(Dpo):
    """Divides by what one rank has in one micro-batch."""

    def loss(self, logprobs, given):
        return {"loss": super().loss(logprobs, given)["loss"] / given["mask"].sum()}


class OwnBaseline(Grpo):
    """Normalises the part of a group that one row has."""

    def loss(self, logprobs, given):
        advantage = given["advantage"] - given["advantage"].mean(0)
        return {"loss": -advantage.unsqueeze(-1) * logprobs}


class Unpaired(AnswersTask):
    shape = "labelled"

    def loss(self, logprobs, given):
        return {"loss": ((logprobs.sum(-1) - given["reference"]) * (0.5 - given["label"]))[:, 0].sigmoid()}


@pytest.mark.parametrize("task", [Dpo, Kto])
def test_the_rounding_of_long_answers_sums_wins_nothing(task):
    logprobs = torch.full((2, 2 if task is Dpo else 1, 500), -2.0)
    reference = logprobs.sum(-1)
    reference[:, 0] -= torch.tensor([1e-4, 0.1])  # which is a rounding or two of 1,000 in float32
    given = {"mask": logprobs < 0, "reference": reference, "kl": torch.zeros(2, 1), "label": torch.ones(2, 1)}
    assert task(Recipe()).loss(logprobs, given)["accuracy"].tolist() == [False, True]


def test_a_task_of_ones_own_reads_labelled_rows(model, tmp_path):
    keys = runs.keys_of("kto", model("dense"), tmp_path) | {"task": f"{__name__}:Unpaired", "train.steps": 1}
    assert runs.trained(keys)["metrics"][0]["loss"] == pytest.approx(0.5)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("task", "layout"), fixtures.with_slow([("dpo", "")], [(task, "dp_shard=2") for task in ("dpo", "kto", "grpo")])
)
def test_a_model_without_a_family_has_no_dropout_and_enough_positions(tmp_path, task, layout):
    config = {"model_type": "gpt2", "vocab_size": 67, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24}
    folder = fixtures.save_model(tmp_path / "gpt2", config | {"bos_token_id": 1, "eos_token_id": 2})
    keys = runs.keys_of(task, folder, tmp_path, layout=layout) | {"train.check": True}
    if task == "dpo":
        long = {"prompt_ids": [*range(4, 24)], "chosen_ids": [5, 6], "rejected_ids": [7, 8]}
        short = {"prompt_ids": [4], "chosen_ids": [5], "rejected_ids": [7]}
        fixtures.write_jsonl(tmp_path / "rows.jsonl", [long, short, short | {"prompt_ids": [9]}, short])
    first = runs.trained(keys)["metrics"][0]
    assert abs(first["sampler_gap" if task == "grpo" else "margin"]) < 1e-12


def result(truemesh, command, task, layout, model="qwen3-moe-tiny", status=0):
    keys = {"model.name": model, "task": task, "data.seq_len": 512} | TASKS.get(task, {}) | fixtures.mesh_keys(layout)
    return json.loads(truemesh(command, "--json", keys=keys, status=status).out)


@pytest.mark.parametrize(("task",), fixtures.with_slow([("grpo",)], [(task,) for task in TASKS]))
def test_it_is_well_typed_on_every_axis(truemesh, task):
    assert result(truemesh, "check", task, EVERY_AXIS)["ok"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("task", "model", "layout"),
    fixtures.with_slow(
        [("grpo", "llama-tiny", "cp=2")],
        [
            *((task, "qwen3-moe-tiny", "dp_shard=2,tp=2,ep=2") for task in TASKS),
            *((task, "qwen3.5-moe-tiny", "pp=2,cp=2") for task in TASKS if task != "distill"),
        ],
    ),
)
def test_it_verifies(truemesh, task, model, layout):
    assert result(truemesh, "verify", task, layout, model)["max_error"] < 1e-9


@pytest.mark.parametrize("task", ["OwnMean", "OwnBaseline"])
def test_check_finds_a_loss_that_depends_on_what_one_rank_has(truemesh, task):
    found = result(truemesh, "check", f"{__name__}:{task}", "dp_shard=2", "llama-tiny", status=1)
    assert found["verdict"] == "bug" and "test_commands.py" in found["errors"][0]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("task", ["OwnMean", "OwnBaseline"])
def test_and_so_does_verify(truemesh, task):
    assert not result(truemesh, "verify", f"{__name__}:{task}", "dp_shard=2", "llama-tiny", status=1)["ok"]


def test_a_teacher_with_another_vocabulary_is_refused(truemesh, model, tmp_path):
    keys = runs.keys_of("distill", model("dense"), tmp_path, "llama-tiny")
    error = " ".join(truemesh("train", keys=keys, status=2).err.split())
    assert "a vocabulary of 257 tokens" in error and "one of 67" in error


def test_and_so_is_one_whose_ids_are_other_tokens(truemesh, tmp_path):
    with runs.truemesh.Engine(model={"name": "llama-tiny"}, train={"device": "cpu"}) as engine:
        engine.export(tmp_path / "teacher")
    settings = json.loads((path := tmp_path / "teacher/tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(settings))
    keys = {"task": "distill", "model.name": "llama-tiny", "distill.teacher": str(path.parent)}
    assert "2 ids are other tokens" in " ".join(truemesh("check", keys=keys, status=2).err.split())


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_sharing_a_prompt_changes_nothing(model, tmp_path, monkeypatch, capfd, task):
    keys = runs.keys_of(task, model("hybrid"), tmp_path) | {"train.steps": 2}
    shared = runs.trained(keys)
    monkeypatch.setattr("truemesh.layers.model.Model.has_only_known_layers", lambda _: False)
    apart = runs.trained(keys | {"out": str(tmp_path / "apart")})
    assert_close(apart["weights"], shared["weights"])
    assert " ".join(capfd.readouterr().err.split()).count("A prompt is read again") == 1
