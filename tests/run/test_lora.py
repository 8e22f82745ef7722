"""LoRA gives one device's result on every mesh, peft's result on one device, and exports that both open."""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import fixtures
from tests.fixtures import mesh_keys, metrics, opened, with_slow
from tests.parallel.matrix import as_layout, pairwise
from tests.tracing import assert_same, trace

LORA = {"lora.rank": 3, "lora.alpha": 5.0, "lora.targets": ["*"], "moe.bias_rate": 0.0}
COMPILED = "train.compile=full,train.compiler=aot_eager"
QUICK = [
    ("llama", "pp=2,dp_shard=2,tp=2,schedule=zero_bubble,train.micro_batch=2"),
    ("deepseek", "cp=2,tp=2,ep=2,sequence_parallel=false,train.micro_batch=8"),
    ("qwen3.5-moe-vision", "dp_shard=2,tp=2,ep=4,train.weights=graph,train.micro_batch=4"),
]
SLOW = [*map(as_layout, pairwise()), ("nine-heads", f"dp_shard=2,tp=2,{COMPILED}"), ("gpt-oss", "tp=3")]


@pytest.fixture(scope="module")
def adapted(awkward):
    return functools.cache(lambda model: trace(awkward(model) | LORA | {"train.batch": 16, "train.micro_batch": 16}))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("model", "layout"), with_slow(QUICK, SLOW))
def test_layout_matches_one_device(awkward, adapted, model, layout):
    record = adapted(model)
    assert_same(
        trace(
            awkward(model)
            | LORA
            | {"train.batch": 16, "train.micro_batch": 1 if "pp=2" in layout else 4}
            | mesh_keys(layout)
        ),
        record,
        1e-9,
    )
    for name in (name.removeprefix("initial/") for name in record if name.startswith("initial/")):
        assert torch.equal(record[f"initial/{name}"], record[f"3/weight/{name}"]) != (".lora_" in name), name


@pytest.mark.slow
def test_check_and_verify_cover_the_adapters(truemesh):
    keys = mesh_keys("dp_shard=2,tp=2") | {"model.name": "qwen3-tiny", "lora.rank": 4}
    assert "well typed" in truemesh("check", keys=keys).out
    assert "matches one device" in truemesh("verify", keys=keys).out


def loss_in(model, keys):
    total, count = 0, 0
    for row in fixtures.rows_of(keys):
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], labels, reduction="sum")
        count += (labels != -100).sum()
    return total / count


@pytest.mark.parametrize(
    ("model", "targets"),
    with_slow(
        [("llama", "q_proj *.0.mlp.*"), ("deepseek", ""), ("qwen3.5-vision", "*")],
        [(name, "") for name in ("qwen3", "qwen3-moe", "gpt-oss", "qwen3.5", "qwen3.5-moe", "qwen3.5-moe-vision")],
    ),
)
def test_both_exports_are_the_trained_model(truemesh, awkward, tmp_path, model, targets):
    run, base = tmp_path / "run", awkward(model)["model.name"]
    keys = awkward(model) | LORA | {"lora.targets": targets.split(), "out": str(run)}
    texts = {"data.validation": awkward()["data.train"]}
    if "vision" in model:
        rows = fixtures.documents(9)
        rows = [{key: [min(token, fixtures.IMAGE_TOKEN - 1) for token in row[key]] for key in row} for row in rows]
        texts = {"data.validation": [str(fixtures.write_jsonl(tmp_path / "texts.jsonl", rows))]}
    truemesh("train", keys=keys | texts)
    before, after = fixtures.validation(run).values()
    assert abs(before - after) > 1e-3
    truemesh("export", run, tmp_path / "merged")
    truemesh("export", run, tmp_path / "adapter", "--adapter")

    merged = opened(tmp_path / "merged")
    with_adapter = peft.PeftModel.from_pretrained(opened(base, dtype=torch.float64), tmp_path / "adapter")
    held = {"data.train": texts["data.validation"]}
    with torch.no_grad():
        assert [loss_in(each, held).item() for each in (merged, with_adapter)] == pytest.approx([after] * 2, abs=1e-5)
        assert_same(with_adapter.merge_and_unload().state_dict(), merged.state_dict(), 1e-12)


def test_a_step_is_pefts(truemesh, awkward, tmp_path):
    keys = awkward() | LORA | {"lora.targets": [], "out": str(tmp_path / "run"), "checkpoint.every": 1}
    keys |= {"train.batch": 40, "data.pack": False, "train.steps": 2, "optim.clip": 0.0}
    truemesh("train", keys=keys)
    truemesh("export", tmp_path / "run/checkpoints/step-00000001", tmp_path / "adapter", "--adapter")
    base = opened(keys["model.name"], dtype=torch.float64)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    loss_in(model, keys).backward()
    ours = trace({key: value for key, value in keys.items() if key != "out"})
    grads = {
        "2/grad/" + name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert len(grads) == 2 * 7 * 2
    assert_same({name: grad for name, grad in ours.items() if name.startswith("2/grad/")}, grads, 1e-6)


def test_checkpoints_hold_only_adapters_and_follow_their_base(truemesh, awkward, tmp_path):
    base, run = shutil.copytree(awkward()["model.name"], tmp_path / "base"), tmp_path / "run"
    keys = awkward() | LORA | {"model.name": str(base), "optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "whole", keys=keys)
    keys["out"] = str(run)
    truemesh("train", keys=keys | {"train.steps": 2, "mesh.tp": 2})
    assert all("lora_" in name for path in run.rglob("*.safetensors") for name in load_file(path))
    assert "is the base model" in truemesh("export", run, base, "--overwrite", status=2).err

    moved = base.rename(tmp_path / "moved")
    assert "--model NAME" in truemesh("export", run, tmp_path / "out", status=2).err
    other = fixtures.save_model(tmp_path / "other", fixtures.CONFIGS["llama"])
    weights = load_file(other / "model.safetensors")
    weights["model.embed_tokens.weight"][5] += 1
    save_file({name: tensor.clone() for name, tensor in weights.items()}, other / "model.safetensors")
    assert "does not have the weights" in truemesh("export", run, tmp_path / "out", "--model", other, status=2).err
    assert "is no folder" in truemesh("export", run, tmp_path / "out", "--model", "this:main", status=2).err
    truemesh("export", run, tmp_path / "out", "--model", moved)

    keys["model.name"] = str(moved)
    assert "lora.rank was 3 and is now 4" in truemesh("train", keys=keys | {"lora.rank": 4}, status=2).err
    assert "other weights" in truemesh("train", keys=keys | {"model.name": str(other)}, status=2).err
    truemesh("train", keys=keys)
    assert metrics(run) == [pytest.approx(line, abs=1e-9) for line in metrics(tmp_path / "whole")]
    keys["data.validation"] = keys["data.train"]
    assert "other weights" in truemesh("eval", keys=keys | {"model.name": str(other)}, status=2).err
    loss = json.loads(truemesh("eval", "--json", keys=keys).out)["loss"]
    truemesh("export", run, tmp_path / "out", "--overwrite")
    assert loss == pytest.approx(loss_in(opened(tmp_path / "out"), keys).item(), abs=1e-6)


def test_on_random_weights_the_checkpoint_is_whole(truemesh, tmp_path):
    keys = {
        "model.name": "llama-tiny",
        "lora.rank": 2,
        "train.steps": 1,
        "data.seq_len": 16,
        "out": str(tmp_path / "run"),
    }
    truemesh("train", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors").keys() == opened(tmp_path / "merged").state_dict().keys()
    assert "random weights" in truemesh("export", tmp_path / "run", tmp_path / "adapter", "--adapter", status=2).err


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora.rank": 2, "lora.targets": "query"}, "The model has q_a_proj, q_b_proj"),
        ({"lora.alpha": 2}, "Set lora.rank"),
        ({"lora.rank": 2, "moe.bias_rate": 0.1}, "changes the base model"),
        ({"lora.rank": 2, "model.freeze": "*lora*"}, "nothing to train"),
    ],
)
def test_bad_settings(truemesh, keys, cause):
    assert cause in truemesh("check", "--model.name", "deepseek-v3-tiny", keys=keys, status=2).err
