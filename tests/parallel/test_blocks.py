import re
from datetime import timedelta

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.profiler import ProfilerActivity, profile

from tests.check.faults import recomputing
from tests.fixtures import build_model
from tests.tracing import assert_same, trace
from truemesh._torch import compiler_settings
from truemesh.batch import Batch
from truemesh.engine import RankEngine
from truemesh.launch.local import launch
from truemesh.layers import Experts, GatedMLP, MoE, Router, normal
from truemesh.models.config import read_config
from truemesh.models.registry import PRESETS
from truemesh.parallel import blocks
from truemesh.parallel.options import Options
from truemesh.spmd import Mesh


def bytes_kept_for_backward(recompute):
    model = build_model(read_config(PRESETS["llama-tiny"], "preset"), Mesh())
    RankEngine(model, Mesh(), Options(recompute=recompute))
    positions = torch.arange(256)[None]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        loss = model(Batch(positions, positions, positions, positions))
    assert loss.requires_grad
    return sum(event.self_cpu_memory_usage for event in recorded.key_averages())


def test_recomputation_saves_memory():
    none, selective, full = map(bytes_kept_for_backward, ("none", "selective", "full"))
    assert full < 0.2 * none
    assert full < selective < 0.7 * none


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputation_keeps_the_choice_of_experts(awkward, one_device, monkeypatch, recompute):
    """The second time, the scores are as if a GPU had rounded them very differently."""
    choose = Router._choose
    monkeypatch.setattr(Router, "_choose", lambda router, x: choose(router, x * (-1 if recomputing() else 1)))
    keys = awkward("deepseek") | {"train.micro_batch": 8, "train.recompute": recompute}
    assert_same(trace(keys), one_device("deepseek"), 1e-9)


@pytest.mark.parametrize("weights", ["fsdp2", "graph"])
def test_equal_blocks_compile_once_whatever_the_documents(truemesh, awkward, tmp_path, weights):
    keys = {"mesh.dp_shard": 2, "train.compile": "blocks", "train.compiler": "aot_eager", "train.weights": weights}
    keys["model.name"] = "llama-tiny"
    # One for its four blocks, and one for the final norm.
    assert '"graphs": 2,' in truemesh("train", "--json", "--out", tmp_path, keys=awkward() | keys).out


def _calls_of_a_compiled_moe():
    mesh, init = Mesh.connect(dp_shard=2, ep=2), normal(1.0)
    router, experts = Router(mesh, 8, experts=6, top_k=2, init=init), Experts(mesh, 8, experts=6, hidden=8, init=init)
    moe = MoE(mesh, router, experts, GatedMLP(mesh, 8, 8, init)).to_empty(device="cpu")
    for tensor in moe.state_dict().values():
        tensor.normal_()
    compiled, batch = blocks._compiled(moe.forward, moe, "inductor"), Batch(*[torch.arange(9)[None]] * 4)
    with compiler_settings():
        _, (code, *_) = run_and_get_code(compiled, torch.randn(1, 9, 8), batch)
    return " ".join(re.findall(r"\.(all_to_all_single|wait_tensor|mm)(?:\.default)?\(", code))


class _EndingInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (2 * x).add_(1)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_a_compiled_function_that_ends_in_place_has_a_gradient():
    """On torch 2.11, left to itself, it has none."""
    x = torch.ones(2, requires_grad=True)
    blocks._compiled(lambda x: _EndingInPlace.apply(x), torch.nn.Module(), "aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.slow
def test_inductor_runs_the_shared_experts_while_the_rows_travel():
    assert "all_to_all_single mm" in launch(_calls_of_a_compiled_moe, 2, "cpu", timedelta(minutes=3))
