"""An adapter that peft has written is read as the model that peft runs."""

import json
import pickle

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests import fixtures
from tests.fixtures import opened, with_slow
from truemesh.errors import InputError
from truemesh.hf.export import export
from truemesh.hf.whole_weights import WholeWeights
from truemesh.run.finding import find_source
from truemesh.run.recipe import ModelTable
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.true_weights import fault_in_reading

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROWN = fixtures.VOCABULARY + 2
TOKENS = torch.arange(fixtures.IMAGE_TOKEN).view(3, -1)


def written_by_peft(model, folder, grown=False, **settings):
    torch.manual_seed(0)
    if grown:
        model.resize_token_embeddings(GROWN, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], **settings}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    model.save_pretrained(folder)
    return model


def assert_read_as(model, folder, merged):
    export(pickle.loads(pickle.dumps(WholeWeights.of_adapter(folder, None))), merged, None, 1 << 30)
    with torch.no_grad():
        torch.testing.assert_close(opened(merged)(TOKENS).logits, model(input_ids=TOKENS).logits, rtol=0, atol=2e-5)


CASES = {
    "patterns": {"rank_pattern": {"0.self_attn.q_proj": 5}, "alpha_pattern": {"v_proj": 9}, "use_rslora": True},
    "biases": {"bias": "all"},
    "copies": {"modules_to_save": ["lm_head", "norm", "input_layernorm"]},
    "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "embedding's copy": {"modules_to_save": ["embed_tokens"]},
    "rows": {"trainable_token_indices": [9, 2]},
    "other rows": {"trainable_token_indices": {"embed_tokens": [9, 2], "lm_head": [4]}},
    "on the tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied on the tables": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "grown": {"grown": True},
    "grown copies": {"grown": True, "modules_to_save": ["embed_tokens", "lm_head"]},
    "grown rows": {"grown": True, "trainable_token_indices": [GROWN - 1, 5]},
    "fused": {"target_modules": ["in_proj_qkv", "qkv", "out_proj"], "modules_to_save": ["conv1d"]},
    "experts": {"target_modules": ["o_proj"], "modules_to_save": ["experts", "gate"]},
}
ANY = [case for case in CASES if case not in ("fused", "experts")]


@pytest.mark.parametrize(
    ("model", "case"),
    with_slow(
        [*(("llama", case) for case in ANY), ("qwen3.5-vision", "fused"), ("qwen3", "grown rows")],
        [*(("qwen3", case) for case in ANY), ("deepseek", "experts"), ("gpt-oss", "experts")],
    ),
)
def test_an_adapter_is_read_as_peft_runs_it(awkward, tmp_path, model, case):
    adapted = written_by_peft(opened(awkward(model)["model.name"]), tmp_path / "adapter", **CASES[case])
    assert_read_as(adapted, tmp_path / "adapter", tmp_path / "merged")
    config = json.loads((tmp_path / "merged/config.json").read_text())
    parted = ("copies", "embedding's copy", "other rows", "on the tables", "grown copies")
    assert fault_in_reading(find_source(ModelTable(name=str(tmp_path / "adapter")))) is None
    assert config["tie_word_embeddings"] == (model in ("llama", "qwen3.5-vision") and case not in parted)


def test_an_adapter_of_the_language_model_alone_in_an_older_file(awkward, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        awkward("qwen3.5-moe-vision")["model.name"], experts_implementation="eager"
    )
    adapted, weights = written_by_peft(model, tmp_path / "adapter"), tmp_path / "adapter/adapter_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    assert_read_as(adapted, tmp_path / "adapter", tmp_path / "merged")
    with pytest.raises(NotCovered, match="missing adapter keys"):
        fault_in_reading(find_source(ModelTable(name=str(tmp_path / "adapter"))))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_dora": True}, "use_dora = true is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "TOKEN_CLS"}, "task_type"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"r": 4}, "should have rank 4"),
        ({"revision": "v2"}, "revision v2"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "base model does not open"),
        ({"base_model_name_or_path": "this:main"}, "is no folder"),
    ],
)
def test_what_would_give_another_model_is_refused(awkward, tmp_path, keys, cause):
    written_by_peft(opened(awkward()["model.name"]), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(InputError, match=cause):
        WholeWeights.of_adapter(tmp_path, None)


def test_another_base_is_refused(awkward, tmp_path):
    written_by_peft(opened(awkward()["model.name"]), tmp_path)
    for other, cause in (("nine-heads", "has in another shape"), ("qwen3.5", "does not have")):
        with pytest.raises(InputError, match=cause):
            WholeWeights.of_adapter(tmp_path, awkward(other)["model.name"])
