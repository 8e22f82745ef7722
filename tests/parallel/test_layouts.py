"""Every layout gives the single-device result, parameter by parameter."""

import itertools

import pytest
import torch

from tests.fixtures import MOE, mesh_keys, with_slow
from tests.tracing import assert_same, trace
from truemesh.spmd import direct

MESHES = [
    "dp_shard=2",
    "dp_replicate=2",
    "dp_shard=4",
    "dp_replicate=2,dp_shard=2",
    "dp_replicate=4",
    "tp=2",
    "tp=2,sequence_parallel=false",
    "tp=4",
    "dp_shard=2,tp=2",
]
MOE_MESHES = [
    "dp_shard=2",
    "dp_shard=4,ep=2",
    "dp_replicate=2,dp_shard=2,ep=2",
    "tp=2",
    "dp_shard=2,tp=2,ep=2",
    "dp_shard=2,tp=2,ep=4",
]
COMPILED = "train.compile=blocks,train.compiler=aot_eager"
QUICK = [
    *zip(itertools.cycle(["llama", "qwen3"]), MESHES),
    ("nine-heads", "tp=2"),
    ("nine-heads", "tp=4,sequence_parallel=false"),
    ("one-kv-head", "tp=3"),
    ("llama", "train.recompute=full"),
    ("llama", "dp_shard=2,tp=2,train.recompute=selective"),
    ("qwen3", "dp_shard=2,tp=2,sequence_parallel=false,train.recompute=full"),
    ("llama", "dp_replicate=2,dp_shard=2,train.weights=graph,train.hold_weights=false"),
    ("qwen3", "dp_shard=4,tp=2,train.weights=graph,train.recompute=selective"),
    ("qwen3", "dp_replicate=2,dp_shard=2,tp=2"),
    ("llama", "dp_shard=2,tp=2,train.compile=blocks,train.compiler=aot_eager,train.recompute=selective"),
    *(
        (model, f"{mesh},train.recompute={recompute}")
        for model, mesh, recompute in zip(
            MOE * 2, MOE_MESHES, ["selective", "full", "none", "full", "none", "selective"], strict=True
        )
    ),
    ("gpt-oss", "tp=4,ep=2,sequence_parallel=false"),
    ("deepseek-plain", "dp_shard=2,tp=3,ep=2,train.weights=graph"),
    ("qwen3-moe-plain", "dp_shard=4,ep=4"),
    ("qwen3.5", "dp_shard=2,tp=2,sequence_parallel=false,train.kernels=reference"),
    ("qwen3.5-vision", "dp_replicate=2,dp_shard=2,train.recompute=full"),
    ("qwen3.5-vision", "tp=4"),
    ("qwen3.5-moe-vision", "dp_shard=2,tp=2,ep=4,train.recompute=selective"),
]
SLOW = [
    ("deepseek", f"dp_shard=4,ep=2,train.recompute=full,{COMPILED}"),
    ("nine-heads", f"dp_shard=2,tp=2,train.weights=graph,train.hold_weights=false,{COMPILED}"),
    *itertools.product(["llama", "qwen3"], MESHES),
    ("qwen3.5-moe-vision", f"dp_shard=2,tp=2,train.weights=graph,{COMPILED}"),
    ("gpt-oss", f"dp_shard=2,tp=2,ep=4,train.weights=graph,train.recompute=selective,{COMPILED}"),
    *(
        (model, f"{mesh},train.kernels={kernels}")
        for kernels in ("torch", "reference")
        for model, mesh in [
            *itertools.product(["qwen3.5-vision"], MESHES),
            *itertools.product(["qwen3.5-moe-vision"], [*MOE_MESHES, "tp=4,ep=2,sequence_parallel=false"]),
        ]
    ),
    ("qwen3.5-moe-vision", "dp_shard=2,tp=2,ep=4,train.compile=blocks,train.recompute=selective"),
    *(
        (model, f"{mesh},train.recompute={recompute},train.weights={weights}")
        for model, mesh, recompute, weights in itertools.product(
            MOE, MOE_MESHES, ["none", "selective", "full"], ["fsdp2", "graph"]
        )
    ),
    *itertools.product(
        [*MOE, "qwen3-moe-plain", "deepseek-plain"],
        ["dp_replicate=2,dp_shard=4,ep=2", "dp_shard=4,tp=2,ep=4", "tp=2,ep=2,sequence_parallel=false", "tp=3"],
    ),
    ("deepseek", "dp_shard=2,tp=2,ep=4,train.compile=blocks,train.recompute=selective"),
    ("gpt-oss", "dp_shard=2,train.compile=blocks"),
    *(
        (model, f"{mesh},train.recompute={recompute},train.weights={weights}")
        for model, mesh, (recompute, weights) in itertools.product(
            ["llama", "nine-heads"], MESHES, [("full", "fsdp2"), ("selective", "graph")]
        )
    ),
    ("llama", "dp_shard=2,train.compile=blocks"),
    ("nine-heads", "dp_shard=2,tp=2,train.compile=blocks,train.recompute=selective"),
    ("qwen3", "tp=2,sequence_parallel=false,train.compile=blocks,train.recompute=full"),
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("model", "layout"), with_slow(QUICK, SLOW))
def test_layout_matches_one_device(awkward, one_device, model, layout):
    assert_same(trace(awkward(model) | mesh_keys(layout)), one_device(model), 1e-9)


def _as_a_large_model_runs():
    direct._SMALLEST_BYTES = 0


@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [("llama", "dp_shard=2,tp=2,train.recompute=selective")],
        [
            ("qwen3", "dp_replicate=2,dp_shard=4"),
            ("deepseek", "dp_shard=4,ep=2,train.weights=graph,train.hold_weights=false"),
            ("qwen3.5-moe-vision", "pp=2,cp=2,tp=2,ep=2,schedule=zero_bubble"),
        ],
    ),
)
def test_direct_messages_match_one_device(awkward, one_device, model, layout):
    assert_same(trace(awkward(model) | mesh_keys(layout), _as_a_large_model_runs), one_device(model), 1e-9)


def test_several_rows_in_a_pass_match_one_device(awkward, one_device):
    keys = awkward("qwen3") | mesh_keys("dp_shard=2,tp=2") | {"train.micro_batch": 2}
    assert_same(trace(keys), one_device("qwen3"), 1e-9)


def test_the_fixture_is_awkward(one_device, awkward):
    record = one_device("llama")
    assert all(record[f"{step}/grad_norm"] > awkward()["optim.clip"] for step in (1, 2, 3))
    assert len({int(record[f"{step}/tokens"]) for step in (1, 2, 3)}) > 1
    assert all(tensor.std() > 0.05 for name, tensor in record.items() if name.startswith("initial/"))


@pytest.mark.parametrize("layout", ["dp_shard=2,tp=3", "dp_replicate=2,dp_shard=2,train.weights=graph"])
def test_initial_weights_have_the_same_bits_on_every_mesh(awkward, layout):
    keys = awkward() | {"model.name": "qwen3-tiny", "train.steps": 1, "train.dtype": "float32"}

    def initial(more):
        return {name: tensor for name, tensor in trace(keys | more).items() if name.startswith("initial/")}

    assert_same(initial(mesh_keys(layout)), initial({}), 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weight_engines_give_the_same_bits(awkward, dtype):
    """Sums over two ranks do not depend on their order."""
    keys = awkward("qwen3") | mesh_keys("dp_shard=2,tp=2") | {"train.dtype": dtype, "train.micro_batch": 4}
    assert_same(trace(keys | {"train.weights": "graph"}), trace(keys), 0)


@pytest.mark.parametrize("layout", ["", "dp_shard=2,tp=2"])
def test_bfloat16_keeps_float32_weights_and_sums(awkward, one_device, layout):
    record, exact = trace(awkward() | mesh_keys(layout) | {"train.dtype": "bfloat16"}), one_device("llama")
    assert 1e-6 < abs(record["1/loss"] - exact["1/loss"]) < 2e-2
    for name in (name for name in exact if name.startswith("1/grad/")):
        grad = record[name]
        assert grad.dtype == record[name.replace("grad", "weight", 1)].dtype == torch.float32
        assert (grad - exact[name]).norm() < 0.1 * exact[name].norm(), name


def test_bfloat16_gradients_are_accumulated_in_float32(awkward):
    grad = trace(awkward() | {"train.dtype": "bfloat16", "optim.clip": 0.0})["1/grad/model.layers.0.mlp.up_proj.weight"]
    assert (grad != grad.bfloat16().float()).float().mean() > 0.5  # a bfloat16 sum would give none
