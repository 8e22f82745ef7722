"""Nemotron-H on several GPUs, and compiled: its gradients beside float32's."""

import pytest

from tests.gpu import runs


@pytest.mark.slow
@pytest.mark.parametrize("options", ["cp=2,tp=2,ep=2", "train.compile=blocks,train.recompute=selective"])
def test_gradients(gpu, is_simulated, tmp_path, record_property, options):
    keys = runs.keys_of("nemotron-h", tmp_path, options)
    keys["train.compiler"] = "aot_eager" if is_simulated else "inductor"
    assert runs.compare_with_float32(keys, tmp_path, record_property) == runs.expected_kernels("nemotron-h", gpu)
