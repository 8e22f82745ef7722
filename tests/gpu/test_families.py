"""Every family on one GPU: its gradients beside float32's, and a run from start to end."""

import json

import pytest
import torch

from tests.fixtures import metrics, opened, validation
from tests.gpu.runs import (
    FAMILIES,
    ROUNDING,
    VARIANTS,
    compare_with_float32,
    expected_kernels,
    keys_of,
    with_whole_rows,
)
from tests.tracing import assert_same, trace
from truemesh.devices import nvidia_generation

EVERY_FAMILY = [*FAMILIES, *(pytest.param(family, marks=pytest.mark.slow) for family in VARIANTS)]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_gradients(gpu, tmp_path, record_property, family):
    assert compare_with_float32(keys_of(family, tmp_path), tmp_path, record_property) == expected_kernels(family, gpu)


@pytest.mark.parametrize(
    ("family", "options", "on_hopper"),
    [
        ("qwen3", "", {"cudnn"}),
        ("deepseek-v3", "", {"cudnn", "grouped_mm"}),
        ("gpt-oss", "", {"cudnn", "flash", "grouped_mm"}),
        ("llama", "cp=2", {"flash"}),
    ],
)
def test_gradients_of_rows_that_are_one_document(gpu, tmp_path, record_property, family, options, on_hopper):
    keys = with_whole_rows(keys_of(family, tmp_path, options), tmp_path)
    expected = on_hopper if nvidia_generation(gpu) in (9, 10) else expected_kernels(family, gpu)
    assert compare_with_float32(keys, tmp_path, record_property) == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", "train.compile=full,train.recompute=selective"),
        ("gpt-oss", "train.compile=blocks,train.recompute=full"),
        ("deepseek-v3", "train.compile=blocks,lora.rank=4"),
        ("qwen3.5-moe", "train.compile=blocks"),
        *(pytest.param(family, "train.compile=full", marks=pytest.mark.slow) for family in ("phi3", "gemma3")),
    ],
)
def test_compiled_gradients(gpu, is_simulated, tmp_path, record_property, family, options):
    keys = keys_of(family, tmp_path, options) | {"train.compiler": "aot_eager" if is_simulated else "inductor"}
    assert compare_with_float32(keys, tmp_path, record_property) == expected_kernels(family, gpu)


def test_frozen_weights_are_saved_as_they_came(truemesh, awkward, tmp_path):
    keys = awkward() | {"train.device": "cuda", "train.dtype": "bfloat16", "train.compile": "none", "train.steps": 1}
    truemesh("train", "--out", tmp_path / "run", "--model.freeze", "*mlp*", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "export")
    before, after = (
        opened(folder).model.layers[0].mlp.state_dict() for folder in (keys["model.name"], tmp_path / "export")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["gpt-oss", "qwen3.5-moe-vision"])
def test_float64_matches_a_cpu(awkward, model):
    keys = awkward(model) | {"train.micro_batch": 4, "train.steps": 2, "train.compile": "none"}
    assert_same(trace(keys | {"train.device": "cuda"}), trace(keys), 1e-9)


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_run_validates_saves_resumes_exports_and_generates(truemesh, tmp_path, family, rank):
    keys = keys_of(family, tmp_path, f"lora.rank={rank},train.batch=2,checkpoint.every=1,checkpoint.background=true")
    keys |= {"data.hold_out": 0.15, "train.validate_every": 0, "optim.lr": 3e-3, "optim.schedule": "constant"}
    run, plain = tmp_path / "run", tmp_path / "plain"
    truemesh("train", "--out", plain, keys=keys | {"train.steps": 3, "train.device": "cpu"})
    truemesh("train", "--out", run, keys=keys | {"train.steps": 2})
    # From the checkpoint that was saved in the background.
    (run / "checkpoints/step-00000002").rename(tmp_path / "dropped")
    assert "resumed after step 1" in truemesh("train", "--out", run, keys=keys | {"train.steps": 3}).err

    losses = [[*(line["loss"] for line in metrics(each)), validation(each)[3]] for each in (run, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=ROUNDING)
    truemesh("export", run, tmp_path / "export")
    assert opened(tmp_path / "export").dtype == torch.float32
    assert json.loads(truemesh("generate", run, "Hello", "--max-tokens", 3, "--json").out)["tokens"] == 3
