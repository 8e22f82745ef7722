"""The names that a program imports, and how it may call them."""

import inspect
import pkgutil
from inspect import Parameter

import pytest
import torch

from tests.promises.release import RELEASE, assert_kept
from truemesh.layers import Balancing
from truemesh.spmd import R

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@pytest.mark.parametrize("module", ["truemesh.spmd", "truemesh.layers"])
def test_exports(module):
    assert_kept("exports", module, set(pkgutil.resolve_name(module).__all__))


@pytest.mark.parametrize(("name", "arguments"), RELEASE["arguments"].items(), ids=list(RELEASE["arguments"]))
def test_arguments(name, arguments):
    """`arguments` is null for what is not called, and has `...` for a default that is not a simple value."""
    found = pkgutil.resolve_name(name)
    if arguments is None:
        return
    before = inspect.signature(eval(f"lambda {arguments}: None", {"R": R, "Balancing": Balancing})).parameters
    now = inspect.signature(found).parameters

    assert [key for key in now if key in before] == list(before)
    for place, (key, old) in enumerate(before.items()):
        assert now[key].kind == old.kind, key
        if old.kind in POSITIONAL:
            assert list(now).index(key) == place, f"{key} has moved"
        if old.default is ...:
            assert now[key].default is not Parameter.empty, f"{key} has lost its default"
        elif old.default is not Parameter.empty:
            assert now[key].default == old.default, f"the default of {key} has changed"
    for key in now.keys() - before.keys():
        assert now[key].default is not Parameter.empty or now[key].kind in VARIADIC, f"{key} is new, and required"


def test_longer_paths_give_the_same_classes():
    from truemesh import layers
    from truemesh.layers.model import Model
    from truemesh.layers.moe import MoE

    assert (Model, MoE) == (layers.Model, layers.MoE)


def test_attributes_of_a_mesh():
    from truemesh.spmd import Axis, I, Mesh, S

    mesh = Mesh(pp=2, dp_replicate=3, dp_shard=4, cp=2, tp=2, ep=8, rank=77)
    names = ["pp", "dp_replicate", "dp_shard", "cp", "tp", "ep", "dp", "dp_cp", "shard", "expert_shard", "expert_tp"]
    axes = [getattr(mesh, name) for name in names]
    assert all(isinstance(axis, Axis) for axis in axes)
    assert_kept("values", "axes", {axis.name: f"{axis.rank} of {axis.size}" for axis in axes})
    assert (mesh.stream, Mesh(sequence_parallel=False).stream) == (S(1), I)
    assert Mesh.connect().device == torch.device("cpu")


def test_attributes_of_layers():
    from truemesh.layers import Batch, Contract, Layer, Model
    from truemesh.spmd import I, Mesh, plan_route

    mesh = Mesh()
    layer = Layer(mesh)
    assert (layer.mesh, layer.contract, layer.flops_per_token(8)) == (mesh, None, 0)
    assert (Contract(R, I).takes, Contract(R, I).returns) == (R, I)
    assert Model({"only": layer}, 5).uses_weights_once is False
    batch = Batch(*torch.arange(4))
    assert [batch.tokens, batch.targets, batch.positions, batch.places] == [0, 1, 2, 3]
    assert plan_route(torch.tensor([[0, 2], [2, 1]]), 4, mesh.ep).sizes.tolist() == [1, 1, 2, 0]


def test_the_checker_as_a_library():
    from truemesh.spmd import I, MissingRule, P, S, ShardingError, assert_type, redistribute, typecheck

    assert issubclass(MissingRule, ShardingError)
    with typecheck(tp=8) as mesh:
        terms = assert_type(torch.empty(4, 2), {mesh.tp: S(1)}).sum(1)
        assert_type(redistribute(terms, mesh.tp, P, I).square(), {mesh.tp: I})
        with pytest.raises(ShardingError):
            terms.square()


def test_a_family_as_the_manual_writes_it():
    from truemesh.layers.moe import MoE
    from truemesh.models.decoder import attention, decoder, experts, mlp, softmax_router, window
    from truemesh.models.family import TINY, Family
    from truemesh.spmd import Mesh

    def build(config, mesh):
        def layers_of(index):
            moe = MoE(mesh, softmax_router(config, mesh, 4), experts(config, mesh, 4, 16))
            mixer = attention(config, mesh, bias=True, output_bias=False, window=window(config, index))
            return mixer, moe if index else mlp(config, mesh)

        return decoder(config, mesh, layers_of)

    assert_kept("values", "TINY", dict(TINY))
    config = {
        **TINY,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "pad_token_id": None,
        "hidden_act": "silu",
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.0,
    }
    family = Family(model_type="mine", architecture="MineForCausalLM", build=build, presets={"mine-tiny": TINY})
    model = family.build(config, Mesh())
    assert_kept("values", "parameters", {name: list(weight.shape) for name, weight in model.named_parameters()})
