import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from truemesh.layers.parameter import Declaration, normal, share
from truemesh.parallel.initialise import initialise
from truemesh.parallel.shard import Shard
from truemesh.spmd import I, Mesh, S


def initialised(declaration, mesh):
    rows, *rest = declaration.local_shape(mesh)
    shard = Shard(declaration, torch.nn.Parameter(torch.zeros(share(rows, mesh.dp_shard.size), *rest)), mesh)
    initialise({"weight": shard}, seed=7)
    return shard


@given(
    st.sampled_from([(5,), (2100,), (130, 1100), (3, 70, 9)]),
    st.integers(-1, 2),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_first_copies_tile_the_single_device_weights(shape, dim, tp, dp_shard, multiple_of):
    declaration = Declaration(shape, normal(1), S(dim) if 0 <= dim < len(shape) else I, multiple_of)
    alone = initialised(declaration, Mesh())
    total = torch.zeros(shape)
    for rank in range(2 * dp_shard * tp):
        shard = initialised(declaration, Mesh(dp_replicate=2, dp_shard=dp_shard, tp=tp, rank=rank))
        piece = shard.piece(shard.tensor)
        total[piece.box] += piece.values * shard.is_first_copy
    assert torch.equal(total, alone.piece(alone.tensor).values)


def test_blocks_of_one_parameter_are_unrelated():
    weights = initialised(Declaration((128, 2048), normal(1), I), Mesh()).tensor
    blocks = [block.flatten() for half in weights.chunk(2) for block in half.chunk(2, dim=1)]
    assert all(abs(a @ b) / len(a) < 0.02 for a, b in itertools.combinations(blocks, 2))


def test_a_rank_draws_only_near_its_own_slice():
    drawn = []

    def counting(random, shape):
        drawn.append(shape[0] * shape[1])
        return normal(1)(random, shape)

    initialised(Declaration((128_256, 16_384), counting, S(0)), Mesh(dp_shard=512, tp=8, rank=1234))
    assert sum(drawn) <= 128 * 16_384
