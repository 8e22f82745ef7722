"""`typecheck` on code that uses torch.distributed, DTensor or its rank: in one process, and on real ranks."""

import json
import pickle
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.spmd import megatron
from tests.spmd.programs import PROGRAMS, outcome, surprise, typed
from truemesh._torch import interop as torch_interop
from truemesh.launch.local import launch
from truemesh.spmd import I, Mesh, MissingRule, S, assert_type, typecheck
from truemesh.spmd.checker.interop import world

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("sizes", [{"dp": 1, "tp": 2}, pytest.param({"dp": 2, "tp": 3}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_in_one_process(name, sizes):
    assert surprise(name, **sizes) is None


def _surprises(**sizes):
    warnings.simplefilter("ignore", FutureWarning)
    return [found for name in PROGRAMS if (found := surprise(name, **sizes))]


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "tp"), [(1, 3), (2, 2)])
def test_on_real_ranks(dp, tp):
    assert launch(partial(_surprises, dp=dp, tp=tp), dp * tp, "cpu") == []


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = dist.get_rank() + 1

    def forward(self, x):
        return x * self.factor


def _with_what_is_older_than_the_block():
    rank, scaled, filled = dist.get_rank(), Scaled(), torch.full((4, 8), float(dist.get_rank()))
    devices, lookup = init_device_mesh("cpu", (2,)), megatron.Embedding(megatron.Parallel())
    terms = DTensor.from_local(torch.ones(4), devices, [Partial()])
    mlp = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8))
    parallelize_module(mlp, devices, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def embedded(mesh):
        assert_type(lookup.weight, {mesh.tp: S(0)})
        lookup(torch.arange(6)).square().sum().backward()

    programs = {
        "scalar": lambda mesh: typed(mesh, I) * (rank + 1),
        "module": lambda mesh: scaled(typed(mesh, I)),
        "branch": lambda mesh: (typed(mesh, I), torch.ones(1) if rank else None),
        "choice": lambda mesh: [typed(mesh, I), typed(mesh, I)][rank].exp(),
        "tensor": lambda mesh: typed(mesh, I) + filled,
        "declared tensor": lambda mesh: assert_type(filled, {mesh.tp: I}),
        "partial": lambda mesh: terms.to_local().exp(),
        "slice": lambda mesh: assert_type(typed(mesh, I).chunk(2)[rank], {mesh.tp: S(0)}),
        "embedding": embedded,
        "dtensors": lambda mesh: mlp(typed(mesh, I, grad=True)).square().sum().backward(),
    }
    return {name: outcome(program, tp=2)[0] for name, program in programs.items()}


def _before_and_after_the_block():
    verdicts = _with_what_is_older_than_the_block()
    # The block's device mesh equals the next one, and must leave no trace in DTensor's caches.
    with typecheck(tp=2) as mesh:
        distribute_tensor(torch.ones(4), mesh.device_mesh("tp"), [Shard(0)]).sum().full_tensor()
    devices = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    assert distribute_tensor(torch.ones(4), devices, [Shard(0)]).sum().full_tensor().item() == 4

    world._PATIENCE_SECONDS = 0.1
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match="as one rank"), typecheck(tp=2) as mesh:
            typed(mesh, I).exp()
    dist.barrier()
    world._PATIENCE_SECONDS = 30
    return verdicts, surprise("mlp", dp=1, tp=2)


def test_real_ranks_compare_what_was_made_before_the_block():
    unchecked = dict.fromkeys(["scalar", "module", "branch", "choice", "tensor"], "unchecked")
    bugs, fine = dict.fromkeys(["declared tensor", "partial"], "bug"), ["slice", "embedding", "dtensors"]
    assert launch(_before_and_after_the_block, 2, "cpu") == (unchecked | bugs | dict.fromkeys(fine, "ok"), None)


def test_one_fake_rank_looks_for_an_earlier_rank_by_name_and_says_so():
    with torch_interop.pretended_world(2), pytest.warns(UserWarning, match="looked for by name"):
        verdicts = _with_what_is_older_than_the_block()
        for name in ("mlp", "sequence-parallel mlp", "embedding", "cross-entropy", "rank of world"):
            assert surprise(name, dp=1, tp=2) is None
    assert {verdicts[name] for name in ("scalar", "module", "branch", "choice", "slice", "embedding")} == {"unchecked"}
    assert (verdicts["partial"], verdicts["dtensors"]) == ("bug", "ok")


def _beside_one_device():
    """The programs that the checker accepts are right."""
    torch.manual_seed(0)
    tp, whole = megatron.Parallel(), nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
    head, ids = torch.randn(12, 8), torch.randperm(12).view(6, 2)
    F.cross_entropy((whole(ids) @ head.T).flatten(0, 1), ids.flatten(), reduction="sum").backward()
    for sequence_parallel in (False, True):
        lookup, mlp = megatron.Embedding(tp), megatron.MLP(tp, sequence_parallel)
        own = [*lookup.parameters(), *mlp.parameters()]
        pairs = list(zip(own, whole.parameters(), (0, 0, 0, 1, None), strict=True))
        for weight, given, dim in pairs:
            weight.data = (given if dim is None else given.chunk(2, dim)[tp.rank]).detach().clone()
        x = lookup(ids)
        if sequence_parallel:
            x = megatron.GatherFromSequence.apply(mlp(megatron.CopyToRegion.apply(x, tp).chunk(2)[tp.rank]), tp)
        else:
            x = megatron.CopyToRegion.apply(mlp(x), tp)
        megatron.CrossEntropy.apply(x @ head.chunk(2)[tp.rank].T, ids, tp).sum().backward()
        mlp.finish_gradients()
        for weight, given, dim in pairs:
            torch.testing.assert_close(weight.grad, given.grad if dim is None else given.grad.chunk(2, dim)[tp.rank])
    return True


@pytest.mark.slow
def test_the_accepted_megatron_code_matches_one_device():
    assert launch(_beside_one_device, 2, "cpu")


def test_the_rank_of_an_earlier_mesh_is_found_by_name():
    factor = Mesh(tp=2).tp.rank + 1
    with pytest.raises(MissingRule, match="uses factor"), typecheck(tp=2) as mesh:
        typed(mesh, I) * factor


def test_groups_are_found_by_their_ranks():
    def summed_over(ranks, mesh):
        terms = assert_type(torch.empty(4, 4), {mesh.dp: S(0), mesh.tp: S(1)}).sum(1)
        dist.all_reduce(terms, group=dist.new_group(ranks))
        terms.exp()

    groups = [[0, 1], [0, 2], [0, 1, 2, 3], [0], [0, 3], [0, 1, 2]]
    verdicts = [outcome(partial(summed_over, ranks), dp=2, tp=2)[0] for ranks in groups]
    assert verdicts == ["ok", "bug", "bug", "bug", "unchecked", "unchecked"]


def test_a_process_group_of_another_size_is_no_mesh():
    with torch_interop.pretended_world(4):
        for program in (lambda mesh: dist.all_reduce(typed(mesh, I)), lambda mesh: typed(mesh, I) * dist.get_rank()):
            verdict, message = outcome(program, tp=2)
            assert verdict == "unchecked" and "no axis of the mesh" in message


def test_nothing_outlives_the_block():
    def state():
        classes = (torch.Tensor, dist.ProcessGroup, DTensor, json.JSONEncoder)
        return [dict(vars(each)) for each in classes], torch.split, torch.tensor, sys.excepthook, dist.is_initialized()

    outcome(PROGRAMS["redistributed"][0], tp=2)  # imports what it needs
    before = state()
    with typecheck(tp=2) as mesh:
        assert torch.compile(lambda: mesh.tp.rank + 1, backend="eager")() == 1
    assert state() == before
    assert type(mesh.tp.rank) is type(mesh.rank) is int and pickle.loads(pickle.dumps(mesh.tp.rank)) == 0
