"""What sets the later families apart: their configs, their files, their adapters and their generation."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import fixtures
from tests.fixtures import CONFIGS, mesh_keys, opened, with_slow
from tests.models.test_transformers import compare_packed_evaluation
from tests.parallel.matrix import SPARSE_VARIANTS, VARIANTS
from tests.run.test_generation import by_transformers, said, trained  # noqa: F401
from tests.run.test_lora import LORA, loss_in
from tests.tracing import assert_same
from truemesh.errors import InputError
from truemesh.layers.rope import LongRope
from truemesh.models.config import config_file, defining_keys, read_config
from truemesh.models.fit import Fit
from truemesh.models.miniature import miniature
from truemesh.spmd import Mesh

# Spelt as on the hub, with the keys that transformers' classes lack.
PUBLISHED = {
    "qwen2.5": {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 131072, "use_mrope": False},
    "ministral": {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "mixtral": {"model_type": "mixtral", "router_jitter_noise": 0.0, "sliding_window": None, "rope_theta": 1e6},
    "glm-4.5": {
        "model_type": "glm4_moe",
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "num_nextn_predict_layers": 1,
        "rope_scaling": None,
        "rope_theta": 1000000,
    },
    "qwen3-next": {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "use_sliding_window": False,
        "rope_theta": 10000000,
    },
    "phi-4-mini": {
        "model_type": "phi3",
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "Xenova/gpt-4o"},
        **dict.fromkeys(["attention_bias", "lm_head_bias", "mlp_bias"], False),
        **dict.fromkeys(["full_attn_mod", "interpolate_factor"], 1),
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [*range(1, 49)]},
        "sliding_window": 262144,
    },
    "phi-3-128k": {
        "model_type": "phi3",
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "su", "short_factor": [1.1] * 48, "long_factor": [*range(1, 49)]},
    },
    "olmo-3": {
        "model_type": "olmo3",
        "rope_theta": 500000,
        "rope_scaling": {
            "rope_type": "yarn",
            "attention_factor": 1.2079,
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "smollm3": {"model_type": "smollm3", "max_window_layers": 28, "pretraining_tp": 2, "rope_theta": 5e6},
    "gemma-3-1b": {
        "model_type": "gemma3_text",
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
        "rope_local_base_freq": 20000,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "sliding_window_pattern": 6,
    },
    "gemma-3-4b": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "eos_token_id": [1, 106],
        "text_config": {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {"model_type": "siglip_vision_model", "image_size": 896, "vision_use_head": False},
    },
}


def rope_of(raw):
    """What transformers makes of it."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw)).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(type(config)(**config.to_dict() | first_layer(config)))
    rotary = type(model.rotary_emb)(config)
    kinds = [[kind] for kind in getattr(rotary, "layer_types", ())] or [[]]
    return [rotary(torch.ones(1), torch.tensor([[9, last]]), *kind) for kind in kinds for last in (10, 5000)]


def first_layer(config):
    kinds = {"layer_types": config.layer_types[:1]} if getattr(config, "layer_types", None) else {}
    return {"num_hidden_layers": 1, **kinds}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_in_silence_and_exported_as_the_same_model(capfd, name):
    config = read_config(PUBLISHED[name], name)
    exported = json.loads(config_file(config))
    again = defining_keys(read_config(exported, name))
    assert "warning" not in capfd.readouterr().err
    assert {key: again[key] for key in defining_keys(config)} == defining_keys(config)
    # As transformers 4 finds it, without the newer spelling.
    older = copy.deepcopy(exported)
    del older.get("text_config", older)["rope_parameters"]
    for spelling in (exported, older):
        torch.testing.assert_close(rope_of(spelling), rope_of(PUBLISHED[name]), rtol=0, atol=0)
    fixtures.build_model(miniature(config, Fit(Mesh(tp=2), Mesh(tp=2))), Mesh())


def test_a_mistral_with_layer_types_has_a_window_only_in_some_layers():
    blocks = fixtures.build_model(read_config(PUBLISHED["ministral"], "config.json"), Mesh()).blocks
    assert [block.self_attn.window for block in blocks[:2]] == [None, 4096]


LONG_ROPE = CONFIGS["phi3"]["rope_scaling"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("mistral", {"sliding_window": 0}, None),
        ("mixtral", {"router_jitter_noise": 0.01}, None),
        ("mixtral", {"num_experts_per_tok": 13}, None),
        ("glm4-moe", {"partial_rotary_factor": 0.4}, None),
        ("glm4-moe", {"n_group": 5}, None),
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 2}, None),
        ("phi3", {"resid_pdrop": 0.1}, None),
        ("phi3", {"embd_pdrop": 0.1}, None),
        ("phi3", {"auto_map": {"AutoModel": "mine.Model"}}, None),
        ("phi3", {"rope_scaling": LONG_ROPE | {"long_factor": [1.0, 0.0, 2.0]}}, "long_factor"),
        ("phi3", {"head_dim": 16}, "short_factor"),
        ("qwen2", {"rope_scaling": LONG_ROPE}, "longrope"),
        ("olmo3", {"partial_rotary_factor": 0.5}, None),
        ("olmo3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, None),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2}, None),
        ("granite", {"logits_scaling": 0}, None),
        ("gemma3", {"attn_logit_softcapping": 50.0}, None),
        ("gemma3", {"use_bidirectional_attention": True}, None),
        ("gemma3", {"hidden_activation": "mish"}, None),
        ("gemma3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(name, change, cause):
    with pytest.raises(InputError, match=cause or next(iter(change))):
        read_config(CONFIGS[name] | change, "config.json")


def test_long_rope_chooses_for_each_document():
    settings = {**LONG_ROPE, "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 4}
    rope, lengths = LongRope(6, settings, Mesh()), [4, 5, 1, 3, 6, 5, 4]
    x = torch.randn(1, sum(lengths), 1, 6)
    packed, _ = rope(x, x, torch.cat([torch.arange(length) for length in lengths])[None])
    for own, got in zip(x.split(lengths, 1), packed.split(lengths, 1), strict=True):
        alone = LongRope(
            6, settings | {"short_factor": settings["long_factor"]} if own.shape[1] > 4 else settings, Mesh()
        )
        assert torch.equal(got, alone(own, own, torch.arange(own.shape[1])[None])[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_packed_documents_have_the_loss_that_each_has_alone(truemesh, awkward, tmp_path, name):
    compare_packed_evaluation(truemesh, awkward, tmp_path, name, "cp=2" if name == "phi3" else "")


@pytest.mark.parametrize(
    ("name", "options"),
    with_slow(
        [("phi3", "lora.targets=qkv_proj gate_up_proj")],
        [
            *((name, "") for name in VARIANTS),
            ("mixtral", "lora.full=mlp"),
            ("phi3", "lora.full=qkv_proj"),
            ("gemma3", "lora.full=embed_tokens"),
            ("gemma4", "lora.full=embed_tokens embed_tokens_per_layer per_layer_projection"),
            ("gemma4-moe", "lora.full=router experts"),
        ],
    ),
)
def test_peft_opens_the_adapter_and_the_export_has_the_published_layout(truemesh, awkward, tmp_path, name, options):
    run, base = tmp_path / "run", awkward(name)["model.name"]
    keys = awkward(name) | LORA | {"lora.targets": [], "data.validation": awkward()["data.train"]}
    keys |= {key: value.split() for key, value in mesh_keys(options).items()} | {"train.micro_batch": 8}
    truemesh("train", "--out", run, keys=keys)
    before, after = fixtures.validation(run).values()
    assert abs(before - after) > 1e-3
    truemesh("export", run, tmp_path / "merged")
    truemesh("export", run, tmp_path / "adapter", "--adapter")
    truemesh("export", tmp_path / "adapter", tmp_path / "read-back")

    theirs, ours, again = (
        load_file(f"{folder}/model.safetensors") for folder in (base, tmp_path / "merged", tmp_path / "read-back")
    )
    assert {key: each.shape for key, each in ours.items()} == {key: each.shape for key, each in theirs.items()}
    assert_same(again, ours, 1e-12)
    with_adapter = peft.PeftModel.from_pretrained(opened(base, dtype=torch.float64), tmp_path / "adapter")
    with torch.no_grad():
        assert loss_in(with_adapter, keys).item() == pytest.approx(after, abs=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", VARIANTS)
def test_check_verify_and_plan(truemesh, awkward, name):
    keys = {"model.name": awkward(name)["model.name"], "data.seq_len": 32, "train.batch": 4}
    mesh = mesh_keys("tp=2" + ",ep=2" * (name in SPARSE_VARIANTS))
    assert "well typed" in truemesh("check", keys=keys | mesh).out
    assert "matches one device" in truemesh("verify", keys=keys | mesh).out
    assert json.loads(truemesh("plan", "--json", "--devices", 2, "--hardware", "h100", keys=keys).out)["layouts"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*VARIANTS, "ministral"])
def test_a_run_continues_a_prompt_as_transformers_does(truemesh, trained, tmp_path, name):  # noqa: F811
    """Phi-3's text outgrows its original context on the way."""
    run = trained({"text": "some text"}, name)
    assert said(truemesh, run, "Once upon") == by_transformers(tmp_path / "export", "Once upon")
