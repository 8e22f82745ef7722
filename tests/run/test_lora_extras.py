"""What is trained beside the adapters, and their dropout and scale: on every mesh, and as peft has them."""

import functools
import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests import fixtures
from tests.fixtures import mesh_keys, metrics, opened, with_slow
from tests.parallel.matrix import as_layout, pairwise
from tests.run.test_adapter_reading import assert_read_as
from tests.run.test_lora import COMPILED, LORA, loss_in
from tests.tracing import assert_same, trace
from truemesh import Engine

# In the first and the last slice of the vocabulary, and at both sides of tp=2's cut.
TOKENS = [0, 33, 34, 65]
ROWS = LORA | {"lora.tokens": [*map(str, TOKENS)], "lora.rslora": True}
EXTRAS = ROWS | {"lora.full": ["norm", "0.mlp"]}
DROPOUT = LORA | {"lora.dropout": 0.4}
QUICK = [("llama", "pp=2,tp=2,schedule=zero_bubble,train.micro_batch=4")]
SLOW = [
    *map(as_layout, pairwise()),
    ("llama", "dp_shard=3,train.batch=48,train.micro_batch=16"),
    ("nine-heads", f"dp_shard=2,tp=2,{COMPILED}"),
    ("llama", "tp=2,train.compile=full"),
    ("gpt-oss", "tp=3,sequence_parallel=false"),
]


@pytest.fixture(scope="module")
def on_one_device(awkward):
    return functools.cache(lambda model, n: trace(awkward(model) | EXTRAS | {"train.batch": n, "train.micro_batch": n}))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("model", "layout"), with_slow(QUICK, SLOW))
def test_layout_matches_one_device(awkward, on_one_device, model, layout):
    keys = {"train.batch": 16, "train.micro_batch": 1 if "pp=2" in layout else 4} | mesh_keys(layout)
    record = on_one_device(model, keys["train.batch"])
    assert_same(trace(awkward(model) | EXTRAS | keys), record, 1e-9)
    for name in (name.removeprefix("initial/") for name in record if name.startswith("initial/")):
        is_trained = any(part in name for part in (".lora_", ".norm.", ".0.mlp."))
        assert torch.equal(record[f"initial/{name}"], record[f"3/weight/{name}"]) != is_trained, name


def text_rows(folder):
    rows = fixtures.documents(9)
    rows = [{key: [min(token, fixtures.IMAGE_TOKEN - 1) for token in row[key]] for key in row} for row in rows]
    return [str(fixtures.write_jsonl(folder / "texts.jsonl", rows))]


@pytest.mark.filterwarnings("error:.*(missing adapter keys|ensure_weight_tying)")
@pytest.mark.parametrize(
    ("model", "full"),
    with_slow(
        [("llama", "lm_head *layernorm"), ("qwen3", "norm"), ("qwen3.5-vision", "norm conv1d")],
        [
            *(("qwen3", "lm_head"), ("qwen3", "embed_tokens"), ("llama", "0.mlp"), ("qwen3.5", "0.linear_attn")),
            *(
                ("deepseek", "gate"),
                ("deepseek", "1.mlp"),
                ("qwen3-moe", "experts gate"),
                ("gpt-oss", "mlp 0.self_attn"),
            ),
            *(("qwen3.5-vision", "embed_tokens visual"), ("qwen3.5-moe-vision", "merger experts patch_embed")),
        ],
    ),
)
def test_both_exports_are_the_trained_model(truemesh, awkward, tmp_path, model, full):
    run, held = tmp_path / "run", text_rows(tmp_path)
    keys = awkward(model) | ROWS | {"lora.full": full.split(), "lora.dropout": 0.2, "data.validation": held}
    truemesh("train", "--out", run, keys=keys)
    before, after = fixtures.validation(run).values()
    assert abs(before - after) > 1e-3
    truemesh("export", run, tmp_path / "merged")
    truemesh("export", run, tmp_path / "adapter", "--adapter")

    merged = opened(tmp_path / "merged")
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    with torch.no_grad():
        losses = [loss_in(each, {"data.train": held}).item() for each in (merged, adapted)]
    assert losses == pytest.approx([after] * 2, abs=1e-5)
    assert_read_as(adapted, tmp_path / "adapter", tmp_path / "again")
    assert_same(
        load_file(tmp_path / "again/model.safetensors"), load_file(tmp_path / "merged/model.safetensors"), 1e-12
    )
    assert_same(adapted.merge_and_unload().state_dict(), merged.state_dict(), 1e-12)


@pytest.mark.parametrize("model", ["llama", "qwen3"])
def test_a_step_is_pefts(truemesh, awkward, tmp_path, model):
    keys = awkward(model) | EXTRAS | {"train.batch": 40, "train.micro_batch": 20, "data.pack": False}
    keys |= {"train.steps": 2, "optim.clip": 0.0, "checkpoint.every": 1}
    truemesh("train", "--out", tmp_path / "run", keys=keys)
    truemesh("export", tmp_path / "run/checkpoints/step-00000001", tmp_path / "adapter", "--adapter")
    base = opened(keys["model.name"], dtype=torch.float64)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    loss_in(adapted, keys).backward()
    grads = {}
    for name, parameter in adapted.base_model.model.named_parameters():
        name = name.replace(".modules_to_save.default", "").removesuffix(".default.weight")
        if parameter.requires_grad:
            grads["2/grad/" + name.replace("token_adapter.trainable_tokens_delta.default", "lora_rows")] = (
                parameter.grad
            )
    assert sum("lora_rows" in name for name in grads) == (1 if model == "llama" else 2)
    assert_same({name: grad for name, grad in trace(keys).items() if name.startswith("2/grad/")}, grads, 1e-6)


def test_a_checkpoint_holds_what_is_trained_and_no_more(truemesh, awkward, tmp_path):
    run, keys = tmp_path / "run", awkward("qwen3") | EXTRAS | {"optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "whole", keys=keys)
    keys["out"] = str(run)
    truemesh("train", keys=keys | {"train.steps": 2})
    saved = {name: each for path in run.rglob("*.safetensors") for name, each in load_file(path).items()}
    assert all(any(part in name for part in (".lora_", ".norm.", ".0.mlp.")) for name in saved)
    assert saved["exp_avg/lm_head.lora_rows"].shape == (len(TOKENS), 24)
    for key, value in {"lora.tokens": ["1"], "lora.full": ["norm"], "lora.rslora": False}.items():
        assert f"{key} was" in truemesh("train", keys=keys | {key: value}, status=2).err
    del keys["lora.tokens"]  # it goes on with its own
    truemesh("train", keys=keys | {"mesh.tp": 2})
    assert metrics(run) == [pytest.approx(line, abs=1e-9) for line in metrics(tmp_path / "whole")]


@pytest.mark.parametrize(
    "layout",
    [
        "pp=2,tp=2,sequence_parallel=false",
        pytest.param("cp=2,tp=2,ep=2,train.recompute=selective", marks=pytest.mark.slow),
        pytest.param(f"pp=2,tp=2,{COMPILED}", marks=pytest.mark.slow),
    ],
)
def test_check_and_verify_cover_them(truemesh, layout):
    keys = mesh_keys(layout) | {"model.name": "deepseek-v3-tiny", "lora.rank": 4, "lora.dropout": 0.1}
    keys |= {"lora.tokens": ["<|endoftext|>", "a"], "lora.full": ["norm"]}
    assert "well typed" in truemesh("check", keys=keys).out
    assert "matches one device" in truemesh("verify", keys=keys).out


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("llama", "tp=2,train.recompute=full")],
        [
            ("deepseek", "tp=2,sequence_parallel=false,train.recompute=full"),
            ("deepseek", "tp=2,train.recompute=selective"),
            ("gpt-oss", "tp=3,sequence_parallel=false,train.recompute=selective"),
            ("qwen3.5-moe-vision", "cp=2,tp=2,sequence_parallel=false,train.recompute=full"),
            ("llama", "pp=2,tp=2,schedule=zero_bubble,train.recompute=full"),
        ],
    ),
)
def test_dropout_keeps_copies_alike_and_is_recomputed_as_it_was(awkward, model, layout):
    """`trace` asserts that the ranks' copies have the same bits."""
    keys = awkward(model) | DROPOUT | mesh_keys(layout) | {"train.micro_batch": 2, "train.steps": 2}
    record = trace(keys)
    assert_same(record, trace(keys | {"train.recompute": "none"}), 1e-12)
    assert abs(record["2/loss"] - trace(keys | {"lora.dropout": 0.0})["2/loss"]) > 1e-6


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "layout",
    [
        "",
        pytest.param("pp=2", marks=pytest.mark.slow),
        pytest.param("tp=2,train.recompute=full", marks=pytest.mark.slow),
        pytest.param(f"tp=2,sequence_parallel=false,train.recompute=selective,{COMPILED}", marks=pytest.mark.slow),
        pytest.param("train.recompute=full,train.compile=blocks", marks=pytest.mark.slow),
    ],
)
def test_an_engines_second_forward_draws_the_same_masks(awkward, tmp_path, layout):
    keys = awkward() | DROPOUT | ROWS | mesh_keys(layout) | {"optim.lr": 0.1}
    rows, seen = fixtures.rows_of(keys)[:4], []

    def cross_entropy(logprobs):
        seen.append(torch.cat(logprobs).detach())
        return -torch.cat(logprobs).mean()

    with Engine(**keys) as engine:
        for _ in range(2):
            engine.forward_backward(rows, cross_entropy)
            engine.step()
        without = torch.cat(engine.logprobs(rows))
        assert torch.equal(without, torch.cat(engine.logprobs(rows)))
        engine.save(tmp_path / "run")
        engine.forward_backward(rows, cross_entropy)
        norm = engine.step()["grad_norm"]
        assert (seen[-1] - without).abs().max() > 1e-3
        engine.export(tmp_path / "adapter", adapter=True)
        after = -torch.cat(engine.logprobs(rows)).mean().item()
    # A loss of each row is asked for in the very forward that the backward follows.
    with Engine(**keys, out=str(tmp_path / "run")) as engine:
        loss = engine.forward_backward(rows, row_loss=lambda logprobs, _: -logprobs.sum() / len(without))
        assert (loss, engine.step()["grad_norm"]) == pytest.approx((-seen[-1].mean().item(), norm), abs=1e-12)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float64)
    held = {"data.train": [str(fixtures.write_jsonl(tmp_path / "rows.jsonl", rows))]}
    assert loss_in(adapted, held).item() == pytest.approx(after, abs=1e-5)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.4


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora.rank": 2, "lora.full": "head"}, '"head" matches no module. The model has model, embed_tokens'),
        ({"lora.rank": 2, "lora.full": "self_attn", "lora.targets": "q_proj"}, "no projection to adapt"),
        ({"lora.rank": 2, "lora.tokens": "<end>"}, "add it to model.new_tokens"),
        ({"lora.dropout": 0.1}, "Set lora.rank"),
        ({"lora.tokens": "a"}, "Set lora.rank"),
    ],
)
def test_bad_settings(truemesh, keys, cause):
    assert cause in truemesh("check", keys=keys, status=2).err
