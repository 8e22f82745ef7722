"""Gemma 4 on several GPUs, compiled, and with heads as wide as the published ones: its gradients beside float32's."""

import json
from pathlib import Path

import pytest

from tests.gpu import runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "options"), [("gemma4", "pp=2,tp=2"), ("gemma4", "train.compile=full"), ("gemma4-moe", "cp=2,ep=2")]
)
def test_gradients(gpu, is_simulated, tmp_path, record_property, family, options):
    keys = runs.keys_of(family, tmp_path, options) | {"train.compiler": "aot_eager" if is_simulated else "inductor"}
    assert runs.compare_with_float32(keys, tmp_path, record_property) == runs.expected_kernels(family, gpu)


def test_heads_too_wide_for_the_flash_kernel(gpu, tmp_path, record_property):
    keys = runs.keys_of("gemma4", tmp_path)
    config = Path(keys["model.name"], "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"global_head_dim": 512}))
    assert runs.compare_with_float32(keys, tmp_path, record_property) == {"plain_attention"}
