"""Each axis on two ranks, beside float32 on one CPU."""

import pytest

from tests.gpu.runs import FAMILIES, compare_with_float32, expected_kernels, keys_of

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
    assert compare_with_float32(keys, tmp_path, record_property) == expected_kernels(family, gpu, "cp=" in layout)
