"""Nemotron-H is transformers' model, and one device's on every mesh."""

import functools
import json
import math
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import fixtures
from tests.fixtures import mesh_keys, opened, with_slow
from tests.models import test_transformers as common
from tests.run.test_lora import COMPILED as ONE_GRAPH
from tests.run.test_lora import LORA, loss_in
from tests.tracing import assert_same, trace
from truemesh import register_family
from truemesh.errors import InputError
from truemesh.layers.lora import Lora, add_adapters
from truemesh.models.config import read_config
from truemesh.models.nemotron_h import NEMOTRON_H
from truemesh.models.registry import PRESETS
from truemesh.spmd import Mesh

_AWKWARD = {
    "model_type": "nemotron_h",
    "vocab_size": fixtures.VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": 3,
    "mamba_head_dim": 5,
    "ssm_state_size": 7,
    "chunk_size": 8,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 13,
    "moe_shared_expert_intermediate_size": 11,
}
CONFIGS = {
    # Three groups of three heads: tp=2 pads the groups, and cp=2 the heads, unless tp=2 has left it two groups.
    "nemotron-h": {
        **_AWKWARD,
        "hybrid_override_pattern": "M*E-M",
        "mamba_num_heads": 9,
        "n_groups": 3,
        "use_bias": True,
        "mlp_bias": True,
        "moe_latent_size": 10,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        # Both limits clamp.
        "time_step_limit": [0.3, 1.0],
    },
    # The other side of each option.
    "nemotron-h-plain": {
        **_AWKWARD,
        "layers_block_type": ["mamba", "moe", "attention"],
        "mamba_num_heads": 4,
        "n_groups": 1,
        "conv_kernel": 3,
        "use_conv_bias": False,
        "mamba_hidden_act": "gelu",
        "mlp_hidden_act": "silu",
        "norm_topk_prob": False,
        "layer_norm_epsilon": 1e-3,
    },
}
FULL, PLAIN = CONFIGS
ALL_AXES = "pp=2,dp_shard=2,cp=2,tp=2,ep=4"


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    register_family(NEMOTRON_H)
    for name, config in CONFIGS.items():
        monkeypatch.setitem(fixtures.CONFIGS, name, config)
    monkeypatch.setattr(common, "as_in_transformers", as_in_transformers)


def as_in_transformers(tensors, name, model_type):
    owner, _, leaf = name.rpartition(".")
    parts = [tensors[key] for part in ("z", "x", "B", "C", "dt") if (key := f"{owner}.{part}.{leaf}") in tensors]
    return torch.cat(parts) if parts else tensors[name]


@pytest.mark.parametrize("name", [FULL, pytest.param(PLAIN, marks=pytest.mark.slow)])
def test_three_steps_match_transformers(truemesh, awkward, tmp_path, name):
    common.compare_three_steps(truemesh, awkward, tmp_path, name)
    published = load_file(tmp_path / "export/model.safetensors")
    assert published.keys() == load_file(f"{awkward(name)['model.name']}/model.safetensors").keys()
    assert all(key.startswith(("backbone.", "lm_head.")) for key in published)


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


@pytest.mark.parametrize("preset", NEMOTRON_H.presets)
def test_presets_have_the_parameters_of_transformers(preset):
    config, shapes = common.shapes_of(preset)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**PRESETS[preset]))
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    names = {re.sub(r"\.(z|x|B|C|dt)\.", ".", name) for name in shapes}
    shapes = {name: as_in_transformers(tensors, name, config["model_type"]).shape for name in names}
    assert shapes == {name: parameter.shape for name, parameter in theirs.named_parameters()}


def test_every_key_of_transformers_is_read_or_refused():
    assert not common.ignored_keys("nemotron_h")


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
