"""`verify` works a few values of a model's quantised files out by itself, and has transformers read plain ones."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import fixtures
from tests.check.test_verify import instead, recipe_of
from tests.models.test_untrained import with_heads
from tests.run.test_adapter_reading import written_by_peft
from truemesh.hf import adapter_reading, export, tensors
from truemesh.hf.pretrained import Pretrained
from truemesh.models.source import find_model
from truemesh.run.finding import find_source
from truemesh.run.recipe import ModelTable
from truemesh.run.setup import Setup
from truemesh.verifier import true_weights
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.verify import verify
from truemesh.verifier.weight_files import fault_in_slices


def in_fp8(name, values, block):
    if not name.endswith("proj.weight"):
        return {name: values}
    shape = [-(-size // step) for size, step in zip(values.shape, block, strict=True)] if block else []
    return {name: (values * 50).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(shape) + 0.5}


def in_mxfp4(name, values, _):
    if not name.endswith("_proj"):
        return {name: values}
    shape = (len(values), values.shape[2], values.shape[1] // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(118, 124, shape)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


@pytest.mark.parametrize(("quantised", "block"), [(in_fp8, [5, 16]), (in_fp8, None), (in_mxfp4, None)])
def test_a_wrong_scale_is_found(tmp_path, monkeypatch, quantised, block):
    fixtures.save_model(tmp_path, fixtures.CONFIGS["gpt-oss"] | {"hidden_size": 64, "intermediate_size": 96})
    for path in tmp_path.glob("*.safetensors"):
        parts = [quantised(name, values.clone(), block) for name, values in load_file(path).items()]
        save_file({key: each for part in parts for key, each in part.items()}, path)
    (tmp_path / "model.safetensors.index.json").unlink(missing_ok=True)
    keys = {"quant_method": "fp8", "weight_block_size": block} if quantised is in_fp8 else {"quant_method": "mxfp4"}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": keys}))
    assert fault_in_slices(find_model(str(tmp_path))) is None
    with pytest.raises(NotCovered, match="they are quantised"):
        true_weights.fault_in_reading(find_model(str(tmp_path)))
    instead(monkeypatch, tensors, "_as_factors", lambda real, scales: 2 * real(scales))
    assert "not dequantised as its format says" in fault_in_slices(find_model(str(tmp_path)))


@pytest.mark.parametrize("name", fixtures.CONFIGS)
def test_files_are_read_as_transformers_reads_them(tmp_path, name):
    fixtures.save_model(tmp_path, fixtures.CONFIGS[name])
    assert true_weights.fault_in_reading(find_model(str(tmp_path))) is None


def test_verify_finds_that_the_models_own_files_are_misread(tmp_path, monkeypatch):
    def load_weights(real, pretrained, pieces):
        real(pretrained, pieces)
        if min(pretrained.paths).parent == tmp_path and (piece := pieces.get("model.norm.weight")):
            piece.values.mul_(1.001)

    fixtures.save_model(tmp_path, fixtures.CONFIGS["llama"])
    instead(monkeypatch, Pretrained, "load_weights", load_weights)
    verdict = verify(recipe_of({"model.name": str(tmp_path), "data.seq_len": 32}, ""))
    assert "are not read as transformers reads them" in verdict.first_difference
    assert not verdict.blames_layout


def taught_by(folder):
    fixtures.save_model(folder, fixtures.CONFIGS["llama"])
    keys = {"task": "distill", "model.name": str(folder), "distill.teacher": str(folder), "model.pretrained": False}
    return recipe_of(keys | {"data.seq_len": 32, "lora.rank": 2, "lora.base": "bfloat16"}, "")


def test_verify_reads_a_teacher_from_files(tmp_path):
    verdict = verify(taught_by(tmp_path))
    assert (verdict.first_difference, verdict.not_covered) == (None, [])


@pytest.mark.slow
def test_verify_finds_a_teacher_that_is_held_as_the_students_base_is(tmp_path, monkeypatch):
    def build_frozen(setup, mesh):
        return replace(setup, source=replace(setup.source, freeze=["*"])).build_engine(mesh, trains=False)

    monkeypatch.setattr(Setup, "build_frozen", build_frozen)
    assert "The teacher does not have" in verify(taught_by(tmp_path)).first_difference


def test_an_adapter_is_held_to_peft(tmp_path, monkeypatch):
    base = fixtures.save_model(tmp_path / "base", fixtures.CONFIGS["llama"])
    written_by_peft(fixtures.opened(base), adapter := tmp_path / "adapter")
    instead(monkeypatch, adapter_reading, "_scale", lambda real, *given: 1.01 * real(*given))
    source = find_source(ModelTable(name=str(adapter)))
    assert "are not read as transformers reads them" in true_weights.fault_in_reading(source)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(NotCovered, match="it takes peft"):
        true_weights.fault_in_reading(source)


def test_an_adapters_token_rows_are_read(tmp_path, monkeypatch):
    base = fixtures.save_model(tmp_path / "base", fixtures.CONFIGS["qwen3"])
    written_by_peft(fixtures.opened(base), adapter := tmp_path / "adapter", trainable_token_indices=[9, 7])
    instead(monkeypatch, adapter_reading, "_token_ids", lambda real, *given: sorted(real(*given)))
    assert "are not read as" in true_weights.fault_in_reading(find_source(ModelTable(name=str(adapter))))


def test_slabs_must_be_those_of_the_whole(tmp_path, monkeypatch):
    fixtures.save_model(tmp_path, fixtures.CONFIGS["llama"])
    monkeypatch.setattr(Pretrained, "reader_of_slabs", lambda _: lambda pieces: None)
    assert "is not read as the whole is" in fault_in_slices(find_model(str(tmp_path)))


@pytest.mark.slow
def test_an_export_must_copy_what_is_not_trained(awkward, tmp_path, monkeypatch):
    with_heads(awkward, base := tmp_path / "base")
    recipe = recipe_of({"model.name": str(base), "data.seq_len": 32}, "")
    assert verify(recipe).first_difference is None
    monkeypatch.setattr(export, "untrained_tensors", lambda *_: {})
    assert verify(recipe).first_difference.startswith("An export does not have mtp.")


@pytest.mark.slow
def test_a_teacher_without_a_tower_may_teach_a_model_with_one(awkward):
    keys = {"model.name": awkward("qwen3.5-vision")["model.name"], "distill.teacher": awkward()["model.name"]}
    assert verify(recipe_of(keys | {"task": "distill", "data.seq_len": 32}, "")).first_difference is None


@pytest.mark.slow
def test_a_reward_models_files_are_not_covered(deep_model):
    (gap,) = verify(recipe_of(deep_model | {"task": "reward"}, "")).not_covered
    assert gap.endswith("they are those of a reward model, or of a model without a family")


def test_a_large_models_files_are_not_covered(tmp_path, monkeypatch):
    fixtures.save_model(tmp_path, fixtures.CONFIGS["llama"])
    monkeypatch.setattr(true_weights, "_MOST_PARAMETERS", 1000)
    with pytest.raises(NotCovered, match="they have more than"):
        true_weights.fault_in_reading(find_model(str(tmp_path)))
