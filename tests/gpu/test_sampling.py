"""Sampling in bfloat16 on a GPU, beside the training forward there and float32 on a CPU."""

import json
from functools import partial

import pytest
import torch

from tests.api.engines import engine_on
from tests.fixtures import mesh_keys
from tests.gpu.runs import FAMILIES, ROUNDING, VARIANTS, _make_comparable
from tests.sampling.samples import PROMPTS, as_rows, documents_of, logprobs_of, on_ranks
from truemesh import devices
from truemesh.kernels.grouped import has_fused_kernel
from truemesh.layers import cache
from truemesh.models.registry import PRESETS
from truemesh.sampling import Sampling, sample, setting

CASES = [
    *((family, "") for family in ("gpt-oss", "deepseek-v3", "qwen3.5", "nemotron-h")),
    ("qwen3", "cp=2,train.compile=blocks"),
]
SLOW = [*((family, "") for family in FAMILIES | VARIANTS), ("qwen3-moe", "tp=2,ep=2"), ("llama", "pp=2")]
SLOW += [("llama", "lora.rank=2")]


def _ending_often(worker):
    _make_comparable()
    return sample(worker.engine, documents_of(PROMPTS), 2, Sampling(6, 0.9, 0.9, 0, ends=range(40)))


@pytest.mark.parametrize(
    ("family", "layout"), [*CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW if case not in CASES)]
)
def test_log_probabilities(is_simulated, record_property, family, layout):
    _make_comparable()
    keys = {"train.device": "cuda", "train.dtype": "bfloat16", "train.compile": "none"}
    keys |= {"train.compiler": "aot_eager" if is_simulated else "inductor"} | mesh_keys(layout)
    with engine_on(f"{family}-tiny", **keys) as engine:
        found = on_ranks(engine, _ending_often)[0]
        in_training = torch.cat(engine.logprobs(as_rows(PROMPTS, found), temperature=0.9))
    with engine_on(f"{family}-tiny", **{"train.dtype": "float32", "lora.rank": keys.get("lora.rank", 0)}) as engine:
        right = torch.cat(engine.logprobs(as_rows(PROMPTS, found), temperature=0.9))
    got = torch.cat(logprobs_of(found))
    assert (got.device.type, got.dtype) == ("cpu", torch.float32)
    record_property("from training", f"{(got - in_training).abs().max():.1e}")
    for other in (in_training, right):
        assert (got - other).norm() < ROUNDING * right.norm()


def _with_and_without_graphs(plain_stretch, worker):
    """Long enough for a second stretch, with fewer sequences, whose keys have outgrown their first room."""
    run = partial(sample, worker.engine, documents_of(PROMPTS), 2, Sampling(14, 0.9, 1.0, 0, ends=range(12)))
    recordings, record = [], devices.recorded
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_FIRST_ROOM", 4)
        patch.setattr(setting, "_GPU_STRETCH", 4)
        patch.setattr(devices, "recorded", lambda work: recordings.append(work) or record(work))
        replayed = run()
        patch.setattr(setting, "_GPU_STRETCH", plain_stretch)
        patch.setattr(devices, "recorded", lambda work: work)
        return replayed, run(), len(recordings)


REPLAYED = [("gemma4", ""), ("qwen3.5-text", "dp_shard=2")]
REPLAYED_SLOW = [(family, "") for family, kernels in (FAMILIES | VARIANTS).items() if "grouped_mm" not in kernels]
REPLAYED_SLOW += [("llama", "cp=2,train.weights=graph"), ("llama", "lora.rank=2,lora.base=nf4")]


@pytest.mark.parametrize(
    ("family", "layout"),
    [*REPLAYED, *(pytest.param(*case, marks=pytest.mark.slow) for case in REPLAYED_SLOW if case not in REPLAYED)],
)
def test_replayed_steps_give_the_same_samples(tmp_path, family, layout):
    config = json.loads(json.dumps(PRESETS[f"{family}-tiny"]).replace('"sliding_window": 64', '"sliding_window": 6'))
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = {"train.device": "cuda", "train.dtype": "float64", "train.compile": "none", "model.tokenizer": "bytes"}
    with engine_on(str(tmp_path), **keys | mesh_keys(layout)) as engine:
        replayed, plain, recordings = on_ranks(engine, partial(_with_and_without_graphs, 1))[0]
    assert recordings >= 3
    assert len({len(each.ids) for group in plain for each in group}) > 2
    assert [each.ids for group in replayed for each in group] == [each.ids for group in plain for each in group]
    torch.testing.assert_close(logprobs_of(replayed), logprobs_of(plain), rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name, kernels in (FAMILIES | VARIANTS).items() if "grouped_mm" in kernels])
def test_replayed_experts_give_the_same_samples(gpu, family):
    keys = {"train.device": "cuda", "train.dtype": "bfloat16", "train.compile": "none"}
    with engine_on(f"{family}-tiny", **keys) as engine:
        # In the same stretches, so that bfloat16 rounds alike.
        replayed, launched, recordings = on_ranks(engine, partial(_with_and_without_graphs, 4))[0]
    assert (recordings >= 3) == has_fused_kernel(gpu, torch.bfloat16)
    assert [each.ids for group in replayed for each in group] == [each.ids for group in launched for each in group]
    torch.testing.assert_close(logprobs_of(replayed), logprobs_of(launched), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("keys", "for_weights", "cause"),
    [({"train.kernels": "torch"}, 1 / 4, "train.kernels"), ({"train.dtype": "float32"}, 0, "the weights take over")],
)
def test_sampling_without_graphs_says_why(monkeypatch, untried, capfd, keys, for_weights, cause):
    monkeypatch.setattr(setting, "FOR_WEIGHTS", for_weights)
    with engine_on("llama-tiny", **{"train.device": "cuda", "train.compile": "none"} | keys) as engine:
        engine.sample(PROMPTS, 1, 2)
    assert cause in " ".join(capfd.readouterr().err.split()).partition("not from a CUDA graph")[2]
