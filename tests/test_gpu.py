"""Whole steps on GPUs, against a CPU. The bfloat16 ones also run on a CPU, so that they stay in working order."""

import pytest
import torch

from tests.fixtures import MOE, mesh_keys
from tests.parallel.test_graph import on_ranks
from tests.tracing import assert_same, trace
from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.parallel import blocks

FAMILIES = ["llama", "qwen3", *MOE, "qwen3.5-moe-vision"]
DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.gpu
@pytest.mark.parametrize("model", FAMILIES)
def test_a_gpu_matches_a_cpu(awkward, one_device, model):
    assert_same(trace(awkward(model) | {"train.device": "cuda"}), one_device(model), 1e-9)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("layout", ["dp_shard=2,ep=2", "dp_shard=2,train.weights=graph", "tp=2", "cp=2", "pp=2"])
def test_two_gpus_match_a_cpu(awkward, one_device, layout):
    keys = awkward("qwen3.5-moe-vision") | mesh_keys(layout) | {"train.device": "cuda"}
    assert_same(trace(keys), one_device("qwen3.5-moe-vision"), 1e-9)


def _keys(preset, **train):
    keys = {"model.name": f"{preset}-tiny", "data.seq_len": 128, "train.steps": 1, "train.batch": 2}
    return keys | {f"train.{key}": value for key, value in train.items()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("preset", "compiled", "recompute"),
    [
        *((preset, "none", "none") for preset in ("llama", "qwen3-moe", "deepseek-v3", "gpt-oss")),
        ("qwen3.5-text", "none", "selective"),
        ("qwen3-moe", "blocks", "full"),
        ("qwen3.5-text", "full", "none"),
    ],
)
def test_the_fast_kernels_in_bfloat16(monkeypatch, capfd, preset, compiled, recompute, device):
    monkeypatch.setattr(blocks, "_gains_by_compiling", lambda loss: True)
    got = trace(_keys(preset, device=device, dtype="bfloat16", compile=compiled, recompute=recompute))
    assert "here, so" not in (warnings := capfd.readouterr().err) and "on this GPU" not in warnings
    right = trace(_keys(preset, device="cpu", dtype="float32"))
    torch.testing.assert_close(got["1/loss"], right["1/loss"], rtol=2e-3, atol=0)
    for name in (name for name in right if "/grad/" in name):
        # Rounding sends a few tokens to other experts, and the gradient of a head's rate is a sum that nearly cancels.
        is_rough = "1/expert_load_max" in right or name.endswith(("A_log", "dt_bias"))
        assert (got[name] - right[name]).norm() < (0.3 if is_rough else 0.05) * right[name].norm(), name


def _steps_that_may_not_wait(trainer, batches):
    trainer.step(1, batches)  # tries the kernels out
    # Other documents, for which there is no plan yet.
    index = torch.arange(batches[0].places.shape[1]).expand_as(batches[0].places)
    places = index // 77 * DOCUMENT_STRIDE + index % 77
    on_host = [batch.map(torch.Tensor.cpu)._replace(places=places) for batch in batches]
    torch.cuda.set_sync_debug_mode("error")
    try:
        return trainer.step(2, [batch.to(trainer.mesh.device) for batch in on_host]).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "compiled"), [("qwen3", "none"), ("qwen3", "blocks"), ("qwen3.5-text", "none")])
def test_the_host_never_waits_in_a_dense_step(tmp_path, preset, compiled):
    assert on_ranks(_steps_that_may_not_wait, _keys(preset, device="cuda", compile=compiled), tmp_path).isfinite()
