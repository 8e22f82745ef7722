"""Each axis on two ranks, beside float32 on one CPU."""

from functools import partial

import pytest

from tests.fixtures import write_jsonl
from tests.gpu.runs import FAMILIES, compare_with_float32, expected_kernels, keys_of
from tests.tracing import trace
from truemesh import devices
from truemesh.kernels import trials

LAYOUTS = [
    ("qwen3", "dp_shard=2,train.micro_batch=1"),
    ("llama", "dp_shard=2,lora.rank=4,train.compile=blocks"),
    ("llama", "dp_replicate=2,train.weights=graph,train.micro_batch=1"),
    ("qwen3-moe", "tp=2,ep=2"),
    ("deepseek-v3", "dp_shard=2,ep=2,train.recompute=full,train.compile=blocks"),
    ("qwen3", "pp=2"),
    ("gpt-oss", "pp=2,schedule=zero_bubble,train.micro_batch=1"),
    *((family, "cp=2") for family in FAMILIES),
]


@pytest.mark.parametrize(("family", "layout"), LAYOUTS)
def test_gradients(gpu, is_simulated, tmp_path, record_property, family, layout):
    keys = keys_of(family, tmp_path, layout) | {"train.compiler": "aot_eager" if is_simulated else "inductor"}
    assert compare_with_float32(keys, tmp_path, record_property) == expected_kernels(family, gpu)


@pytest.mark.slow
def test_a_compiled_head_with_few_targets_on_one_rank(is_simulated, tmp_path, record_property):
    ids = [*range(250), *range(250)]
    rows = [{"input_ids": ids, "labels": [-100] * masked + ids[masked:]} for masked in (20, 492)]
    options = "dp_shard=2,train.weights=graph,train.hold_weights=false,train.compile=blocks,train.micro_batch=1"
    keys = keys_of("llama", tmp_path, options) | {"train.compiler": "aot_eager" if is_simulated else "inductor"}
    keys |= {"data.train": [str(write_jsonl(tmp_path / "uneven.jsonl", rows))], "data.seq_len": 512, "train.batch": 2}
    assert compare_with_float32(keys, tmp_path, record_property) == {"flash"}


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_more_ranks_than_gpus_are_refused(truemesh, tmp_path, monkeypatch, under_torchrun):
    ranks = devices.gpu_count() + 1
    if under_torchrun:  # it is refused before the ranks meet
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RANK"):
            monkeypatch.setenv(name, {"RANK": "0", "MASTER_ADDR": "127.0.0.1"}.get(name, str(ranks)))
    keys = keys_of("llama", tmp_path, f"dp_shard={ranks},train.batch={2 * ranks}")
    said = truemesh("train", "--out", tmp_path / "run", keys=keys, status=2).err
    assert (f"machine with {ranks - 1} GPUs" if under_torchrun else f"which has {ranks - 1}") in said


def test_a_slow_path_is_reported_by_one_rank(tmp_path):
    keys = keys_of("llama", tmp_path, "dp_shard=2,train.dtype=float32")
    trace(keys, partial(_warn_into, tmp_path / "warnings"))
    assert (tmp_path / "warnings").read_text().count("plain matmuls") == 1


def _warn_into(path):
    trials.warn = partial(print, file=path.open("a"), flush=True)
