import json
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image

from tests import fixtures
from tests.fixtures import mesh_keys, opened
from tests.parallel.test_layouts import COMPILED
from tests.tracing import assert_same, trace

FROZEN = {"model.freeze": ["*visual*"]}


def unchanged(record):
    names = [name.removeprefix("initial/") for name in record if name.startswith("initial/")]
    return {name for name in names if torch.equal(record[f"initial/{name}"], record[f"3/weight/{name}"])}, names


def test_a_frozen_tower_stays_as_it_is_on_any_mesh(awkward):
    keys = awkward("qwen3.5-vision") | FROZEN
    record = trace(keys)
    same, names = unchanged(record)
    assert same == {name for name in names if "visual" in name}
    assert_same(trace(keys | mesh_keys("dp_shard=2,tp=2,train.recompute=full")), record, 1e-9)


def test_steps_without_images_leave_the_tower_out_on_any_mesh_and_after_a_resume(truemesh, awkward, tmp_path):
    keys = awkward("qwen3.5-moe-vision") | {"data.pack": False, "data.shuffle": False, "optim.schedule": "constant"}
    record, layout = trace(keys), mesh_keys("dp_shard=4,ep=2")
    weight = "model.visual.merger.linear_fc1.weight"
    assert [f"{step}/grad/{weight}" in record for step in (1, 2, 3)] == [True, False, True]
    assert_same(trace(keys | layout), record, 1e-9)
    truemesh("train", "--out", tmp_path / "run", keys=keys | layout | {"train.steps": 2})
    truemesh("train", "--out", tmp_path / "run", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "export")
    torch.testing.assert_close(
        opened(tmp_path / "export").get_parameter(weight), record[f"3/weight/{weight}"], rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("layout", ["dp_shard=2,train.check=true", "pp=2,schedule=zero_bubble"])
def test_the_tower_alone_is_trained_through_steps_without_images(awkward, layout):
    keys = awkward("qwen3.5-vision") | {"model.freeze": ["*language_model*"], "data.pack": False, "data.shuffle": False}
    record = trace(keys)
    assert [record[f"{step}/grad_norm"] > 0 for step in (1, 2, 3)] == [True, False, True]
    assert_same(trace(keys | mesh_keys(layout) | {"train.check": "check" in layout}), record, 1e-9)


def test_a_run_cannot_thaw_what_it_froze(truemesh, awkward, tmp_path):
    truemesh("train", "--out", tmp_path, keys=awkward("qwen3.5-vision") | FROZEN)
    assert "was frozen" in truemesh("train", "--out", tmp_path, keys=awkward("qwen3.5-vision"), status=2).err
    for pattern, cause in (("visual", "matches no parameter"), ("*", "nothing to train")):
        assert cause in truemesh("train", "--model.freeze", pattern, keys=awkward("qwen3.5-vision"), status=2).err


def test_the_language_model_loads_from_a_multimodal_folder(awkward, tmp_path, capfd):
    source = awkward("qwen3.5-moe-vision")["model.name"]
    config = json.loads((tmp_path / source / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(f"{source}/model.safetensors")
    keys = awkward("qwen3.5-moe-vision") | {
        "data.train": [str(fixtures.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}]))]
    }
    assert trace(keys | {"model.name": str(tmp_path)})["3/loss"] == trace(keys)["3/loss"]
    assert "model.visual.blocks.0.*" in capfd.readouterr().err


@pytest.mark.slow
def test_the_tower_compiles_once_for_images_of_every_size(truemesh, awkward, tmp_path):
    keys = awkward("qwen3.5-vision") | mesh_keys(f"tp=2,{COMPILED}")
    # The grid's positions, the tower's blocks, the merger and the two kinds of block. The last norm is given picks.
    assert json.loads(truemesh("train", "--json", "--out", tmp_path, keys=keys).out)["graphs"] == 5


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_recipe_learns_what_only_the_picture_shows(truemesh, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, pytestconfig.rootpath / "examples" / "draw_pictures.py"], check=True)
    truemesh("train", pytestconfig.rootpath / "recipes" / "pictures.toml")
    truemesh("export", "runs/pictures", "model")

    model, tokenizer = opened("model"), transformers.AutoTokenizer.from_pretrained("model")
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained("model")
    rows, right = fixtures.rows_of({"data.train": ["pictures/held.jsonl"]}), 0
    for row in rows:
        inputs = processor(Image.open(f"pictures/{row['images'][0]}"), return_tensors="pt")
        prompt = tokenizer.apply_chat_template(row["messages"][:1], tokenize=False, add_generation_prompt=True)
        ids = tokenizer(
            prompt.replace("<|image_pad|>", "<|image_pad|>" * (len(inputs["pixel_values"]) // 4)), return_tensors="pt"
        )
        kinds = (ids["input_ids"] == model.config.image_token_id).int()
        out = model.generate(**ids, **inputs, mm_token_type_ids=kinds, max_new_tokens=10, do_sample=False)
        right += tokenizer.decode(out[0, kinds.shape[1] :], skip_special_tokens=True) == row["messages"][1]["content"]
    print(f"{right} of {len(rows)} are right")
    assert right > 0.9 * len(rows)
