"""Steps whose targets were all cut."""

import json

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import truemesh as package
from tests.fixtures import mesh_keys, metrics, with_slow, write_jsonl

ANSWERED = {"input_ids": [5, 6, 7, 8]}
CUT = {"input_ids": [*range(1, 12)], "labels": [-100] * 10 + [11]}


@pytest.fixture
def keys(awkward, tmp_path):
    """Of four steps, the second and the last have no target."""
    data = write_jsonl(tmp_path / "rows.jsonl", [ANSWERED, CUT, CUT, CUT] * 2)
    rows = {"data.train": [str(data)], "data.pack": False, "data.shuffle": False, "data.seq_len": 8, "train.batch": 2}
    return awkward("deepseek") | rows | {"train.steps": 4, "checkpoint.every": 1, "optim.schedule": "constant"}


def state_at(run, step):
    files = sorted((run / f"checkpoints/step-{step:08}").glob("*.safetensors"))
    return {(file.name, name): tensor.tolist() for file in files for name, tensor in load_file(file).items()}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("layout", "resumes"),
    with_slow(
        [("", False), ("dp_shard=2,ep=2", True)],
        [("pp=2,tp=2", False), ("cp=2,train.weights=graph", True), ("lora.rank=2,moe.bias_rate=0", True)],
    ),
)
def test_nothing_moves_and_no_loss_is_shown(truemesh, keys, tmp_path, layout, resumes):
    run = tmp_path / "run"
    keys |= mesh_keys(layout) | {"out": str(run), "report.tensorboard": True}
    if resumes:
        truemesh("train", keys=keys | {"train.steps": 1})
    output = truemesh("train", "--json", keys=keys)

    first, second, third, fourth = (state_at(run, step) for step in range(1, 5))
    assert first == second != third == fourth
    lines = metrics(run)
    assert [(line["step"], line["tokens"]) for line in lines] == [(1, 3), (2, 0), (3, 3), (4, 0)]
    assert [line[key] for line in lines[1::2] for key in ("loss", "grad_norm")] == [None] * 4
    assert json.loads(output.out)["loss"] == lines[2]["loss"] > 0
    assert output.err.count("has no target") == 1
    assert "step 4/4  epoch 1.00  no targets" in output.err
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for name in ("loss", "grad_norm") for event in events.Scalars(name)] == [1, 3, 1, 3]


def test_on_step_gets_only_steps_with_a_loss_and_progress_shows_the_rest(keys, tmp_path, capfd):
    seen, tables = [], {}
    for key, value in keys.items():
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    package.train(out=str(tmp_path / "run"), on_step=seen.append, **tables)
    assert [line["step"] for line in seen] == [1, 3]
    shown = f"step 1/4  epoch 0.25  loss {seen[0]['loss']:.4f}  grad norm {seen[0]['grad_norm']:.3g}  lr 5.00e-03"
    assert shown in capfd.readouterr().err
