import itertools
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from truemesh.launch.local import launch
from truemesh.parallel.ranks import gather_objects
from truemesh.spmd import I, Mesh, P, R, S, direct, maximum, redistribute
from truemesh.spmd.types import dual

TYPES = [I, R, P, S(0), S(1), S(2)]


def _local(whole, sharding, axis):
    if isinstance(sharding, S):
        return whole.chunk(axis.size, sharding.dim)[axis.rank].clone()
    return whole * (axis.rank + 1) / sum(range(axis.size + 1)) if sharding is P else whole.clone()


def _assert_is(local, whole, sharding, axis):
    if sharding is P:
        torch.testing.assert_close(sum(gather_objects(local.detach())), whole)
    else:
        torch.testing.assert_close(local, _local(whole, sharding, axis))


def _every_pair(directly):
    direct._SMALLEST_BYTES = 0 if directly else 1 << 30
    tp = Mesh.connect(tp=3).tp
    value, grad = torch.randn(2, 3, 6, 9, dtype=torch.float64, generator=torch.manual_seed(0))
    for src, dst in itertools.product(TYPES, TYPES):
        x = _local(value, src, tp).requires_grad_()
        y = redistribute(x, tp, src, dst)
        _assert_is(y, value, dst, tp)
        _assert_is(x, value, src, tp)
        y.backward(_local(grad, dual(dst), tp))
        _assert_is(x.grad, grad, dual(src), tp)
    torch.testing.assert_close(maximum(_local(value, S(1), tp), tp, 1), value.amax(1, keepdim=True))
    strided = _local(value, P, tp)[:, ::2].mT
    torch.testing.assert_close(redistribute(strided, tp, P, I), value[:, ::2].mT)
    return True


@pytest.mark.parametrize("directly", [False, True])
def test_every_pair_of_types_keeps_the_value_and_the_gradient(directly):
    assert launch(partial(_every_pair, directly), 3, "cpu")


def _members_without_private_api():
    for name in ("_unflatten", "_flatten"):
        setattr(DeviceMesh, name, None)
    mesh = Mesh.connect(dp_replicate=2, dp_shard=2, tp=2)
    assert mesh.device_mesh("dp_replicate", "dp_shard").shape == (2, 2)
    axes = (mesh.dp_replicate, mesh.dp_shard, mesh.tp, mesh.dp)
    members = {axis.name: redistribute(torch.tensor([mesh.rank]), axis, S(0), R).tolist() for axis in axes}
    assert all(members[axis.name][axis.rank] == mesh.rank for axis in axes)
    return gather_objects(members)


def test_axes_hold_the_right_ranks_without_private_mesh_methods():
    members = launch(_members_without_private_api, 8, "cpu")
    assert members[5] == {"dp_replicate": [1, 5], "dp_shard": [5, 7], "tp": [4, 5], "dp": [1, 3, 5, 7]}


def test_an_axis_of_one_rank_changes_nothing():
    x = torch.ones(3)
    assert redistribute(x, Mesh().tp, P, S(0)) is x


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [(R, S(0), "cannot split dimension 0, of size 3"), (S(1), R, "no dimension"), (P, I, "Mesh.connect")],
)
def test_misuse_is_named(src, dst, message):
    with pytest.raises(ValueError, match=message):
        redistribute(torch.ones(3), Mesh(tp=2).tp, src, dst)
