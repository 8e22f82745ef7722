"""The types that the checker gives a routed computation are the ones that real ranks' numbers have."""

from datetime import timedelta

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truemesh.kernels.grouped import grouped_linear
from truemesh.launch.local import launch
from truemesh.spmd import (
    I,
    Mesh,
    P,
    R,
    S,
    ShardingError,
    assert_type,
    combine,
    dispatch,
    plan_route,
    redistribute,
    typecheck,
)
from truemesh.spmd.routing import dispatch_during
from truemesh.spmd.types import dual

SIZES, EXPERTS, TOP_K = {"dp_shard": 4, "tp": 3, "ep": 2}, 6, 2
SHAPES = {"x": (4, 5, 3), "gates": (4, 5, TOP_K, 1), "dense": (3,), "up": (EXPERTS, 6, 3), "down": (EXPERTS, 3, 6)}


def types_on(mesh):
    tokens, experts = {mesh.dp: S(0), mesh.tp: R}, {mesh.ep: S(0), mesh.expert_shard: R}
    return {
        "x": tokens,
        "gates": tokens,
        "dense": {mesh.dp: R, mesh.tp: R},
        "up": experts | {mesh.tp: S(1)},
        "down": experts | {mesh.tp: S(2)},
    }


def routed(mesh, choices, x, gates, dense, up, down):
    route = plan_route(choices, EXPERTS, mesh.ep)
    hidden = grouped_linear(dispatch(x, route) * dense, up, route.sizes).tanh() * dispatch(gates, route)
    return redistribute(combine(grouped_linear(hidden, down, route.sizes), route), mesh.tp, P, I)


def token_by_token(choices, x, gates, dense, up, down):
    hidden = torch.einsum("btkhd,btd->btkh", up[choices], x * dense).tanh() * gates
    return torch.einsum("btkdh,btkh->btd", down[choices], hidden)


def piece(whole, types):
    for axis, sharding in types.items():
        whole = whole.chunk(axis.size, sharding.dim)[axis.rank] if isinstance(sharding, S) else whole
    return whole.detach().clone()


def _on_real_ranks():
    mesh, draw = Mesh.connect(**SIZES), torch.manual_seed(0)
    types = types_on(mesh)
    # All experts; then not the last; then none of the second rank's.
    for used in (EXPERTS, EXPERTS - 1, EXPERTS // 2):
        choices = torch.rand(4, 5, used, generator=draw).topk(TOP_K).indices
        wholes = {name: torch.randn(shape, generator=draw).double().requires_grad_() for name, shape in SHAPES.items()}
        expected = token_by_token(choices, **wholes)
        expected.square().sum().backward()

        own = {name: piece(whole, types[name]).requires_grad_() for name, whole in wholes.items()}
        y = routed(mesh, piece(choices, types["x"]), **own)
        y.square().sum().backward()
        torch.testing.assert_close(y, piece(expected, types["x"]))
        for name, tensor in own.items():
            grad = tensor.grad
            for axis in (axis for axis, sharding in types[name].items() if sharding is R):
                grad = redistribute(grad, axis, P, I)
            torch.testing.assert_close(grad, piece(wholes[name].grad, types[name]))
    return True


def test_real_ranks_give_each_token_its_own_experts():
    assert launch(_on_real_ranks, 12, "cpu")


class _Events(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__) in ("all_to_all_single", "wait_tensor", "sin", "cos"):
            self.seen.append(name)
        return op(*args, **(kwargs or {}))


def _beside_other_work():
    mesh = Mesh.connect(dp_shard=2, ep=2)
    draw = torch.manual_seed(mesh.rank)
    route = plan_route(torch.rand(1, 9, EXPERTS, generator=draw).topk(TOP_K).indices, EXPERTS, mesh.ep)
    x = torch.randn(1, 9, 3, generator=draw).double().requires_grad_()

    def with_gradient(rows, other):
        return rows, other, *torch.autograd.grad(rows.square().sum() + other.sum(), x)

    with _Events() as events:
        got = with_gradient(*dispatch_during(x.sin, x, route))
    torch.testing.assert_close(got, with_gradient(dispatch(x, route), x.sin()))
    return events.seen


def test_rows_and_their_gradients_travel_while_other_work_runs():
    start, wait = "all_to_all_single", "wait_tensor"
    assert launch(_beside_other_work, 2, "cpu", timedelta(minutes=1)) == [start, "sin", wait, start, "cos", wait]


def fakes(mesh):
    types = types_on(mesh)
    made = {
        name: assert_type(torch.empty(piece(torch.empty(shape), types[name]).shape, requires_grad=True), types[name])
        for name, shape in SHAPES.items()
    }
    return assert_type(torch.empty(1, 5, TOP_K, dtype=torch.int64), types["x"]), made


def test_the_checker_gives_the_same_types():
    with typecheck(**SIZES) as mesh:
        choices, own = fakes(mesh)
        assert_type(routed(mesh, choices, **own), {mesh.dp: S(0), mesh.tp: I}).square().sum().backward()
        for name, types in types_on(mesh).items():
            assert_type(own[name].grad, {axis: dual(sharding) for axis, sharding in types.items()})


def by_another_route(mesh, rows, route, choices, up):
    other = plan_route(choices, EXPERTS, mesh.ep)
    return grouped_linear(rows, up, other.sizes)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda mesh, rows, route, choices, up: rows.cumsum(0), r"split over route 1(?s:.*)Treat each by itself"),
        (lambda mesh, rows, route, choices, up: rows[:2], "route 1"),
        (lambda mesh, rows, route, choices, up: rows.mean(0), "route 1"),
        (lambda mesh, rows, route, choices, up: rows.sum(0).exp(), "pending sum over dp_shard"),
        (lambda mesh, rows, route, choices, up: rows + torch.arange(len(rows))[:, None], "different elements on route"),
        (lambda mesh, rows, route, choices, up: redistribute(rows, mesh.ep, S(0), R), "wrong order"),
        (lambda mesh, rows, route, choices, up: combine(torch.arange(30.0).view(10, 3), route), "not hold the rows"),
        (lambda mesh, rows, route, choices, up: plan_route(torch.arange(6).view(3, 2), 6, mesh.ep), "each token once"),
        (lambda mesh, rows, route, choices, up: grouped_linear(rows, up, torch.tensor([3, 3, 4])), "sizes of a route"),
        (
            lambda mesh, rows, route, choices, up: grouped_linear(rows, torch.arange(27.0).view(3, 3, 3), route.sizes),
            "no axis",
        ),
        (by_another_route, "different elements on route"),
    ],
)
def test_misuse_of_routed_rows_is_refused(misuse, message):
    with typecheck(**SIZES) as mesh:
        choices, own = fakes(mesh)
        route = plan_route(choices, EXPERTS, mesh.ep)
        rows = dispatch(own["x"], route)
        with pytest.raises(ShardingError, match=message):
            misuse(mesh, rows, route, choices, own["up"])


def test_ep_alone_is_an_axis_of_its_own():
    with typecheck(ep=4) as mesh:
        x = assert_type(torch.empty(5, 3), {mesh.ep: S(0)})
        route = plan_route(x.topk(2).indices, 8, mesh.ep)
        assert_type(combine(dispatch(x, route), route), {mesh.ep: S(0)})


@pytest.mark.parametrize(
    ("sizes", "covered"),
    [
        ({"dp_shard": 4, "tp": 2, "ep": 4}, [0, 1, 2, 3]),
        ({"dp_shard": 2, "tp": 4, "ep": 2}, [0, 2]),
        ({"dp_shard": 3, "tp": 2, "ep": 3}, [0, 2, 4]),
    ],
)
def test_ep_covers_tp_first(sizes, covered):
    meshes = [Mesh(**sizes, rank=rank) for rank in range(sizes["dp_shard"] * sizes["tp"])]
    assert [mesh.rank for mesh in meshes if mesh.expert_shard.rank == mesh.expert_tp.rank == 0] == covered
    assert [meshes[rank].ep.rank for rank in covered] == list(range(sizes["ep"]))
