"""Chains of views over two axes, with local sizes of one and constant dimensions: every reading must be true."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spmd.pieces import assemble
from truemesh.spmd import S, ShardingError, assert_type, typecheck

SIZES = {"dp": 2, "tp": 3}


def factorings(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return [*shape, count]


@settings(max_examples=150)
@given(st.data())
def test_a_view_of_the_pieces_is_a_piece_of_the_view(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 4, 6]), min_size=1, max_size=3))
    dims = [data.draw(st.integers(0, len(shape) - 1)) for _ in SIZES]
    grown = data.draw(st.integers(0, len(shape)))
    expanded = [*shape[:grown], data.draw(st.sampled_from([1, 2])), *shape[grown:]]
    order = data.draw(st.permutations(range(len(expanded))))
    first, second = (factorings(data.draw, torch.Size(expanded).numel()) for _ in range(2))

    def chain(x):
        start = x.unsqueeze(grown).expand(expanded).permute(order)
        return start, start.reshape(first).reshape(second)

    try:
        with typecheck(**SIZES) as mesh:
            x = assert_type(torch.empty(shape), {mesh.dp: S(dims[0]), mesh.tp: S(dims[1])})
            (before,), after = map(mesh.tp.checker.readings, chain(x))
    except ShardingError as refusal:
        assert "no longer slices" in str(refusal)
        return
    torch.manual_seed(0)
    starts, ends = zip(
        *(chain(torch.randn(shape)) for _ in itertools.product(*map(range, SIZES.values()))), strict=True
    )
    whole = assemble(list(starts), before, SIZES)
    for reading in after:
        assert torch.equal(assemble(list(ends), reading, SIZES).flatten(), whole.flatten())
