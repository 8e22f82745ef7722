"""Every published form of a model's experts loads to what transformers reads from it."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import fixtures
from tests.fixtures import mesh_keys, opened
from tests.tracing import assert_same, trace
from truemesh.errors import InputError
from truemesh.models.config import read_config

MESH = mesh_keys("dp_shard=4,tp=2,ep=4") | {"train.steps": 1}
BLOCK = [5, 16]


def initial(awkward, folder, layout=MESH):
    record = trace(awkward() | {"model.name": str(folder)} | layout)
    return {name: tensor for name, tensor in record.items() if name.startswith(("initial/", "1/buffer"))}


def variant(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek"])
def test_stacked_experts_load_as_separate_ones_do(awkward, tmp_path, name):
    source = awkward(name)["model.name"]
    stacked = opened(source).state_dict()
    assert "model.layers.2.mlp.experts.gate_up_proj" in stacked
    assert "model.layers.2.mlp.experts.11.up_proj.weight" in tensors_of(source)
    assert_same(initial(awkward, variant(source, tmp_path / "m", stacked)), initial(awkward, source, {}), 0)


def test_block_fp8_is_dequantised_and_the_extra_layer_is_reported(truemesh, awkward, tmp_path, capfd):
    source = awkward("deepseek")["model.name"]
    plain, quantised = tensors_of(source), tensors_of(source)
    for name in [name for name in plain if "proj" in name and name.endswith("weight")]:
        codes = (plain[name] * 50).to(torch.float8_e4m3fn)
        scales = torch.rand(-(-codes.shape[0] // BLOCK[0]), -(-codes.shape[1] // BLOCK[1])) / 25
        quantised |= {name: codes, f"{name}_scale_inv": scales}
        plain[name] = codes.float()
        for row, column in itertools.product(*map(range, scales.shape)):
            plain[name][row * 5 : row * 5 + 5, column * 16 : column * 16 + 16] *= scales[row, column]
    extra = {name.replace("layers.2", "layers.3"): tensor for name, tensor in quantised.items() if "layers.2." in name}
    published = {
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK},
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    folder = variant(source, tmp_path / "fp8", quantised | extra, **published)
    assert_same(initial(awkward, folder), initial(awkward, variant(source, tmp_path / "plain", plain), {}), 0)
    warnings = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert len(warnings) == 1
    assert "model.layers.3.* (" in warnings[0]

    truemesh("train", "--out", tmp_path / "run", keys=awkward() | {"model.name": str(folder)})
    truemesh("export", tmp_path / "run", tmp_path / "export", "--shard-gb", 2e-5)
    assert not json.loads((tmp_path / "export" / "config.json").read_text()).keys() & {
        "quantization_config",
        "auto_map",
    }
    assert not any(opened(tmp_path / "export", output_loading_info=True)[1].values())


def test_mxfp4_is_dequantised_as_transformers_does_it(awkward, tmp_path):
    source = fixtures.save_model(
        tmp_path / "source", fixtures.CONFIGS["gpt-oss"] | {"hidden_size": 64, "intermediate_size": 96}
    )
    plain, quantised = tensors_of(source), tensors_of(source)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = quantised.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 125, blocks.shape[:3], dtype=torch.uint8)
        quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = variant(source, tmp_path / "mxfp4", quantised, quantization_config={"quant_method": "mxfp4"})
    # Slices of 48 hidden features fall across the blocks of 32.
    layout = mesh_keys("dp_shard=2,tp=2") | {"train.steps": 1}
    assert_same(initial(awkward, folder, layout), initial(awkward, variant(source, tmp_path / "plain", plain), {}), 0)


UP = "model.layers.1.mlp.experts.10.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(UP), f"no tensor {UP}"),
        (lambda t: t.pop("model.layers.1.mlp.gate.e_score_correction_bias"), "no tensor model.layers.1.mlp.gate.e_s"),
        (lambda t: t.update({UP: t[UP].T}), "has shape (24, 13)"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)}), "stored as F8_E4M3"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn), f"{UP}_scale_inv": torch.ones(2, 2)}), "has scales of"),
        (lambda t: t.update({"model.layers.1.mlp.experts.down_proj": torch.ones(12, 24, 13)}), "two forms of one"),
    ],
)
def test_experts_that_do_not_fit_are_refused(truemesh, awkward, tmp_path, change, cause):
    source = awkward("deepseek")["model.name"]
    tensors = tensors_of(source)
    change(tensors)
    keys = awkward() | {"model.name": str(variant(source, tmp_path / "model", tensors))}
    assert cause in truemesh("train", "--out", tmp_path / "run", keys=keys, status=2).err


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek", {"scoring_func": "softmax"}),
        ("deepseek", {"moe_layer_freq": 2}),
        ("deepseek", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}),
        ("deepseek", {"n_group": 5}),
        ("deepseek", {"topk_group": None}),
        ("deepseek", {"num_experts_per_tok": 9}),
        ("qwen3-moe", {"num_experts_per_tok": 13}),
        ("qwen3-moe", {"decoder_sparse_step": 0}),
        ("gpt-oss", {"num_local_experts": 0}),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}),
    ],
)
def test_an_unsupported_config_is_refused(name, change):
    with pytest.raises(InputError, match=next(iter(change))):
        read_config(fixtures.CONFIGS[name] | change, "config.json")
