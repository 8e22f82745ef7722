"""How often the host waits for the GPU in the real loop, by torch's own count. Planted faults must show."""

import json
import warnings
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from tests.check.faults.planting import after_building, before_first_norm, wrap
from tests.gpu.runs import keys_of
from truemesh import devices
from truemesh.kernels import grouped
from truemesh.launch.local import launch
from truemesh.launch.ranks import Rank
from truemesh.layers import Rope
from truemesh.run import loop, stragglers
from truemesh.run.job import prepare_training
from truemesh.run.recipe_file import read_recipe
from truemesh.run.reports.progress import TrainingProgress


def waits_in_a_step(keys, folder):
    """In the third, which has documents that no earlier one had."""
    with ExitStack() as held:
        job = prepare_training(read_recipe(None, keys | {"out": str(folder / "run"), "train.steps": 3}), held)
        return launch(partial(_count_waits, job), job.settings.mesh.ranks, "cuda")


def _count_waits(job):
    gpus, update, counts = torch.get_device_module(devices.GPU_TYPE), TrainingProgress.update, []

    def after_a_step(*arguments):
        update(*arguments)
        counts.append(sum("synchronizing" in str(each.message) for each in caught))

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True, action="always") as caught:
        patch.setattr(TrainingProgress, "update", after_a_step)
        gpus.set_sync_debug_mode("warn")
        try:
            loop.train(job, Rank())
        finally:
            gpus.set_sync_debug_mode("default")
    return counts[2] - counts[1]


@pytest.mark.parametrize(
    ("family", "options", "waits"),
    [
        ("llama", "lora.rank=4,lora.base=nf4", 1),
        ("qwen3", "", 1),
        ("qwen3", "train.compile=blocks", 1),
        ("llama", "checkpoint.every=2,checkpoint.background=true", 1),
        ("gpt-oss", "train.recompute=selective", 1),
        ("qwen3.5-moe", "lora.rank=4", 1),
        ("qwen3-moe", "lora.rank=4,lora.targets=experts", 1),
        ("deepseek-v3", "optim.kind=muon", 1),
        # Several ranks also ask each other whether to stop, just after the loss has been read.
        ("llama", "cp=2", 2),
        ("qwen3.5", "cp=2,train.compile=blocks", 2),
        ("llama", "optim.kind=muon,tp=2,lora.rank=4", 2),
        # And under ep, once in each of three layers of experts.
        ("qwen3-moe", "dp_shard=2,ep=2", 2 + 3),
    ],
)
def test_waits(gpu, is_simulated, tmp_path, record_property, family, options, waits):
    keys = keys_of(family, tmp_path, options) | {"train.compiler": "aot_eager" if is_simulated else "inductor"}
    record_property("waits in a step", counted := waits_in_a_step(keys, tmp_path))
    assert counted == waits


def test_a_value_read_in_a_block_is_counted(tmp_path):
    before_first_norm(lambda x, mesh: x + 0 * x.sum().item())
    assert waits_in_a_step(keys_of("llama", tmp_path), tmp_path) == 1 + 2 * 4


def test_a_tensor_left_on_the_host_is_refused(tmp_path):
    after_building(Rope, lambda rope: setattr(rope, "frequencies", rope.frequencies.cpu()))
    with pytest.raises(RuntimeError, match="same device"):
        waits_in_a_step(keys_of("llama", tmp_path), tmp_path)


def test_a_stride_that_the_grouped_matmul_cannot_take_is_refused(tmp_path):
    wrap(grouped, "_aligned", lambda real, t: t.contiguous())
    with pytest.raises(RuntimeError, match=r"16 bytes|Invalid strides"):
        waits_in_a_step(keys_of("gpt-oss", tmp_path), tmp_path)


def test_the_profile_of_a_step_is_written(truemesh, tmp_path):
    truemesh("train", "--out", tmp_path / "run", keys=keys_of("llama", tmp_path) | {"train.profile": [1]})
    (trace,) = (tmp_path / "run/traces").iterdir()
    assert any(
        "cudnn" in each["name"] or "flash" in each["name"] for each in json.loads(trace.read_text())["traceEvents"]
    )


@pytest.mark.slow
def test_comparing_the_ranks_speeds_adds_no_wait(gpu, tmp_path):
    with ExitStack() as held:
        keys = keys_of("llama", tmp_path, "cp=2") | {"out": str(tmp_path / "run"), "train.steps": 3}
        assert launch(partial(_comparing_each_step, prepare_training(read_recipe(None, keys), held)), 2, "cuda") == 2


def _comparing_each_step(job):
    compared = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stragglers, "WINDOW", 1)
        patch.setattr(stragglers, "slowness", lambda own, others: compared.append(others[0, 0]))
        waits = _count_waits(job)
    assert len(compared) == 2 and min(compared) > 0
    return waits
