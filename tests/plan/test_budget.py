"""Activation checkpointing to a memory budget, and the warning before a run that does not fit."""

import json
import re
import shlex
import sys

import numpy as np
import pytest

from tests.fixtures import mesh_keys, metrics, with_slow
from tests.plan.measuring import budget_between, count_flops, estimate, keys_of, measure, peak_of_a_task, task_keys
from tests.tracing import assert_same, trace
from truemesh import Engine, devices
from truemesh.models.registry import PRESETS
from truemesh.plan.gate import memory_bound
from truemesh.plan.local import unmeasured
from truemesh.plan.recomputation import choose_modes
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve

TINY = {"model.name": "llama-tiny", "data.seq_len": 256, "train.steps": 1, "train.device": "cpu"}
TRACED = "train.compiler=aot_eager"


def chosen(limit, kept=(10, 6, 1), seconds=(30, 31, 40), ranks=(0, 0, 0, 0), state=(0,)):
    kept, seconds, ranks = np.tile(kept, (len(ranks), 1)), np.tile(seconds, (len(ranks), 1)), np.array(ranks)

    def peaks(modes):
        return np.bincount(ranks, kept[range(len(modes)), modes]) + state

    return choose_modes(kept, seconds, ranks, peaks, limit).tolist()


def test_the_cheapest_bytes_go_first_and_no_more_than_must():
    assert [chosen(limit) for limit in (40, 39, 24, 23, 3)] == [[0] * 4, [1, 0, 0, 0], [1] * 4, [2, 1, 1, 0], [2] * 4]
    assert chosen(30, seconds=(30, 39, 40)) == [2, 1, 0, 0]
    assert chosen(0, kept=(0, 1, 1)) == [0] * 4


def test_each_pipeline_rank_recomputes_for_its_own_memory():
    assert chosen(20, ranks=(0, 0, 1, 1), state=(15, 0)) == [2, 2, 0, 0]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "layout", "share"),
    [
        ("llama-tiny", "", 0.3),
        ("llama-tiny", "lora.rank=8,train.dtype=bfloat16", 0.6),
        ("llama-tiny", "pp=2,train.micro_batch=2", 0.5),
        ("llama-tiny", "pp=2,schedule=zero_bubble", 0.5),
        ("qwen3-tiny", "dp_shard=2,train.weights=graph,train.hold_weights=false", 0.3),
        ("qwen3-moe-tiny", "dp_shard=2,ep=2", 0.3),
        ("qwen3.5-text-tiny", "tp=2", 0.3),
    ],
)
def test_a_real_step_stays_under_its_budget_and_redoes_less_than_all(tmp_path, model, layout, share):
    keys = keys_of(model, layout, tmp_path)
    budget = budget_between(keys, share)
    within, none, full = (keys | {"train.memory_gib": budget}, keys, keys | {"train.recompute": "full"})
    peak = measure(within).peak_bytes
    assert measure(full).peak_bytes < peak < budget * 2**30 < measure(none).peak_bytes
    # With the run's own rates, since others may choose other blocks.
    assert estimate(within, unmeasured("cpu", 1)).memory == pytest.approx(peak, rel=0.1)
    assert count_flops(within) < count_flops(full)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_compiled_step_stays_under_its_budget(tmp_path):
    keys = keys_of("llama-tiny", "train.compile=blocks", tmp_path)
    budget = budget_between(keys, 0.3)
    assert measure(keys | {"train.memory_gib": budget}).peak_bytes < budget * 2**30 < measure(keys).peak_bytes


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_tasks_longest_example_stays_under_the_budget(tmp_path):
    keys = task_keys("dpo", "llama-tiny", "", tmp_path)
    budget = budget_between(keys, 0.3)
    assert peak_of_a_task(keys | {"train.memory_gib": budget}) < budget * 2**30 < peak_of_a_task(keys)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("llama", "dp_shard=2,train.weights=graph,train.hold_weights=false")],
        [
            ("deepseek", "dp_shard=2,tp=2,ep=2"),
            ("qwen3", "pp=2,cp=2,schedule=zero_bubble,train.micro_batch=1"),
            ("qwen3.5-vision", "pp=2,dp_shard=2,train.weights=graph,train.micro_batch=1"),
            ("llama", f"dp_shard=2,train.compile=blocks,{TRACED}"),
            ("llama", f"dp_shard=2,train.compile=full,train.hold_weights=false,{TRACED}"),
        ],
    ),
)
def test_blocks_in_unlike_modes_match_one_device(awkward, one_device, model, layout):
    """Without the planner, the blocks take the modes in turn."""
    assert_same(trace(awkward(model) | mesh_keys(layout) | {"train.recompute": "auto"}), one_device(model), 1e-9)


def test_a_budget_that_nothing_meets_is_refused_with_one_that_is_met(truemesh, tmp_path):
    keys = TINY | {"data.seq_len": 64, "out": str(tmp_path)}
    refusal = truemesh("train", "--train.memory-gib", 0.01, keys=keys, status=2).err
    assert re.search(r"needs about \d+\.\d MiB a rank, where 10.2 MiB leave room for 9.2 MiB", refusal)
    said = truemesh("train", *re.search(r"--train.memory-gib [\d.]*\d", refusal)[0].split(), keys=keys).err
    assert len(re.findall(r"Memory .* in full", said)) == 1
    assert 'recompute = "auto"' in (tmp_path / "recipe.toml").read_text()


@pytest.mark.slow
def test_a_run_resumes_within_another_budget_with_the_same_losses(truemesh, tmp_path):
    keys = TINY | {"train.dtype": "float64", "train.steps": 2, "optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "plain", keys=keys)
    first = truemesh("train", "--out", tmp_path / "run", keys=keys | {"train.steps": 1, "train.memory_gib": 0.12}).err
    second = truemesh("train", tmp_path / "run" / "recipe.toml", "--train.steps", 2, "--train.memory-gib", 1).err
    assert "in full" in first and "Blocks recomputed: 5 not at all" in second
    plain, resumed = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("plain", "run"))
    assert resumed == pytest.approx(plain, abs=1e-9)


@pytest.mark.slow
def test_a_mode_that_was_given_is_held_to_the_budget(truemesh, tmp_path):
    keys = TINY | {"train.recompute": "none", "train.memory_gib": 0.06, "out": str(tmp_path)}
    assert "or --train.recompute auto" in truemesh("train", keys=keys, status=2).err


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_check_verify_and_plan_agree_on_a_budget(truemesh):
    keys = TINY | mesh_keys("tp=2,pp=2,train.micro_batch=2")
    keys["train.memory_gib"] = budget_between(keys, 0.3)
    planned = json.loads(truemesh("plan", "--json", keys=keys | {"train.recompute": "auto"}).out)["layouts"]
    own = next(each for each in planned if each["is_own"])
    assert own["fits"] and len({*own["recomputed"].values()}) > 1
    checked, plain = (truemesh("check", "--json", keys=keys | more) for more in ({}, {"train.recompute": "none"}))
    assert (
        "Blocks recomputed" in checked.err
        and json.loads(checked.out)["bytes"]["tp"] > json.loads(plain.out)["bytes"]["tp"]
    )
    assert "matches one device" in truemesh("verify", keys=keys).out


@pytest.mark.slow
def test_an_engine_keeps_to_a_budget(capfd, tmp_path):
    rows, losses = [{"input_ids": [*range(256)]}] * 8, []
    for budget in ({}, {"memory_gib": 0.14}):
        train = {"device": "cpu", "dtype": "float64", **budget}
        with Engine(model={"name": "llama-tiny"}, data={"seq_len": 256}, train=train, out=tmp_path) as engine:
            losses.append((engine.forward_backward(rows), engine.step()["grad_norm"]))
    assert losses[1] == pytest.approx(losses[0], abs=1e-9)
    assert len(re.findall("Memory .* in full", capfd.readouterr().err)) == 1


def test_defaults_that_do_not_fit_are_warned_of_with_flags_that_do(truemesh, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "memory_of_a_rank", lambda *_: 30 * 2**20)
    monkeypatch.setattr("truemesh.plan.local._PROCESS_GIB", 0)
    keys = TINY | {"data.seq_len": 64, "train.batch": 8}
    said = truemesh("train", "--out", tmp_path / "first", keys=keys).err
    ways = re.search(r"likely to run out of memory.* This would work: (.*)\.", said)[1].split(", or ")
    assert [way.split()[0] for way in ways] == ["--train.micro-batch", "--train.recompute"]
    assert "run out" not in truemesh("train", "--out", tmp_path / "second", *shlex.split(ways[0]), keys=keys).err


def test_a_run_that_clearly_fits_does_not_import_the_planner(truemesh, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "truemesh.plan.budget", None)
    monkeypatch.delattr("truemesh.plan.budget", raising=False)
    assert "Memory" not in truemesh("train", "--out", tmp_path, keys=TINY | {"data.seq_len": 16}).err


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in PRESETS if name.endswith("-tiny")])
def test_the_cheap_bound_is_above_the_estimate(model):
    keys = TINY | {"model.name": model, "data.seq_len": 1024}
    settings, _, built = resolve(read_recipe(None, keys))
    assert memory_bound(settings, built) > estimate(keys).memory


@pytest.mark.slow
def test_a_model_without_a_family_is_recomputed_in_full_and_told_so(truemesh, tmp_path):
    from transformers import GPT2Config

    GPT2Config(vocab_size=257, n_embd=16, n_layer=2, n_head=2, n_positions=16).save_pretrained(tmp_path / "model")
    keys = {"model.name": str(tmp_path / "model"), "model.pretrained": False, "model.tokenizer": "bytes"}
    said = truemesh(
        "train", "--out", tmp_path / "run", keys=TINY | keys | {"data.seq_len": 16, "train.memory_gib": 1}
    ).err
    assert 'train.recompute is "full" for gpt2, and not "auto"' in said and "train.memory_gib is not kept to" in said
