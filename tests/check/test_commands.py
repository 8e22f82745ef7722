import json
import math

import pytest
import torch

from tests.fixtures import mesh_keys, with_slow
from tests.parallel.test_layouts import QUICK, SLOW
from tests.plan.measuring import count_bytes
from truemesh.check.step_types import check
from truemesh.check.trace import trace_step
from truemesh.layers import Embedding, Head, Layer, Model, normal
from truemesh.models.registry import PRESETS
from truemesh.models.source import find_model
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.spmd import Mesh

EXAMPLE = {"model.name": "examples.gated_bigram:build", "mesh.dp_shard": 2, "mesh.tp": 2, "data.seq_len": 32}


def settled(keys):
    return resolve_any_batch(read_recipe(None, keys))[:2]


@pytest.mark.parametrize(("model", "layout"), with_slow(QUICK[1::3], QUICK + SLOW))
def test_every_layout_passes_check(awkward, model, layout):
    assert check(*settled(awkward(model) | mesh_keys(layout))).errors == []


VERIFIED = [
    ("nine-heads", "tp=2"),
    ("llama", ""),
    ("gpt-oss", "pp=2,cp=2,ep=2,schedule=zero_bubble"),
    ("qwen3.5-moe-vision", "dp_shard=2,ep=2"),
]
ALSO_VERIFIED = [
    ("qwen3", "dp_replicate=2,dp_shard=2,train.recompute=selective"),
    ("deepseek", "dp_shard=4,ep=2,train.recompute=full"),
    ("qwen3.5-moe-vision", "dp_shard=2,tp=2,ep=2"),
    ("qwen3-moe", "dp_shard=2,ep=2"),
]


@pytest.mark.parametrize(("model", "layout"), with_slow(VERIFIED, ALSO_VERIFIED + QUICK))
def test_every_layout_passes_verify(truemesh, awkward, model, layout):
    output = truemesh("verify", "--json", keys=awkward(model) | mesh_keys(layout))
    result = json.loads(output.out)
    assert (result["ok"], result["first_difference"]) == (True, None)
    assert result["max_error"] < 1e-9
    assert "train.steps: 3 -> 5" in output.err


def test_verify_runs_the_recipe_unshrunk(truemesh, awkward, tmp_path):
    result = json.loads(
        truemesh("verify", "--json", "--full", "--mesh.tp", 3, "--out", tmp_path / "run", keys=awkward()).out
    )
    assert (result["ok"], result["shrunk"]) == (True, [])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "preset",
    [
        "llama-3.1-405b",
        "deepseek-v3-671b",
        *(pytest.param(name, marks=pytest.mark.slow) for name in PRESETS),
    ],
)
def test_presets_pass_at_full_size_without_data(truemesh, preset):
    keys = {
        "model.name": preset,
        "mesh.pp": 8,
        "mesh.dp_shard": 64,
        "mesh.cp": 2,
        "mesh.tp": 4,
        "mesh.ep": math.gcd(16, find_model(preset).build(Mesh()).expert_multiple or 1),
        "data.train": ["absent.jsonl"],
        "train.device": "cuda",
    }
    result = json.loads(truemesh("check", "--json", keys=keys).out)
    assert (result["ok"], result["ranks"], result["errors"]) == (True, 4096, [])
    assert result["bytes"]["dp_replicate"] == 0 < min(result["bytes"][axis] for axis in ("pp", "dp_shard", "cp", "tp"))


def test_each_kind_of_block_is_traced_once(awkward):
    trace = trace_step(*settled({"model.name": "llama-3.1-70b", "data.seq_len": 64}), rank=0)
    assert [len(later) for later in trace.repeats.values()] == [0, 79, 0, 0]
    # A full block and one with a window.
    assert not any(trace_step(*settled(awkward("qwen3")), rank=0).repeats.values())


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", "dp_replicate=2,dp_shard=2,tp=2,train.dtype=bfloat16,train.recompute=selective"),
        ("nine-heads", "dp_shard=2,tp=2,train.weights=graph,train.recompute=full"),
        ("llama", "dp_replicate=2,dp_shard=2,train.weights=graph,train.hold_weights=false"),
        ("qwen3.5-moe", "cp=2,tp=2,ep=2"),
        ("qwen3", "pp=2,dp_shard=2,schedule=interleaved"),
        ("gpt-oss", "dp_replicate=2,dp_shard=2,tp=2,ep=4,train.recompute=full"),
        pytest.param("deepseek", "dp_replicate=2,dp_shard=2,tp=2,ep=2,optim.kind=muon", marks=pytest.mark.slow),
    ],
)
def test_bytes_equal_those_of_a_real_step(awkward, tmp_path, model, layout):
    keys = awkward(model) | mesh_keys(layout) | {"out": str(tmp_path)}
    predicted = {axis: size for axis, size in check(*settled(keys)).bytes.items() if size}
    assert predicted == pytest.approx(count_bytes(keys), abs=2)  # whole bytes


def test_explain_shows_types_and_collectives(truemesh):
    text = " ".join(truemesh("check", "--explain", "--train.batch", 2, keys=EXAMPLE).out.split())
    assert "mixers.0 (and 3 like it) float32[2, 32, 128] {dp_shard: S(0), tp: S(1)}" in text
    assert "reduce-scatter tp 4 32.8 kB forward of mixers.0.out" in text


def test_a_users_model_is_checked_verified_trained_and_resumed(truemesh, tmp_path):
    assert json.loads(truemesh("verify", "--json", keys=EXAMPLE | mesh_keys("pp=2,dp_shard=1,cp=2")).out)["ok"]
    keys = EXAMPLE | {"out": str(tmp_path / "run"), "optim.lr": 1e-2}
    assert "well typed" in truemesh("train", "--train.steps", 4, keys=keys).err
    result = truemesh("train", "--json", "--train.steps", 12, keys=keys | {"mesh.dp_shard": 1, "mesh.tp": 1})
    assert json.loads(result.out)["loss"] < math.log(257) - 1
    truemesh("export", tmp_path / "run", tmp_path / "export")


def test_the_guides_bug_gives_the_guides_message(truemesh, tmp_path, monkeypatch, pytestconfig):
    source = (pytestconfig.rootpath / "examples" / "gated_bigram.py").read_text()
    (tmp_path / "my_model.py").write_text(
        source.replace("constant(1), tp=R", "constant(1), tp=I").replace("Mesh, R", "I, Mesh, R")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    guide = (pytestconfig.rootpath / "docs" / "own-model.md").read_text()
    keys = {"model.name": "my_model:build", "mesh.tp": 2}
    assert truemesh("check", keys=keys, status=1).out.splitlines()[0] in guide
    said = truemesh("verify", keys=keys, status=1).out
    assert said.startswith("The layout does not match one device.")
    assert said.partition("The runs part")[2].strip() in " ".join(guide.split())


def test_train_checks_first_unless_told_not_to(truemesh, awkward, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text('{"input_ids": [1, 2, 3]}')
    keys = {
        "model.name": "tests.check.faults:clip_norm_not_summed",
        "mesh.dp_shard": 2,
        "train.steps": 1,
        "data.seq_len": 8,
    }
    keys |= {"data.train": [str(data)], "out": str(tmp_path / "run")}
    assert "pending sum over dp_shard" in truemesh("train", keys=keys, status=1).err
    assert not (tmp_path / "run").exists()
    truemesh("train", "--train.check", "false", keys=keys)


class Unruly(Layer):
    def forward(self, x, batch):
        return torch.fft.fft(x).real


def around(mesh, unit):
    return Model({"embed": Embedding(mesh, 8, 4, normal(1)), "unit": unit, "head": Head(mesh, 8, 4, normal(1))}, 8)


def without_a_rule(mesh, small):
    return around(mesh, Unruly(mesh))


def undeclared(mesh, small):
    return around(mesh, torch.nn.Linear(4, 4, device="meta"))


def test_a_missing_rule_is_not_called_a_bug(truemesh):
    result = json.loads(
        truemesh("check", "--json", "--mesh.tp", 2, "--model.name", f"{__name__}:without_a_rule", status=1).out
    )
    assert (result["ok"], result["verdict"]) == (False, "unchecked")
    assert "no sharding rule" in result["errors"][0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.module:build", "No module named 'absent'"),
        ("examples.gated_bigram:biuld", "Did you mean build?"),
        ("builtins:divmod", "function(mesh, small)"),
        ("builtins:slice", "must return a truemesh.layers.Model"),
        (f"{__name__}:undeclared", "unit.weight has no values and no declaration"),
    ],
)
def test_a_bad_function_is_bad_input(truemesh, name, cause):
    assert cause in truemesh("check", "--model.name", name, status=2).err
