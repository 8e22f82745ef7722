import json
import signal
import tomllib

import pytest

from tests.fixtures import mesh_keys, metrics, validation, with_slow
from truemesh.errors import RunError
from truemesh.run.evaluation import mean_loss

COMPILED = "train.compiler=aot_eager,train.compile"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("llama", "pp=2,dp_shard=2,schedule=dualpipe"), ("deepseek", "dp_shard=2,tp=2,ep=2,train.micro_batch=4")],
        [
            *(
                ("llama", f"pp=2,dp_shard=2,schedule={name}")
                for name in ("1f1b", "gpipe", "interleaved", "zero_bubble")
            ),
            ("gpt-oss", "pp=2,cp=2,ep=2,schedule=zero_bubble,train.weights=graph"),
            ("qwen3.5-moe-vision", "dp_replicate=2,dp_shard=2,cp=2,ep=2"),
            ("qwen3.5-vision", "pp=2,dp_shard=2"),
            ("llama", f"dp_shard=2,{COMPILED}=full"),
            ("llama", f"dp_shard=2,{COMPILED}=blocks"),
        ],
    ),
)
def test_validation_is_evals_loss_and_leaves_the_training_alone(truemesh, awkward, tmp_path, model, layout):
    keys = awkward(model) | {"data.hold_out": 0.2}
    checked, plain = (tmp_path / name for name in ("checked", "plain"))
    before = json.loads(truemesh("eval", "--json", "--out", checked, keys=keys).out)["loss"]
    output = truemesh("train", "--json", "--out", checked, "--train.validate-every", 2, keys=keys | mesh_keys(layout))
    after = json.loads(truemesh("eval", "--json", "--out", checked, keys=keys).out)["loss"]
    losses = validation(checked)
    assert list(losses) == [0, 2, 3]
    assert (losses[0], losses[3]) == pytest.approx((before, after), abs=1e-9)
    assert json.loads(output.out)["validation_loss"] == losses[3]
    assert json.loads(output.out)["graphs"] == {"full": 1, "blocks": 2}.get(mesh_keys(layout).get("train.compile"), 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truemesh.run.job.validation_rows", lambda *arguments: None)
        truemesh("train", "--out", plain, keys=keys)
    assert metrics(checked) == [pytest.approx(line, abs=1e-9) for line in metrics(plain)]


@pytest.mark.parametrize(("step", "ending"), with_slow([(3, "crash"), (2, "signal")], [(3, "signal")]))
def test_a_validation_that_is_cut_short_loses_no_step_and_is_done_on_resuming(
    truemesh, awkward, tmp_path, step, ending
):
    keys = awkward() | {
        "data.hold_out": 0.2,
        "train.validate_every": 2,
        "train.dtype": "bfloat16",
        "train.weights": "graph",
        "train.micro_batch": 4,
    }
    truemesh("train", "--out", tmp_path / "whole", keys=keys)

    def cut_short(job, rows, engine, poll):
        if engine.steps_done == step:
            signal.raise_signal(signal.SIGTERM)
            if ending == "crash":
                raise RunError("out of memory")
        return mean_loss(job, rows, engine, poll)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truemesh.run.tasks.task.mean_loss", cut_short)
        truemesh("train", "--out", tmp_path / "run", keys=keys, status=1 if ending == "crash" else 143)
    assert step not in validation(tmp_path / "run")
    assert f"resumed after step {step}" in truemesh("train", "--out", tmp_path / "run", keys=keys).err
    assert validation(tmp_path / "run") == validation(tmp_path / "whole")
    assert "held out only 0.2" in truemesh("eval", tmp_path / "run/recipe.toml", "--data.hold-out", 0.5, status=2).err


def test_epochs_decide_the_steps_and_a_flag_decides_between_the_two(truemesh, awkward, tmp_path):
    keys = {key: value for key, value in awkward().items() if key not in ("train.steps", "optim.warmup")}
    keys |= {"data.pack": False, "out": str(tmp_path)}
    truemesh("train", "--train.epochs", 4, keys=keys)
    lines, recipe = metrics(tmp_path), tmp_path / "recipe.toml"
    assert len(lines) == 4 * 40 / 8
    assert sum(line["tokens"] for line in lines) == 4 * json.loads(truemesh("data", "--json", keys=keys).out)["targets"]
    assert tomllib.loads(recipe.read_text())["optim"]["warmup"] == 2

    for flags, steps in ([], 20), (["--train.epochs", 4.1], 21), (["--train.steps", 22], 22):
        assert json.loads(truemesh("train", recipe, "--json", *flags).out)["steps"] == steps
    assert "Give one" in truemesh("train", recipe, "--train.epochs", 9, "--train.steps", 30, status=2).err


def test_a_mixture_resumes_and_other_files_are_refused(truemesh, awkward, tmp_path):
    (other := tmp_path / "other.jsonl").write_text('{"input_ids": [1, 2, 3]}')

    def keys(weight):
        mixture = [{"path": awkward()["data.train"][0], "weight": weight}, {"path": str(other), "weight": 1}]
        return awkward() | {"data.train": mixture, "optim.schedule": "constant"}

    truemesh("train", "--out", tmp_path / "whole", keys=keys(3))
    truemesh("train", "--out", tmp_path / "run", keys=keys(3) | {"train.steps": 1})
    truemesh("train", tmp_path / "run/recipe.toml", "--train.steps", 3)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    other.write_text('{"input_ids": [1, 2, 4]}')
    assert "other.jsonl has changed" in truemesh("train", tmp_path / "run/recipe.toml", status=2).err
