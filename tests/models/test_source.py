import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import fixtures
from tests.tracing import assert_same, trace
from truemesh.errors import InputError
from truemesh.models.config import read_config
from truemesh.models.source import find_model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2.*llama, qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"pad_token_id": 67}, "pad_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_config_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        read_config(fixtures.CONFIGS["llama"] | change, "config.json")


def test_an_unknown_config_key_is_reported(capfd):
    read_config(fixtures.CONFIGS["llama"] | {"logit_softcap": 30.0}, "config.json")
    assert "logit_softcap" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "cause"), [("llama-tinny", "Did you mean llama-tiny"), ("./absent", "does not exist")]
)
def test_an_unknown_name_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        find_model(name)


@pytest.fixture
def copy(awkward, tmp_path):
    return shutil.copytree(awkward()["model.name"], tmp_path / "model")


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(5)}), "has shape (5,)"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(24).char()}), "stored as I8"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(67, 24)}), "hold different values"),
    ],
)
def test_weights_that_do_not_fit_are_refused(truemesh, awkward, copy, change, cause):
    rewrite(copy, change)
    assert cause in truemesh("train", "--out", copy / "run", keys=awkward() | {"model.name": str(copy)}, status=2).err


def test_pickled_weights_are_neither_read_nor_replaced_by_random_ones(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin"):
        find_model(str(copy)).fetch_weights()


def test_stored_ties_extra_tensors_and_shards_load_alike(awkward, copy, tmp_path, capfd):
    keys = awkward() | {"train.steps": 1}
    expected = trace(keys)
    rewrite(
        copy, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone(), "extra": torch.ones(1)})
    )
    assert_same(trace(keys | {"model.name": str(copy)}), expected, 0)
    assert "does not use 1 of the tensors: extra" in capfd.readouterr().err

    sharded = fixtures.save_model(tmp_path / "sharded", fixtures.CONFIGS["llama"], max_shard_size="10KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_same(trace(keys | {"model.name": str(sharded)}), expected, 0)


def test_a_config_alone_is_initialised_from_the_seed(awkward, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fixtures.CONFIGS["qwen3"] | {"initializer_range": 0.5}))
    first, second = (trace(awkward() | {"model.name": str(tmp_path), "train.seed": seed}) for seed in (0, 1))
    up, gate = (f"initial/model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))
    assert first[up].std().item() == pytest.approx(0.5, rel=0.1)
    assert not torch.equal(first[up], second[up])
    assert not torch.equal(first[up], first[gate])
    assert first["initial/model.norm.weight"].eq(1).all()


def test_weights_saved_without_the_head_load(awkward, copy):
    rewrite(copy, lambda t: t.update({key.removeprefix("model."): t.pop(key) for key in list(t)}))
    assert_same(trace(awkward() | {"model.name": str(copy)}), trace(awkward()), 0)


def test_another_tokenizer_brings_its_own_special_tokens(copy):
    config = find_model(str(copy), tokenizer="bytes").config
    assert (config["pad_token_id"], config["eos_token_id"]) == (None, 256)
    with pytest.raises(InputError, match=r"has none of tokenizer\.json"):
        find_model("llama-tiny", tokenizer=str(copy))
