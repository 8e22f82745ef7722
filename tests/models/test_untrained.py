"""Weights that are not trained reach the export as they came."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

import truemesh as library
from tests import fixtures
from tests.checkpoint.test_pretrained import tensors_of, variant
from tests.fixtures import mesh_keys, opened
from tests.models.test_transformers import slow_if, summed_loss
from tests.run.test_generation import by_transformers, said
from tests.run.test_lora import LORA
from tests.tracing import assert_same
from truemesh.data.tokenizer_files import byte_tokenizer_files
from truemesh.files import write_files

HEADS = {"deepseek": "model.layers.3.", "glm4-moe": "model.layers.2.", "qwen3-next": "mtp.", "qwen3.5": "mtp."}


def exported(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def with_heads(awkward, folder, name="qwen3-next"):
    heads = {
        f"{HEADS[name]}eh_proj.weight": torch.randn(24, 48).bfloat16(),
        f"{HEADS[name]}mlp.gate.e_score_correction_bias": torch.randn(12),
    }
    source = awkward(name)["model.name"]
    variant(source, folder, tensors_of(source) | heads | {"v_head.weight": torch.ones(1, 24)})
    return awkward(name) | {"model.name": str(folder), "train.steps": 1, "train.micro_batch": 8}, heads


def assert_has(folder, expected):
    found = exported(folder)
    assert_same({key: found[key] for key in expected}, expected, 0)
    assert not {"v_head.weight", "untrained.json"} & {*found, *(path.name for path in folder.iterdir())}


@pytest.mark.parametrize("name", slow_if(HEADS, lambda name: name != "glm4-moe"))
def test_prediction_heads_are_copied_from_the_model_wherever_it_is(truemesh, awkward, tmp_path, name):
    keys, heads = with_heads(awkward, base := tmp_path / "base", name)
    told = truemesh("train", "--out", run := tmp_path / "run", keys=keys).err
    assert "2 tensors are not trained" in told
    assert "does not use 1 of the tensors: v_head.weight" in told
    truemesh("export", run, tmp_path / "export", "--shard-gb", 2e-5, "--dtype", "float16")
    assert_has(tmp_path / "export", heads)

    base.rename(moved := tmp_path / "moved")
    assert "the export lacks its heads" in truemesh("export", run, tmp_path / "without").err
    assert not exported(tmp_path / "without").keys() & heads.keys()
    truemesh("export", run, tmp_path / "found", "--model", moved)
    assert_has(tmp_path / "found", heads)
    with_heads(awkward, other := tmp_path / "other", name)
    assert "does not have the weights" in truemesh("export", run, tmp_path / "no", "--model", other, status=2).err


@pytest.mark.slow
def test_they_outlast_adapters_further_runs_and_an_engine(truemesh, awkward, tmp_path):
    keys, heads = with_heads(awkward, tmp_path / "base")
    truemesh("train", "--out", tmp_path / "lora", keys=keys | LORA | {"lora.targets": []})
    truemesh("export", tmp_path / "lora", tmp_path / "adapter", "--adapter")
    assert not (tmp_path / "adapter/untrained.json").exists()
    further = {"model.name": str(tmp_path / "lora")}
    truemesh("train", "--out", tmp_path / "further", keys=keys | further)
    for name in ("lora", "adapter", "further"):
        truemesh("export", tmp_path / name, tmp_path / f"{name}-export")
        assert_has(tmp_path / f"{name}-export", heads)
    with library.Engine(model={"name": str(tmp_path / "further")}, train={"device": "cpu"}) as engine:
        engine.export(tmp_path / "of-engine")
    assert_has(tmp_path / "of-engine", heads)

    truemesh("train", "--out", tmp_path / "fresh", keys=keys | further | {"model.pretrained": False})
    truemesh("export", tmp_path / "fresh", tmp_path / "fresh-export")
    assert not exported(tmp_path / "fresh-export").keys() & heads.keys()


@pytest.mark.slow
def test_a_quantised_head_is_dequantised(truemesh, awkward, tmp_path):
    source, key = awkward("deepseek")["model.name"], "model.layers.3.eh_proj.weight"
    head = {key: torch.randn(24, 48).to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((1, 1), 0.25)}
    base = variant(source, tmp_path / "base", tensors_of(source) | head, quantization_config={"quant_method": "fp8"})
    truemesh("train", "--out", tmp_path / "run", keys=awkward() | {"model.name": str(base), "train.steps": 1})
    truemesh("export", tmp_path / "run", tmp_path / "export")
    assert_has(tmp_path / "export", {key: head[key].double() / 4})
    assert f"{key}_scale_inv" not in exported(tmp_path / "export")


@pytest.mark.slow
def test_a_heads_own_embedding_is_said_to_lack_new_tokens(truemesh, tmp_path):
    source = fixtures.save_model(tmp_path / "source", fixtures.CONFIGS["glm4-moe"] | {"vocab_size": 257})
    write_files(source, byte_tokenizer_files(False))
    head = {"model.layers.2.enorm.weight": torch.ones(24), "model.layers.2.embed_tokens.weight": torch.randn(257, 24)}
    base = variant(source, tmp_path / "base", tensors_of(source) | head)
    rows = fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"text": "some text"}])
    keys = {"model.name": str(base), "model.new_tokens": ["<new>"], "data.train": str(rows), "train.steps": 1}
    truemesh("train", "--out", tmp_path / "run", keys=keys | {"train.batch": 1})
    assert "no rows for the new tokens" in truemesh("export", tmp_path / "run", tmp_path / "export").err
    assert_has(tmp_path / "export", head)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return fixtures.save_model(tmp_path_factory.mktemp("gemma"), fixtures.GEMMA3_WITH_TOWER)


def tower_of(tensors):
    return {key: tensor for key, tensor in tensors.items() if "language_model" not in key and "lm_head" not in key}


def assert_has_the_runs_loss(model, run, keys, step):
    with torch.no_grad():
        total, count = summed_loss(model, fixtures.rows_of(keys))
    assert total.item() / count == pytest.approx(fixtures.validation(run)[step], abs=1e-5)


def test_gemma_trains_its_language_model_and_keeps_its_tower(truemesh, awkward, gemma, tmp_path):
    base, run = shutil.copytree(gemma, tmp_path / "base"), tmp_path / "run"
    keys = awkward() | {"model.name": str(base), "data.validation": awkward()["data.train"], "train.micro_batch": 8}
    assert "does not use" not in truemesh("train", "--out", run, keys=keys).err
    truemesh("export", run, tmp_path / "export")
    tower = tower_of(tensors_of(base))
    assert len(tower) > 20
    assert_has(tmp_path / "export", tower)
    assert "language_model.model.layers.1.mlp.up_proj.weight" in exported(tmp_path / "export")
    model, report = opened(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    assert_has_the_runs_loss(model, run, keys, 3)

    shutil.rmtree(base)
    assert "--model" in truemesh("export", run, tmp_path / "no", status=2).err
    assert not (tmp_path / "no").exists()


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_gemmas_adapter_opens_in_peft_under_any_names_of_the_weights(truemesh, awkward, tmp_path, tied):
    saved = fixtures.save_model(tmp_path / "saved", fixtures.GEMMA3_WITH_TOWER | {"tie_word_embeddings": tied})
    base, run = variant(saved, tmp_path / "base", opened(saved).state_dict()), tmp_path / "run"
    keys = awkward() | LORA | {"model.name": str(base), "data.validation": awkward()["data.train"], "lora.targets": []}
    truemesh("train", "--out", run, keys=keys | mesh_keys("tp=2"))
    assert_has_the_runs_loss(opened(base), run, keys, 0)
    truemesh("export", run, tmp_path / "adapter", "--adapter")
    assert_has_the_runs_loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), run, keys, 3)
    for name in ("run", "adapter"):
        truemesh("export", tmp_path / name, tmp_path / f"{name}-export")
        model, report = opened(tmp_path / f"{name}-export", output_loading_info=True)
        assert not any(report.values())
        assert_has_the_runs_loss(model, run, keys, 3)


@pytest.mark.slow
def test_an_adapter_on_the_tower_is_merged_only_if_it_changes_nothing_there(truemesh, gemma, tmp_path):
    model = peft.get_peft_model(opened(gemma), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for where, status in (("language_model", 0), ("vision_tower", 2)):
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "lora_B" in name and where in name:
                    parameter.normal_(0, 0.2)
        model.save_pretrained(tmp_path / where)
        told = truemesh("export", tmp_path / where, tmp_path / f"{where}-export", status=status).err
        if not status:
            tokens = torch.arange(20)[None]
            torch.testing.assert_close(opened(tmp_path / f"{where}-export")(tokens).logits, model(tokens).logits)
    assert "merge_and_unload" in told


@pytest.mark.slow
def test_gemma_generates_without_its_tower_and_refuses_images(truemesh, tmp_path):
    config = fixtures.GEMMA3_WITH_TOWER | {"tie_word_embeddings": False}  # or it only repeats its last token
    base = fixtures.save_model(tmp_path / "base", config | {"text_config": config["text_config"] | {"vocab_size": 257}})
    write_files(base, byte_tokenizer_files(False))
    rows = fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"text": "some text"}])
    keys = {"model.name": str(base), "data.train": str(rows), "train.steps": 1, "train.batch": 1}
    truemesh(
        "train", "--out", tmp_path / "run", keys=keys | {"model.new_tokens": ["<new>"], "model.tokenizer": "bytes"}
    )
    truemesh("export", tmp_path / "run", tmp_path / "export")
    expected = by_transformers(tmp_path / "export", "Once")

    with_images = fixtures.write_jsonl(tmp_path / "images.jsonl", fixtures.documents_with_images(8, tmp_path))
    assert (
        "image"
        in truemesh("train", "--out", tmp_path / "no", keys=keys | {"data.train": str(with_images)}, status=2).err
    )
    shutil.rmtree(base)
    assert said(truemesh, tmp_path / "run", "Once") == expected
