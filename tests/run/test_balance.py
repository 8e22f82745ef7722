"""Balancing, held to transformers' own routers and formula."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.gpt_oss.modeling_gpt_oss import load_balancing_loss_func

from tests import fixtures
from tests.fixtures import mesh_keys, opened
from tests.models.test_transformers import as_in_transformers, summed_loss
from tests.tracing import assert_same, trace
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve

ONE_A_ROW = {"data.pack": False, "data.shuffle": False, "train.steps": 1, "optim.clip": 0.0, "train.dtype": "float32"}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def watch_routers(model):
    """Each call's logits and choices, by router."""
    seen = {}
    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            module.register_forward_hook(lambda _, args, out, n=name: seen.setdefault(n, []).append((out[0], out[2])))
    return seen


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_auxiliary_loss_is_a_mean_over_unpadded_rows_and_layers(awkward, name):
    ours, model = trace(awkward(name) | ONE_A_ROW), opened(awkward(name)["model.name"])
    seen = watch_routers(model)
    total, count = summed_loss(model, fixtures.documents(8))
    terms = [load_balancing_loss_func((logits,), 12, 3) for calls in seen.values() for logits, _ in calls]
    aux_loss = torch.stack(terms).mean()
    (total / count + 0.1 * aux_loss).backward()
    assert (ours["1/loss"], ours["1/aux_loss"]) == pytest.approx((total.item() / count, aux_loss.item()), abs=1e-5)
    for key, parameter in model.named_parameters():
        grad = as_in_transformers(ours, f"1/grad/{key}", model.config.model_type)
        torch.testing.assert_close(grad, parameter.grad, rtol=1e-4, atol=1e-6)


def test_the_bias_moves_once_by_the_whole_steps_counts(awkward):
    ours, model = trace(awkward("deepseek") | ONE_A_ROW), opened(awkward("deepseek")["model.name"])
    seen = watch_routers(model)
    summed_loss(model, fixtures.documents(8))
    loads = []
    for name, calls in seen.items():
        counts = torch.cat([choices.flatten() for _, choices in calls]).bincount(minlength=12).double()
        expected = model.get_submodule(name).e_score_correction_bias + 0.02 * (counts.mean() - counts).sign().float()
        torch.testing.assert_close(ours[f"1/buffer/{name}.e_score_correction_bias"], expected)
        loads += (counts / counts.mean()).tolist()
    assert (ours["1/expert_load_min"], ours["1/expert_load_max"]) == pytest.approx((min(loads), max(loads)))
    assert ours["1/experts_idle"] == pytest.approx(loads.count(0) / 24)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3-moe-tiny", (0.001, 0)),
        ("gpt-oss-tiny", (0.001, 0)),
        ("deepseek-v3-tiny", (0, 0.001)),
        ("llama-tiny", (0, 0)),
    ],
)
def test_each_family_has_its_own_default(name, expected):
    moe = resolve(read_recipe(None, {"model.name": name}))[0].moe
    assert (moe.aux_loss, moe.bias_rate) == expected


@pytest.mark.parametrize(
    "layout",
    [
        "dp_shard=4,ep=2",
        pytest.param(
            "dp_shard=2,tp=2,ep=4,train.recompute=full,train.compile=blocks,train.compiler=aot_eager",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranks_whose_experts_get_no_token_change_nothing(awkward, tmp_path, layout):
    folder = shutil.copytree(awkward("deepseek")["model.name"], tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[BIAS][5:] = -10
    save_file(tensors, folder / "model.safetensors")
    keys = awkward("deepseek") | {"model.name": str(folder)}
    expected = trace(keys)
    assert not expected["3/grad/model.layers.1.mlp.experts.down_proj"][5:].any()
    assert_same(trace(keys | mesh_keys(layout)), expected, 1e-9)


def test_experts_have_a_parameter_group_of_their_own(awkward):
    groups = [{"match": "*.experts.*", "lr": 0.0}, {"match": "*.router.*", "lr": 1e-3, "weight_decay": 0.0}]
    frozen = trace(awkward("gpt-oss") | {"optim.groups": groups})
    assert {
        name.rpartition("mlp.")[2]
        for name in frozen
        if name.startswith("initial/") and torch.equal(frozen[name], frozen[name.replace("initial", "3/weight")])
    } == {f"experts.{name}{kind}" for name in ("gate_up_proj", "down_proj") for kind in ("", "_bias")}
    keys = awkward("gpt-oss") | {"optim.groups": [groups[0] | {"lr": 3e-2, "weight_decay": 0.5}, groups[1]]}
    assert_same(trace(keys | mesh_keys("dp_shard=4,tp=2,ep=4")), trace(keys), 1e-9)


def test_the_bias_survives_a_resume_on_another_mesh_and_an_export(truemesh, awkward, tmp_path):
    keys = awkward("deepseek") | {"optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "run", keys=keys | mesh_keys("dp_shard=4,ep=2") | {"train.steps": 2})
    truemesh("train", "--out", tmp_path / "run", keys=keys | mesh_keys("tp=3,ep=3"))
    truemesh("export", tmp_path / "run", tmp_path / "export", "--dtype", "bfloat16")
    expected, exported = trace(keys), load_file(tmp_path / "export" / "model.safetensors")[BIAS]
    assert torch.equal(exported, expected[f"3/buffer/{BIAS}"].float())
    last = fixtures.metrics(tmp_path / "run")[-1]
    for key in ("loss", "aux_loss", "expert_load_max"):
        assert last[key] == pytest.approx(expected[f"3/{key}"].item(), abs=1e-9)


def test_a_bias_that_transformers_lacks_is_exported_with_a_warning(truemesh, awkward, tmp_path):
    keys = awkward("gpt-oss") | {"data.validation": awkward()["data.train"], "moe.bias_rate": 0.2}
    assert "route without it" in truemesh("train", "--out", tmp_path / "run", keys=keys).err
    assert "route without it" in truemesh("export", tmp_path / "run", tmp_path / "export").err
    trained = json.loads(truemesh("eval", "--json", "--out", tmp_path / "run", keys=keys).out)
    keys["model.name"] = str(tmp_path / "export")
    assert json.loads(truemesh("eval", "--json", "--out", tmp_path / "none", keys=keys).out)["loss"] == trained["loss"]


@pytest.mark.parametrize(
    ("model", "layout", "advice"),
    [
        ("deepseek", "dp_shard=8,ep=8", "would work: 1, 2, 4."),
        ("deepseek", "dp_replicate=4,tp=2,ep=4", "would work: 1, 2."),
        ("llama", "dp_shard=2,ep=2", "has no experts"),
    ],
)
def test_an_ep_that_does_not_fit_is_refused(truemesh, awkward, tmp_path, model, layout, advice):
    assert advice in truemesh("train", "--out", tmp_path, keys=awkward(model) | mesh_keys(layout), status=2).err


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["qwen3-moe-tiny", "deepseek-v3-tiny", "gpt-oss-tiny"])
def test_a_small_moe_learns_text_and_keeps_its_experts_in_use(truemesh, tmp_path, name):
    keys = {"model.name": name, "data.seq_len": 128, "train.steps": 300, "train.batch": 16, "optim.lr": 3e-3}
    truemesh("train", "--out", tmp_path, keys=keys | mesh_keys("dp_shard=2,ep=2"))
    first, *_, last = fixtures.metrics(tmp_path)
    assert last["loss"] < 0.45 * first["loss"]
    assert last["experts_idle"] < 0.1
