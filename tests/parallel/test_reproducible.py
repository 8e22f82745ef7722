"""`train.reproducible`: the same bits on any mesh. Floats are compared with ==, and weights by their bytes."""

import pytest

from tests.parallel.bits import KEYS, assert_same_bits

DENSE, MOE, HYBRID = "llama", "deepseek", "qwen3.5"
LAYOUTS = [
    "train.recompute=selective",
    "train.recompute=full,train.micro_batch=7",
    "dp_shard=2",
    "dp_replicate=2,train.recompute=auto",
    "dp_shard=3,train.hold_weights=false",
    "dp_replicate=3",
    "dp_shard=4,train.recompute=full,train.hold_weights=false",
    "dp_replicate=2,dp_shard=2",
    "pp=2,schedule=gpipe",
    "pp=3",
    "pp=2,dp_shard=2,schedule=zero_bubble",
    "pp=2,dp_replicate=2,schedule=interleaved,train.recompute=selective",
    "pp=2,dp_shard=3,schedule=dualpipe",
    "pp=2,dp_shard=4,train.hold_weights=false",
]


def test_three_data_ranks_have_the_bits_of_one(awkward):
    keys = awkward(DENSE) | KEYS | {"train.steps": 2, "lora.rank": 0}
    assert_same_bits(keys, ["dp_shard=3,train.recompute=selective"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", [DENSE, MOE, HYBRID])
def test_ten_steps_on_every_layout(awkward, model, dtype):
    keys = awkward(model) | KEYS | {"train.dtype": dtype, "data.hold_out": 0.2}
    assert_same_bits(keys, LAYOUTS)
