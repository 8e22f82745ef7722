import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures import mesh_keys
from tests.models.test_transformers import compare_packed_evaluation
from tests.tracing import assert_same, trace
from truemesh._torch import pipelining as torch_pipelining
from truemesh.batch import zigzag
from truemesh.launch.local import launch
from truemesh.layers import Embedding, GatedMLP, Head, Layer, Model, normal
from truemesh.models.source import find_model
from truemesh.parallel.partition import _balanced, partition
from truemesh.parallel.ranks import gather_objects
from truemesh.spmd import Mesh


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4))
def test_no_cut_has_a_cheaper_costliest_stage(costs, parts):
    def costliest(bounds):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds))

    parts = min(parts, len(costs))
    bounds = _balanced(costs, parts)
    assert bounds == sorted(set(bounds))
    assert (len(bounds), bounds[0], bounds[-1]) == (parts + 1, 0, len(costs))
    cuts = itertools.combinations(range(1, len(costs)), parts - 1)
    assert costliest(bounds) == min(costliest([0, *each, len(costs)]) for each in cuts)


def layers_of_stages(preset, stages, frozen=False):
    model = find_model(preset).build(Mesh())
    if frozen:
        model.get_submodule("model.visual").requires_grad_(False)
    return [sum(".layers." in name for name in names) for names in partition(model, stages, 2048)]


def test_the_head_and_the_tower_take_the_place_of_layers():
    # Its head costs as much as about 3.6 of its 16 layers.
    assert layers_of_stages("llama-3.2-1b", 4) == [5, 5, 5, 1]
    trained, frozen = layers_of_stages("qwen3.5-2b", 3), layers_of_stages("qwen3.5-2b", 3, frozen=True)
    assert trained[0] < frozen[0] <= frozen[1]


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_cp_ranks_have_equal_causal_work(ranks):
    order = zigzag(ranks)
    assert sorted(order) == list(range(2 * ranks))
    assert len({sum(order[2 * rank : 2 * rank + 2]) for rank in range(ranks)}) == 1


def test_evaluation_goes_through_stages_and_split_rows(truemesh, awkward, tmp_path):
    compare_packed_evaluation(truemesh, awkward, tmp_path, "qwen3.5-vision", "pp=2,cp=2,schedule=interleaved")


def test_a_recent_torch_is_trusted_to_split_a_backward():
    """A whole backward gives the same gradients, so no comparison would notice if it were always chosen."""
    assert torch_pipelining.can_split_backward() or torch.__version__ < "2.13"


def test_a_frozen_first_stage_and_bfloat16_go_through(awkward):
    keys = awkward("llama") | {"model.freeze": ["*embed*", "*layers.0*"]}
    expected, layout = trace(keys), mesh_keys("pp=2,dp_shard=2,schedule=zero_bubble")
    assert_same(trace(keys | layout), expected, 1e-9)
    rounded = trace(keys | layout | {"train.dtype": "bfloat16"})
    assert rounded["3/grad_norm"].item() == pytest.approx(expected["3/grad_norm"].item(), rel=0.05)


@pytest.mark.parametrize(
    ("layout", "batch", "fits"), [("pp=4", 2, 4), ("pp=2,schedule=dualpipe", 3, 4), ("pp=2,schedule=interleaved", 5, 6)]
)
def test_too_few_micro_batches_are_refused_with_enough(truemesh, awkward, tmp_path, layout, batch, fits):
    keys = awkward() | mesh_keys(layout) | {"train.batch": batch}
    assert f"--train.batch {fits}," in truemesh("train", "--out", tmp_path, keys=keys, status=2).err


class Looping(Layer):
    """Changes its input in place, and uses each weight twice."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.mlp = GatedMLP(mesh, 4, 64, normal(0.3))

    def forward(self, x, batch):
        x *= 0.5
        return x + self.mlp(self.mlp(x))


class Scanning(Layer):
    def forward(self, x, batch):
        return x.cumsum(1)


def around(mesh, *blocks):
    embedding, head = Embedding(mesh, 67, 4, normal(1)), Head(mesh, 67, 4, normal(1))
    return Model({"embed": embedding, **{f"block{i}": block for i, block in enumerate(blocks)}, "head": head}, 67)


def looping(mesh, small):
    return around(mesh, *(Looping(mesh) for _ in range(4)))


def one_block_twice(mesh, small):
    return around(mesh, *[Looping(mesh)] * 2)


def scanning(mesh, small):
    return around(mesh, Scanning(mesh))


def test_a_users_block_may_loop_and_work_in_place(awkward):
    keys = awkward() | {"model.name": f"{__name__}:looping", "train.check": True}
    assert_same(trace(keys | mesh_keys("pp=2,schedule=zero_bubble")), trace(keys), 1e-9)


def test_one_module_as_two_units_is_refused(truemesh):
    refusal = truemesh("check", "--model.name", f"{__name__}:one_block_twice", "--mesh.pp", 2, status=2)
    assert "a module of its own" in refusal.err


def test_the_fix_for_split_tokens_keeps_their_order(truemesh):
    message = truemesh("check", "--model.name", f"{__name__}:scanning", "--mesh.cp", 2, status=1).out
    assert "Gather it first: whole_rows(x, mesh.cp)" in message


def test_a_runs_own_recipe_moves_to_a_pipeline(truemesh, awkward, tmp_path):
    keys = awkward() | {"train.micro_batch": 8, "data.validation": awkward()["data.train"], "out": str(tmp_path)}
    truemesh("train", keys=keys | {"train.steps": 1})
    assert "--train.micro-batch 4," in truemesh("train", "--mesh.pp", 2, keys=keys, status=2).err
    truemesh("eval", "--mesh.pp", 2, keys=keys)
    assert '"steps": 2' in truemesh("train", tmp_path / "recipe.toml", "--json", "--mesh.pp", 2, "--train.steps", 2).out


def _groups_of_each_rank():
    mesh = Mesh.connect(pp=2, dp_shard=2, ep=2)
    if mesh.pp.rank:  # as FSDP2 does where a stage has experts
        mesh.device_mesh("expert_shard")
    return gather_objects(torch.distributed.get_pg_count())


@pytest.mark.timeout(120)
def test_a_stage_without_experts_has_made_as_many_groups_as_the_others():
    """torch names a group by their count, so ranks that differ in it would wait for ever in the next one."""
    assert len({*launch(_groups_of_each_rank, 4, "cpu")}) == 1
