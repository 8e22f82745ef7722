"""The same bits on any mesh, in bfloat16 with a GPU's kernels."""

import pytest
import torch

from tests.gpu.runs import keys_of
from tests.gpu.test_waiting import waits_in_a_step
from tests.parallel.bits import assert_same_bits

KEYS = {"train.reproducible": True, "train.steps": 2, "train.batch": 3, "optim.clip": 0.1, "data.seq_len": 64}


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", ["dp_shard=2,train.recompute=full"]),
        pytest.param("qwen3-moe", ["dp_shard=2,ep=2", "dp_replicate=2"], marks=pytest.mark.slow),
        pytest.param("qwen3.5", ["pp=2,train.recompute=selective"], marks=pytest.mark.slow),
    ],
)
def test_the_bits(tmp_path, family, layouts):
    assert_same_bits(keys_of(family, tmp_path) | KEYS, layouts)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3", "dp_shard=2,train.recompute=full"), ("qwen3-moe", "dp_replicate=2")]
)
def test_the_bits_of_compiled_blocks(is_simulated, tmp_path, family, layout):
    compiled = {"train.compile": "blocks", "train.compiler": "aot_eager" if is_simulated else "inductor"}
    assert_same_bits(keys_of(family, tmp_path) | KEYS | compiled, [layout])


@pytest.mark.slow
def test_the_host_waits_no_more_often(tmp_path):
    keys = keys_of("llama", tmp_path, "dp_shard=2")
    assert waits_in_a_step(keys | KEYS, tmp_path / "with") == waits_in_a_step(keys, tmp_path / "without")
