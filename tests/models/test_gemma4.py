"""Gemma 4: what passes between its layers, its configs, its towers and its second table of tokens."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import fixtures
from tests.api.engines import assert_close, engine_on, exercise
from tests.api.test_numbers import PlainLoop
from tests.fixtures import CONFIGS, build_model, mesh_keys, opened, with_slow
from tests.models.test_untrained import assert_has_the_runs_loss, tower_of
from tests.parallel.test_layouts import COMPILED
from tests.run.test_generation import by_transformers, said
from tests.run.test_lora import LORA
from tests.tracing import assert_same, trace
from truemesh.check.kinds import kinds_of
from truemesh.data.tokenizer_files import byte_tokenizer_files
from truemesh.errors import InputError
from truemesh.files import write_files
from truemesh.layers.model import reads_named
from truemesh.models.config import config_file, defining_keys, read_config
from truemesh.models.fit import Fit
from truemesh.models.miniature import miniature
from truemesh.models.registry import PRESETS
from truemesh.parallel.partition import partition
from truemesh.spmd import Mesh

_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "use_clipped_linears": True}
MULTIMODAL = {
    "model_type": "gemma4",
    "text_config": CONFIGS["gemma4"],
    "vision_config": {**_TOWER, "intermediate_size": 7, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    | {"position_embedding_size": 4},
    "audio_config": {**_TOWER, "subsampling_conv_channels": [4, 2], "output_proj_dims": 6},
    # The rows have these.
    "image_token_id": 60,
    "video_token_id": 61,
    "audio_token_id": 62,
}
WHOLE_GRAPH = "train.compile=full,train.compiler=aot_eager"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "layout"),
    with_slow(
        [("gemma4", "pp=4")],
        [
            *(("gemma4", f"pp=3,schedule={each}") for each in ("gpipe", "interleaved")),
            *(("gemma4", f"pp=2,schedule={each}") for each in ("zero_bubble", "dualpipe")),
            ("gemma4", "pp=2,dp_shard=2,schedule=zero_bubble"),
            ("gemma4", "pp=4,cp=2,train.recompute=full"),
            ("gemma4", "dp_shard=2,train.weights=graph,train.hold_weights=false,train.recompute=selective"),
            ("gemma4", f"pp=2,tp=2,schedule=interleaved,{WHOLE_GRAPH}"),
            ("gemma4", f"dp_shard=2,train.recompute=selective,{COMPILED}"),
            ("gemma4-moe", f"dp_shard=2,ep=2,train.recompute=full,{COMPILED}"),
            ("gemma4-mixed", "pp=2,tp=2,ep=2,schedule=dualpipe"),
            ("gemma4-mixed", "dp_shard=2,tp=2,ep=2,sequence_parallel=false,train.recompute=selective"),
        ],
    ),
)
def test_layout_matches_one_device(awkward, one_device, name, layout):
    keys = awkward(name) | mesh_keys(layout) | {"train.batch": 24, "train.check": layout != "pp=4"}
    assert_same(trace(keys), one_device(name, batch=24), 1e-9)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        (LORA | {"lora.targets": [], "lora.tokens": ["5", "66"]}, "pp=2,tp=2"),
        (LORA | {"lora.targets": ["k_proj"]}, "pp=2,dp_shard=2,schedule=zero_bubble"),
        ({"model.freeze": ["*embed_tokens.weight", "*per_layer_model_projection*"]}, "dp_shard=2"),
    ],
)
def test_partly_frozen_layout_matches_one_device(awkward, options, layout):
    keys = awkward("gemma4") | options
    on_mesh = trace(keys | mesh_keys(layout) | {"train.check": True})
    assert_same(on_mesh, trace(keys | {"train.micro_batch": 8}), 1e-9)


@pytest.mark.slow
def test_a_named_tensor_of_one_row_is_well_typed_between_stages(truemesh):
    keys = {"model.name": "gemma4-tiny", "data.seq_len": 32, "train.batch": 16, "train.micro_batch": 1}
    assert "well typed" in truemesh("check", keys=keys | mesh_keys("pp=4,dp_shard=2,cp=2,tp=2")).out


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_engines_calls_give_what_transformers_gives_in_float64(awkward):
    with engine_on(folder := awkward("gemma4")["model.name"], "pp=3") as engine:
        seen = exercise(engine)
    loop = PlainLoop(folder)
    for table in (loop.model.model.embed_tokens, loop.model.model.embed_tokens_per_layer):
        table.embed_scale = torch.tensor(table.scalar_embed_scale, dtype=torch.float64)  # it is float32 in any dtype
    expected = exercise(loop)
    for step in ("first step", "second step"):
        seen[step] = {key: seen[step][key] for key in expected[step]}
    del expected["weights"]["lm_head.weight"]  # tied
    assert_close(seen, expected)


def test_four_stages_send_shared_keys_through_one_that_does_not_read_them():
    model = build_model(read_config(CONFIGS["gemma4"], "config.json"), Mesh())
    stages = partition(model, 4, 23)
    assert "model.per_layer_projection_norm" in stages[0]
    (writer,) = (index for index, names in enumerate(stages) if "model.layers.1" in names)
    (reader,) = (
        index
        for index, names in enumerate(stages)
        if any("keys of full_attention" in reads_named(model.units[name]) for name in names)
    )
    assert reader - writer > 1


@pytest.mark.slow
def test_blocks_that_differ_in_their_per_layer_input_are_checked_once():
    kinds = kinds_of(build_model(read_config(PRESETS["gemma-4-e4b"], "preset"), Mesh()))
    # Of each type: with keys of its own, handing them on, and reading them.
    assert len({kind for name, kind in kinds.items() if ".layers." in name}) == 6


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, None),
        ("gemma4", {"attention_dropout": 0.1}, None),
        ("gemma4", {"hidden_activation": "mish"}, None),
        ("gemma4", {"final_logit_softcapping": 0.0}, None),
        ("gemma4", {"sliding_window": 0}, None),
        *(("gemma4", {"num_kv_shared_layers": count}, None) for count in (-1, 5, 6, 7)),
        ("gemma4", {"vocab_size_per_layer_input": 60}, None),
        ("gemma4", {"hidden_size_per_layer_input": -1}, None),
        ("gemma4", {"global_head_dim": 7}, None),
        ("gemma4", {"partial_rotary_factor": 0.5}, None),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 4}}}, "same sizes"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 4}}}, "per_layer_config sets intermediate_size"),
        ("gemma4", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "sliding_attention"),
        ("gemma4-moe", {"num_global_key_value_heads": 3}, None),
        ("gemma4-moe", {"top_k_experts": 13}, None),
        ("gemma4-moe", {"num_experts": None}, None),
        ("gemma3", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(name, change, cause):
    with pytest.raises(InputError, match=cause or next(iter(change))):
        read_config(CONFIGS[name] | change, "config.json")


def test_a_published_config_is_read_in_silence_and_exported_in_both_spellings(capfd):
    text = PRESETS["gemma-4-31b"] | {"global_head_dim": 384, "expert_intermediate_size": None}
    outer = {"audio_config": None, "eoa_token_id": 9, "eos_token_id": [1, 106], "vision_soft_tokens_per_image": 280}
    config = read_config({"model_type": "gemma4", "text_config": text, "vision_config": {}, **outer}, "config.json")
    exported = json.loads(config_file(config))
    assert defining_keys(read_config(exported, "config.json")) == defining_keys(config)
    assert "warning" not in capfd.readouterr().err
    del exported["text_config"]["per_layer_config"]
    full = transformers.AutoConfig.for_model(**exported).text_config.per_layer_config["full_attention"]
    assert (full.head_dim, full.num_key_value_heads) == (384, 4)


def test_a_miniature_shares_keys_and_splits_each_types_heads_as_the_original_does():
    sliding, full = build_model(
        miniature(read_config(PRESETS["gemma-4-31b"], "preset"), Fit(Mesh(tp=8), Mesh(tp=4))), Mesh()
    ).blocks[4:6]
    assert (sliding.self_attn.kv_heads, full.self_attn.kv_heads) == (4, 2)
    small = build_model(miniature(read_config(PRESETS["gemma-4-e2b"], "preset"), Fit(Mesh(tp=2), Mesh(tp=2))), Mesh())
    read = {name for unit in small.units.values() for name in reads_named(unit)}
    assert {"keys of full_attention", "keys of sliding_attention", "per-layer inputs"} <= read


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{}, {"text_config": CONFIGS["gemma4-moe"], "audio_config": None, "tie_word_embeddings": False}],
    ids=["with sound", "with experts"],
)
def test_a_multimodal_folder_keeps_its_towers(truemesh, awkward, tmp_path, change):
    base = fixtures.save_model(tmp_path / "base", MULTIMODAL | change)
    keys = awkward() | {"model.name": str(base), "data.validation": awkward()["data.train"], "train.micro_batch": 8}
    keys["moe.bias_rate"] = 0.0
    theirs = load_file(base / "model.safetensors")
    assert len(tower_of(theirs)) > 20
    for name, more in (("full", {}), ("lora", LORA | {"lora.targets": []})):
        run, export = tmp_path / name, tmp_path / f"{name}-export"
        assert "does not use" not in truemesh("train", "--out", run, keys=keys | more).err
        assert_has_the_runs_loss(opened(base), run, keys, 0)
        truemesh("export", run, export, "--dtype", "float32")
        ours = load_file(export / "model.safetensors")
        assert {key: each.shape for key, each in ours.items()} == {key: each.shape for key, each in theirs.items()}
        assert_same(tower_of(ours), tower_of(theirs), 0)
        assert_has_the_runs_loss(opened(export), run, keys, 3)
    truemesh("export", run, tmp_path / "adapter", "--adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", experts_implementation="eager")
    assert_has_the_runs_loss(adapted, run, keys, 3)
    assert "matches one device" in truemesh("verify", keys={"model.name": str(base), "mesh.pp": 2}).out


def with_bytes(folder, config, per_layer_rows=257):
    sizes = {"vocab_size": 257, "vocab_size_per_layer_input": per_layer_rows}
    own = {"text_config": config["text_config"] | sizes} if "text_config" in config else sizes
    base = fixtures.save_model(folder, config | own)
    write_files(base, byte_tokenizer_files(False))
    return base


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "per_layer_rows"), [({}, 258), (LORA | {"lora.targets": []}, 257)], ids=["full", "lora"]
)
def test_new_tokens_get_rows_in_both_embeddings(truemesh, tmp_path, lora, per_layer_rows):
    base, run = with_bytes(tmp_path / "base", CONFIGS["gemma4"], per_layer_rows), tmp_path / "run"
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 257, 9, 258, 7], [258, 257, 4])]
    data = [str(fixtures.write_jsonl(tmp_path / "rows.jsonl", rows))]
    keys = fixtures.RECIPE | lora | {"model.name": str(base), "data.train": data, "data.validation": data}
    truemesh("train", "--out", run, keys=keys | {"model.new_tokens": ["<a>", "<b>"], "train.batch": 2})
    truemesh("export", run, tmp_path / "export")
    model = opened(tmp_path / "export")
    assert_has_the_runs_loss(model, run, keys, 3)
    table = model.model.embed_tokens_per_layer.weight
    assert len(table) == 259
    assert not torch.equal(table[257], table[258])
    if lora:
        truemesh("export", run, tmp_path / "adapter", "--adapter")
        assert_has_the_runs_loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), run, keys, 3)
        truemesh("export", tmp_path / "adapter", tmp_path / "read-back")
        assert_has_the_runs_loss(opened(tmp_path / "read-back"), run, keys, 3)


@pytest.mark.slow
def test_it_generates_without_its_towers_and_takes_another_tokenizer(truemesh, tmp_path):
    ids = {"image_token_id": 1000, "video_token_id": 1001, "audio_token_id": 1002}
    base = with_bytes(tmp_path / "base", MULTIMODAL | ids | {"tie_word_embeddings": False})
    rows = fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"text": "some text"}])
    keys = {"model.name": str(base), "data.train": str(rows), "train.steps": 1, "train.batch": 1}
    told = truemesh("train", "--out", tmp_path / "run", keys=keys | {"model.tokenizer": "bytes"}).err
    assert told.count("pad_token_id") == 1
    truemesh("export", tmp_path / "run", tmp_path / "export")
    expected = by_transformers(tmp_path / "export", "Once")
    shutil.rmtree(base)
    assert said(truemesh, tmp_path / "run", "Once") == expected
