"""The graph engine, and the model as one graph."""

import ctypes
import json
import math
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests import fixtures
from tests.fixtures import mesh_keys, step, with_slow
from tests.tracing import assert_same, trace
from truemesh.launch.local import launch
from truemesh.plan.gate import fit_to_memory
from truemesh.run.job import prepare_training
from truemesh.run.recipe_file import read_recipe

WHOLE = "train.compile=full,train.compiler=aot_eager"
EACH_PASS = "train.hold_weights=false"
DENSE, SPARSE = ["llama", "qwen3", "qwen3.5-vision"], [*fixtures.MOE, "qwen3.5-moe-vision"]


def on_ranks(work, keys, out):
    with ExitStack() as held:
        job = prepare_training(read_recipe(None, keys | {"out": str(out)}), held, fit=fit_to_memory)
        return launch(partial(_with_engine, work, job), job.settings.mesh.ranks, job.settings.train.device)


def _with_engine(work, job):
    mesh = job.connect()
    engine = job.build_engine(mesh)
    return work(engine, job.micro_batches(1, mesh))


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _bytes_in_use():
    """By glibc, since torch's profiler misses what gloo's threads free."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = _Heap
    counts = ask().counts
    return counts[4] + counts[7]  # mapped, and on the heap


def _share_of_weights_kept(engine, batches):
    """Of the whole model's bytes, what a forward leaves in memory."""
    step(engine, batches)
    before, loss = _bytes_in_use(), engine.pipeline.stages[0].forward(batches[0], None)
    assert loss.requires_grad
    kept = _bytes_in_use() - before
    return kept / sum(shard.tensor.nbytes * 2 for shard in engine.shards.values())


@pytest.mark.parametrize("compiled", ["", pytest.param(WHOLE, marks=pytest.mark.slow)])
def test_weights_are_freed_after_the_forward(awkward, tmp_path, compiled):
    keys = awkward() | mesh_keys(f"dp_shard=2,train.weights=graph,{EACH_PASS},{compiled}")
    keys |= {"model.name": "llama-small", "data.seq_len": 4, "train.batch": 2}
    assert on_ranks(_share_of_weights_kept, keys, tmp_path) < 0.2


def _collectives_of_a_parameter(engine, batches):
    """How often each element is summed over the shards and over the replicas."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        step(engine, batches)
    over_shards, over_replicas = (
        [math.prod(event.input_shapes[0]) for event in recorded.events() if event.name == f"_c10d_functional::{kind}"]
        for kind in ("reduce_scatter_tensor", "all_reduce")
    )
    own = sum(shard.tensor.numel() for shard in engine.shards.values())
    assert len(over_replicas) < len(engine.shards), "small parameters do not travel together"
    return [round(sum(over_shards) / own / 2), round(sum(over_replicas) / own)]


@pytest.mark.parametrize(("layout", "expected"), [("", [1, 1]), (EACH_PASS, [2, 1])])
def test_two_passes_reduce_once_where_memory_allows(awkward, tmp_path, layout, expected):
    keys = awkward() | mesh_keys(f"dp_replicate=2,dp_shard=2,train.weights=graph,{layout}")
    assert on_ranks(_collectives_of_a_parameter, keys, tmp_path) == expected


@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("qwen3.5", "dp_shard=2")],
        [
            ("qwen3.5-vision", "dp_shard=2"),
            ("qwen3.5-vision", "dp_shard=2,train.dtype=bfloat16"),
            ("qwen3.5-vision", "dp_replicate=2,dp_shard=2"),
            ("qwen3.5-moe-vision", "dp_shard=2"),
            ("qwen3.5-moe-vision", "dp_shard=2,ep=2"),
            ("qwen3.5-vision", "tp=2"),
            ("qwen3.5-vision", "dp_shard=2,tp=2"),
        ],
    ),
)
def test_both_engines_give_the_same_bits_for_ten_steps(awkward, model, layout):
    keys = awkward(model) | {"train.dtype": "float32", "train.steps": 10} | mesh_keys(layout)
    keys["train.micro_batch"] = 8 // keys.get("mesh.dp_shard", 1) // keys.get("mesh.dp_replicate", 1)
    assert_same(trace(keys | {"train.weights": "graph"}), trace(keys), 0)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("qwen3-moe-plain", f"dp_shard=2,ep=2,train.recompute=selective,{WHOLE},{EACH_PASS}")],
        [
            *((model, f"dp_shard=2,tp=2,train.recompute=full,{WHOLE},{EACH_PASS}") for model in DENSE),
            *((model, f"dp_shard=2,tp=2,ep=2,train.recompute=selective,{WHOLE},{EACH_PASS}") for model in SPARSE),
            *((model, f"pp=2,cp=2,{WHOLE}") for model in DENSE),
            *((model, f"pp=2,cp=2,ep=2,schedule=zero_bubble,{WHOLE}") for model in SPARSE),
            ("deepseek", "dp_shard=2,ep=2,train.recompute=selective,train.compile=full"),
            ("qwen3.5-moe", f"dp_shard=2,ep=2,train.compile=full,{EACH_PASS}"),
        ],
    ),
)
def test_one_graph_matches_one_device(truemesh, awkward, tmp_path, model, layout):
    keys = awkward(model) | {"train.check": True, "train.steps": 4}
    truemesh("train", "--out", tmp_path / "eager", keys=keys)
    result = json.loads(truemesh("train", "--json", "--out", tmp_path / "whole", keys=keys | mesh_keys(layout)).out)
    # One for each stage of the rank, and for a tower's stage, one more for the steps without images.
    stages, with_tower = 2 if "zero_bubble" in layout else 1, "vision" in model
    assert stages <= result["graphs"] <= stages + with_tower
    weights = []
    for run in ("whole", "eager"):
        truemesh("export", tmp_path / run, tmp_path / f"{run}-export")
        weights.append(fixtures.opened(tmp_path / f"{run}-export").state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
    assert fixtures.metrics(tmp_path / "whole") == [
        pytest.approx(line, abs=1e-9) for line in fixtures.metrics(tmp_path / "eager")
    ]


def _take_a_step(engine, batches):
    return float(step(engine, batches)["loss"])


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_ranks_with_few_and_many_targets_enter_the_same_collectives(tmp_path):
    ids = [*range(250), *range(250)]
    rows = [{"input_ids": ids, "labels": [-100] * masked + ids[masked:]} for masked in (20, 492)]
    keys = {"model.name": "llama-tiny", "data.train": [str(fixtures.write_jsonl(tmp_path / "rows.jsonl", rows))]}
    keys |= {"data.seq_len": 512, "train.batch": 2, "train.steps": 1}
    compiled = on_ranks(_take_a_step, keys | mesh_keys(f"dp_shard=2,{WHOLE},{EACH_PASS}"), tmp_path / "compiled")
    assert compiled == pytest.approx(on_ranks(_take_a_step, keys, tmp_path / "plain"), rel=1e-5)
