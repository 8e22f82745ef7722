"""Nemotron-H is transformers' model, and one device's on every mesh."""

import functools
import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import fixtures
from tests.fixtures import CONFIGS, mesh_keys, opened, with_slow
from tests.models import test_transformers as common
from tests.run.test_lora import COMPILED as ONE_GRAPH
from tests.run.test_lora import LORA, loss_in
from tests.tracing import assert_same, trace
from truemesh.errors import InputError
from truemesh.layers.lora import Lora, add_adapters
from truemesh.models.config import read_config
from truemesh.spmd import Mesh

FULL, PLAIN = "nemotron-h", "nemotron-h-plain"
ALL_AXES = "pp=2,dp_shard=2,cp=2,tp=2,ep=4"


def test_the_export_has_the_published_tensors_with_the_prediction_heads(truemesh, awkward, tmp_path):
    base = shutil.copytree(awkward(FULL)["model.name"], tmp_path / "base")
    heads = {"mtp.layers.0.eh_proj.weight": torch.randn(24, 48), "mtp.layers.1.norm.weight": torch.randn(24)}
    save_file(published := load_file(base / "model.safetensors") | heads, base / "model.safetensors")
    assert "backbone.layers.2.mixer.experts.11.up_proj.weight" in published
    keys = awkward(FULL) | {"model.name": str(base), "train.steps": 1, "train.micro_batch": 8}
    truemesh("train", "--out", tmp_path / "run", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert exported.keys() == published.keys()
    torch.testing.assert_close({key: exported[key] for key in heads}, heads, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "cp=2,tp=2"])
def test_packed_documents_share_no_state(truemesh, awkward, tmp_path, layout):
    keys = awkward(FULL) | mesh_keys(layout) | {"data.seq_len": 92}  # three chunks
    keys["data.validation"] = keys["data.train"]
    loss = json.loads(truemesh("eval", "--json", "--out", tmp_path / "none", keys=keys).out)["loss"]
    assert loss == pytest.approx(loss_in(opened(keys["model.name"]), keys).item(), abs=common.LOSS_TOLERANCE)


@pytest.fixture(scope="module")
def alone(awkward):
    @functools.cache
    def of(name, has_adapters=False):
        keys = awkward(name) | {"train.batch": 8, "data.seq_len": 70, "train.steps": 2} | (LORA if has_adapters else {})
        return keys, trace(keys | {"train.micro_batch": 8})

    return of


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "layout"),
    with_slow(
        [(FULL, "cp=2,tp=2,ep=2,train.micro_batch=4")],
        [
            *((FULL, axis) for axis in ("dp_shard=2", "dp_replicate=2", "tp=2", "cp=2", "pp=2", "dp_shard=2,ep=2")),
            (FULL, ALL_AXES),
            (FULL, "cp=3,train.recompute=selective,train.kernels=reference,train.micro_batch=8"),
            (FULL, "tp=3,sequence_parallel=false,train.recompute=full"),
            (FULL, f"cp=2,tp=2,ep=2,train.weights=graph,{ONE_GRAPH}"),
            (PLAIN, f"dp_shard=2,cp=2,train.weights=graph,train.recompute=selective,{ONE_GRAPH}"),
            (PLAIN, "cp=2,tp=2,sequence_parallel=false"),
        ],
    ),
)
def test_layout_is_well_typed_and_matches_one_device(alone, name, layout):
    keys, expected = alone(name)
    assert_same(trace(keys | mesh_keys(layout) | {"train.check": True}), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_adapters_match_one_device(alone):
    keys, expected = alone(FULL, has_adapters=True)
    assert_same(trace(keys | mesh_keys("cp=2,tp=2,ep=2") | {"train.check": True}), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"lora.targets": [], "lora.tokens": ["5"]},
        {"lora.targets": ["in_proj"], "lora.full": ["conv1d", "experts", "embeddings", "norm_f"]},
    ],
)
def test_peft_opens_the_adapter(truemesh, awkward, tmp_path, keys):
    run, keys = tmp_path / "run", awkward(FULL) | LORA | keys
    said = truemesh("train", "--out", run, keys=keys | {"data.validation": keys["data.train"]}).err
    assert ("out_proj" in said) == (not keys["lora.targets"])
    before, after = fixtures.validation(run).values()
    assert abs(before - after) > 1e-3
    truemesh("export", run, tmp_path / "merged")
    truemesh("export", run, tmp_path / "adapter", "--adapter")
    merged = opened(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(opened(keys["model.name"], dtype=torch.float64), tmp_path / "adapter")
    with torch.no_grad():
        assert [loss_in(each, keys).item() for each in (merged, adapted)] == pytest.approx([after] * 2, abs=1e-5)
    again = awkward(FULL) | {"model.name": str(tmp_path / "adapter"), "data.validation": keys["data.train"]}
    result = json.loads(truemesh("eval", "--json", "--out", tmp_path / "none", keys=again).out)
    assert result["loss"] == pytest.approx(after, abs=1e-9)


def test_an_adapter_that_peft_would_refuse_is_refused():
    model = fixtures.build_model(read_config(CONFIGS[FULL], FULL), Mesh())
    with pytest.raises(InputError, match='"out_proj" cannot be adapted, since peft'):
        add_adapters(model, Lora(2, 2.0, ["q_proj", "out_proj"]))


@pytest.mark.slow
def test_a_run_generates_as_transformers_does_and_takes_new_tokens(truemesh, tmp_path):
    rows = fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"text": "one two three four five"}] * 16)
    keys = {"data.train": [str(rows)], "data.seq_len": 48, "train.batch": 2, "optim.lr": 5e-3, "train.check": False}
    truemesh("train", "--out", tmp_path / "run", keys=keys | {"model.name": "nemotron-h-tiny", "train.steps": 40})
    assert "three four" in truemesh("generate", tmp_path / "run", "one two", "--temperature", 0).out
    truemesh("export", tmp_path / "run", tmp_path / "export")
    keys |= {"model.name": str(tmp_path / "export"), "model.new_tokens": ["<new>"], "train.steps": 1}
    truemesh("train", "--out", tmp_path / "grown", keys=keys)
    assert fixtures.metrics(tmp_path / "grown")[0]["loss"] < 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_check_verify_and_plan(truemesh):
    keys = {"model.name": "nemotron-3-ultra-550b", "data.seq_len": 8192, "train.batch": 64}
    assert "well typed" in truemesh("check", keys=keys | mesh_keys("pp=4,dp_shard=8,cp=2,tp=8,ep=64")).out
    assert "matches one device" in truemesh("verify", keys=keys | mesh_keys("cp=2,tp=2,ep=4")).out
    assert "dp_shard" in truemesh("plan", "--model.name", "nemotron-h-small", "--devices", 2).out


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_the_keys_of_published_files_are_accepted_in_silence(capfd, infinity):
    published = {
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        "hybrid_override_pattern": "M-M*E",
        "mtp_hybrid_override_pattern": "*E",
        "num_hidden_layers": 5,
        "num_nextn_predict_layers": 1,
        "time_step_limit": [0.0, infinity],
        "attention_head_dim": 128,
        "rms_norm_eps": 1e-5,
        "norm_eps": 1e-5,
        "time_step_rank": 256,
        "partial_rotary_factor": 1.0,
        "rope_theta": 10_000,
        "mamba_num_groups": 8,
        "mamba_state_dim": 128,
    }
    config = read_config(published, "published")
    assert (config["time_step_limit"], config["hybrid_override_pattern"]) == ([0, math.inf], "M-M*E")
    assert read_config(config, "exported") == config
    assert not capfd.readouterr().err


def test_keys_that_transformers_ignores_are_reported(capfd):
    config = read_config(CONFIGS[FULL] | {"tie_word_embeddings": True, "sliding_window": 5}, FULL)
    assert "ignores tie_word_embeddings, sliding_window" in capfd.readouterr().err
    assert "lm_head.weight" in fixtures.build_model(config, Mesh()).declared()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("auto_map", {"AutoModelForCausalLM": "other.Model"}),
        ("attention_dropout", 0.1),
        ("hybrid_override_pattern", ""),
        ("mamba_hidden_act", "xielu"),
        ("moe_latent_size", 0),
        ("n_group", 5),
        ("n_groups", 2),
        ("ssm_state_size", 0),
        ("time_step_limit", [1.0]),
        ("time_step_min", 0.0),
    ],
)
def test_what_makes_no_model_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=key):
        read_config(CONFIGS[FULL] | {key: value}, FULL)
