"""What is frozen is held once, in the compute dtype, and saved as it came."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.fixtures import flags, mesh_keys, metrics, step, write_jsonl
from tests.parallel.test_graph import on_ranks
from tests.plan.measuring import estimate
from tests.tracing import assert_same, trace
from truemesh.models.registry import PRESETS

LORA = {"lora.rank": 3, "moe.bias_rate": 0.0}


def _dtypes(engine, batches):
    step(engine, batches)
    return {(shard.parameter.requires_grad, str(shard.tensor.dtype)) for shard in engine.shards.values()}


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ("lora.rank=3,train.dtype=bfloat16", "bfloat16"),
        ("lora.rank=3,train.dtype=bfloat16,lora.base=float32", "float32"),
        ("lora.rank=3,train.dtype=float32,lora.base=bfloat16,dp_shard=2", "bfloat16"),
        ("model.freeze=*mlp*,train.dtype=bfloat16,dp_shard=2", "bfloat16"),
    ],
)
def test_how_frozen_weights_are_held(awkward, tmp_path, options, held):
    found = on_ranks(_dtypes, awkward() | mesh_keys(options), tmp_path)
    assert found == {(True, "torch.float32"), (False, f"torch.{held}")}


def test_bfloat16_computes_the_same_from_either_base(truemesh, awkward, tmp_path):
    for base in ("bfloat16", "float32"):
        keys = awkward("gpt-oss") | LORA | {"train.dtype": "bfloat16", "lora.base": base, "train.micro_batch": 4}
        truemesh("train", "--out", tmp_path / base, keys=keys)
    assert metrics(tmp_path / "bfloat16") == metrics(tmp_path / "float32")


@pytest.mark.parametrize("layout", ["pp=2,dp_shard=2", "dp_shard=2,tp=2,train.weights=graph,train.hold_weights=false"])
def test_a_narrow_base_is_the_same_on_every_mesh(awkward, layout):
    keys = awkward() | LORA | {"lora.base": "bfloat16", "train.micro_batch": 2}
    assert_same(trace(keys | mesh_keys(layout)), trace(keys), 1e-9)


def test_frozen_weights_reach_the_export_with_all_their_bits(truemesh, awkward, tmp_path):
    keys = awkward() | {"train.dtype": "bfloat16", "model.freeze": ["*embed*", "*mlp*"], "out": str(tmp_path / "run")}
    truemesh("train", keys=keys | {"train.steps": 1, "mesh.tp": 2, "checkpoint.background": True})
    truemesh("train", keys=keys | {"train.steps": 2})
    truemesh("export", tmp_path / "run", tmp_path / "export")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (keys["model.name"], tmp_path / "export"))
    for name, tensor in before.items():
        assert after[name].dtype == torch.float32
        assert torch.equal(tensor, after[name]) == ("embed" in name or "mlp" in name), name


def test_a_base_without_a_rank_is_refused(truemesh, awkward, tmp_path):
    assert "Set lora.rank" in truemesh("train", keys=awkward() | {"lora.base": "bfloat16"}, status=2).err


PEAK = """
import resource, sys
from truemesh.cli.main import main
assert main(sys.argv[1:]) == 0
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_frozen_parameter_costs_under_two_and_a_half_bytes(tmp_path):
    """The whole command's peak, loading and saving included, less that of the same command on a tiny model."""
    data, peaks = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": list(range(40))}] * 4), []
    for preset in ("qwen3-tiny", "qwen3-0.6b"):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(PRESETS[preset])))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(tmp_path / preset)
        frozen = model.num_parameters()
        del model
        keys = {"model.name": str(tmp_path / preset), "data.train": [str(data)], "data.seq_len": 32, "lora.rank": 4}
        keys |= {"train.dtype": "bfloat16", "train.device": "cpu", "train.steps": 2, "train.batch": 1}
        command = [sys.executable, "-c", PEAK, "train", "--out", tmp_path / f"{preset}-run", *flags(keys)]
        # Through a shell that forks, since a child starts with its parent's peak.
        done = subprocess.run(["sh", "-c", '"$@"; true', "sh", *command], stdout=subprocess.PIPE)
        peaks.append(int(done.stdout.split()[-1]))
    measured, planned = (peaks[1] - peaks[0]) / frozen, estimate(keys).memory / frozen
    print(f"{frozen:,} frozen parameters: {measured:.2f} bytes each, and {planned:.2f} by plan")
    assert measured < 2.5
    assert planned == pytest.approx(measured, rel=0.1)
