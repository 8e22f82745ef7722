"""Small runs of every family in bfloat16 on a GPU, and how far they may be from float32 on a CPU."""

import json
import random
from functools import partial

import pytest
import torch
from PIL import Image

from tests.check.faults import planting
from tests.fixtures import mesh_keys, write_jsonl
from tests.tracing import trace
from truemesh.devices import nvidia_generation
from truemesh.kernels import attention, delta_fla, grouped
from truemesh.layers import Router
from truemesh.layers.linear import Linear
from truemesh.layers.parameter import uniform
from truemesh.layers.stacked import ADAPTER, StackedExperts
from truemesh.models.registry import PRESETS
from truemesh.models.source import find_model
from truemesh.spmd import R, S, redistribute
from truemesh.spmd.mesh import TOKENS

# With the kernels that each gets on an H100, for packed rows.
FAMILIES = {
    "llama": {"flash"},
    "qwen3": {"flash"},
    "qwen3-moe": {"flash", "grouped_mm"},
    "deepseek-v3": {"flash", "grouped_mm"},
    "gpt-oss": {"flash", "grouped_mm"},
    "qwen3.5": {"flash", "fla"},
    "qwen3.5-moe": {"flash", "fla", "grouped_mm"},
}
# The same of those that only the slow tests run.
VARIANTS = {
    **{family: {"flash"} for family in ("qwen2", "mistral", "phi3", "olmo3", "granite", "smollm3", "gemma3")},
    "qwen3-vl": {"flash"},
    "qwen3-vl-moe": {"flash", "grouped_mm"},
    "nemotron-h": {"flash", "fla", "grouped_mm"},
    "gemma4": {"flash"},
    "gemma4-moe": {"flash", "grouped_mm"},
    "mixtral": {"flash", "grouped_mm"},
    "glm4-moe": {"flash", "grouped_mm"},
    "qwen3-next": {"flash", "fla", "grouped_mm"},
}
_VALUE_HEADS_OF_A_KEY = 2
# bfloat16 keeps 8 bits, so a rounding is off by 2**-8 at most, and by 0.42 of that in the mean square. A gradient has
# been through about 25 in each of four blocks, forward and back. Such errors add in quadrature, to 1.6%.
ROUNDING = 2**-8
TOLERANCE = 2 * 0.42 * ROUNDING * (25 * 4) ** 0.5


def keys_of(family, folder, options=""):
    """Two passes a step. Each row packs a few documents, and ends in padding."""
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(256), k=draw.randint(2, 150))} for _ in range(24)]
    if "vision_config" in PRESETS[f"{family}-tiny"]:
        token = find_model(f"{family}-tiny", "").config["image_token_id"]
        Image.frombytes("RGB", (32, 48), draw.randbytes(32 * 48 * 3)).save(folder / "image.png")
        rows[::3] = [{"input_ids": [1, *[token] * 24, *row["input_ids"]], "images": ["image.png"]} for row in rows[::3]]
    keys = {"model.name": f"{family}-tiny", "data.train": [str(write_jsonl(folder / "rows.jsonl", rows))]}
    keys |= {"data.seq_len": 192, "train.steps": 1, "train.batch": 4, "train.micro_batch": 2, "optim.clip": 0.0}
    keys |= {"train.device": "cuda", "train.compile": "none", "report.tensorboard": False, "report.picture": False}
    if family.startswith("gemma"):
        keys |= {"model.name": str(_shallow_gemma(folder / "model", family)), "model.tokenizer": "bytes"}
    return keys | {"train.check": False} | mesh_keys(options)


def _shallow_gemma(folder, family):
    """Its norms bring each branch's error to full size. With four blocks, transformers' own bfloat16 is off by 4%."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    if family == "gemma4":
        layers |= {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PRESETS[f"{family}-tiny"] | layers))
    return folder


def compare_with_float32(keys, folder, record_property):
    """The loss and every gradient of a step. Returns the kernels that the run chose."""
    has_ranks = any(key.startswith("mesh.") for key in keys)
    plain = {key: value for key, value in keys.items() if not key.startswith("mesh.")}
    plain |= {"train.device": "cpu", "train.dtype": "float32", "train.compile": "none", "train.recompute": "none"}
    right = trace(plain, _make_comparable)
    with pytest.MonkeyPatch.context() as patch:
        got = trace(keys, partial(_prepare, folder / "kernels", None if has_ranks else patch))
    assert got["1/loss"] == pytest.approx(right["1/loss"], rel=ROUNDING / 8)  # a mean of 700 roundings
    errors = {
        name: ((got[name] - right[name]).norm() / _scale(right, name)).item() for name in right if "/grad/" in name
    }
    has_tower = any(".visual." in name for name in right)
    assert any(".visual." in name for name in errors) == (has_tower and "lora.rank" not in keys), "no row has an image"
    worst = max(errors, key=errors.get)
    record_property("largest error", f"{errors[worst]:.1%} in {worst.rpartition('/')[2]}")
    assert all(error < TOLERANCE for error in errors.values()), f"{worst} is off by {errors[worst]:.1%}"
    return set((folder / "kernels").read_text().split())


def _scale(right, name):
    """The gradient of a delta-net or Mamba head's rate is one sum over the tokens, which may all but cancel.

    Its error goes with the size of its terms. Each column of `in_proj_a` sums those, times an input of about 1.
    And it is one draw, where a matrix's is the mean of many, so it gets four standard deviations and not two.
    """
    layer, _, leaf = name.rpartition(".")
    if leaf not in ("A_log", "dt_bias"):
        return right[name].norm()
    like = right.get(f"{layer}.in_proj.dt.weight", right.get(f"{layer}.in_proj_a.weight"))
    if like is None:  # each key head's rows are its b and then its a
        like = right[f"{layer}.in_proj_ba.weight"].unflatten(0, (-1, 2, _VALUE_HEADS_OF_A_KEY))[:, 1].flatten(0, 1)
    return 2 * max(right[name].norm(), like.norm() / like.shape[1] ** 0.5)


def _make_comparable():
    # Not through `wrap`: the compiler must read these, and a model without experts or adapters never calls them.
    planting.patch.setattr(Router, "forward", _route_by_token)
    planting.patch.setattr(Linear, "add_adapter", _add_nonzero_adapter)
    planting.patch.setattr(StackedExperts, "add_adapter", _add_nonzero_stack_adapter)


def _route_by_token(router, x, batch, real=Router.forward):
    """Rounding would send a few tokens to other experts, and that would hide any error below 30%."""
    token = redistribute(batch.tokens, router.mesh.tp, R, S(TOKENS))[..., None] % 100 + 1
    scores = (token * torch.arange(1, router.experts + 1, device=x.device) % 101).float().sqrt()
    return real(_ChoosingBy(router, scores), x, batch)


class _ChoosingBy:
    """Stands in for a router through one forward, since a compiled block may not write to the router itself."""

    def __init__(self, router, scores):
        self.router, self.scores = router, scores

    def __getattr__(self, name):
        return getattr(self.router, name)

    def _choose(self, scores):
        return self.router._choose(self.scores)


def _add_nonzero_adapter(layer, *settings, real=Linear.add_adapter):
    """Or its first factor would have no gradient."""
    real(layer, *settings)
    planting.redeclare(layer, "lora_B", init=uniform(0.02))


def _add_nonzero_stack_adapter(layer, stack, *settings, real=StackedExperts.add_adapter):
    real(layer, stack, *settings)
    planting.redeclare(getattr(layer, stack + ADAPTER), "lora_B", init=uniform(0.02))


def _prepare(path, patch):
    _make_comparable()

    def noting(owner, name, describe):
        choose = getattr(owner, name)

        def chosen(*arguments):
            choice = choose(*arguments)
            with path.open("a") as file:
                print(describe(choice), file=file)
            return choice

        (patch.setattr if patch else setattr)(owner, name, chosen)

    noting(attention, "kernel_for", lambda kernel: kernel.__name__.rpartition(".")[2])
    noting(grouped, "_is_fused", lambda is_fused: "grouped_mm" if is_fused else "loop")
    noting(delta_fla, "takes", lambda takes: "fla" if takes else "chunks")


def relative_error(got, right):
    return (got.cpu().double() - right.cpu().double()).norm() / right.cpu().double().norm()


def expected_kernels(family, gpu):
    has_grouped_mm = nvidia_generation(gpu) in (9, 10)
    return {
        "loop" if kernel == "grouped_mm" and not has_grouped_mm else kernel for kernel in (FAMILIES | VARIANTS)[family]
    }


def with_whole_rows(keys, folder):
    rows = [{"input_ids": random.Random(seed).choices(range(256), k=128)} for seed in range(12)]
    return keys | {"data.train": [str(write_jsonl(folder / "whole.jsonl", rows))], "data.seq_len": 128}
