"""Each kernel on rows with branches, beside the same documents written out in full."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import test_delta_rule, test_mamba
from tests.kernels.test_attention import use_small_tiles, with_a_full_mask
from tests.kernels.test_delta_rule import with_gradients
from truemesh._torch import attention as torch_attention
from truemesh.batch import zigzag
from truemesh.kernels import delta_chunks, delta_rule, mamba, mamba_chunks
from truemesh.kernels.attention import attend
from truemesh.kernels.convolution import _InPlainOps, convolution
from truemesh.kernels.places import DOCUMENT_STRIDE

EXACT = {"rtol": 1e-10, "atol": 1e-11}
# Of each document: its first position, and its length. Branches leave a trunk early, at its end, and together.
BY_HAND = [
    [(0, 7), (7, 2), (1, 1), (4, 5), (4, 1), (0, 3), (2, 5)],
    [(0, 1), (0, 9), (3, 6), (9, 8)],
    [(0, 24)],
]


def random_rows(seed, tokens=24):
    draw, rows = random.Random(seed), []
    for _ in range(draw.randint(1, 3)):
        rows.append([])
        trunk, left = 0, tokens
        while left:
            first = draw.randint(1, trunk) if trunk and draw.random() < 0.7 else 0
            length = draw.randint(1, min(left, 10))
            trunk, left = trunk if first else length, left - length
            rows[-1].append((first, length))
    return rows


FORESTS = [BY_HAND, *map(random_rows, range(6))]


def places_of(rows):
    return torch.tensor(
        [[i * DOCUMENT_STRIDE + first + t for i, (first, n) in enumerate(row) for t in range(n)] for row in rows]
    )


def written_out(rows):
    """For each document: the tokens of the flattened rows that make it, and how many of those are its trunk's."""
    start = 0
    for first, length in itertools.chain(*rows):
        if not first:
            trunk = start
        yield [*range(trunk, trunk + first), *range(start, start + length)], first
        start += length


def each_written_out(function, rows, *tensors):
    """`function` is given one whole document as a row, and its places."""
    parts = [
        function(*(t.flatten(0, 1)[None, tokens] for t in tensors), torch.arange(len(tokens))[None])[0, first:]
        for tokens, first in written_out(rows)
    ]
    return torch.cat(parts).unflatten(0, (len(rows), -1))


def drawn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("rows", FORESTS)
@pytest.mark.parametrize("window", [None, 3])
def test_a_branch_attends_to_what_it_shares(rows, window, monkeypatch):
    places = places_of(rows)
    inputs = q, k, v = drawn(*((*places.shape, heads, 8) for heads in (4, 2, 2)))
    use_small_tiles(monkeypatch)
    # All queries, and those of each rank of cp.
    for own in (torch.arange(24), *torch.arange(24).view(4, -1)[zigzag(2)].view(2, -1)):
        whole = each_written_out(lambda *each: with_a_full_mask(*each, each[-1], window), rows, *inputs)
        right = with_gradients(whole[:, own], inputs)
        for flash in (True, False):
            monkeypatch.setattr(torch_attention, "HAS_CPU_FLASH", flash)
            got = with_gradients(attend(q[:, own], k, v, places[:, own], places, window), inputs)
            torch.testing.assert_close(got, right, **EXACT)


@pytest.mark.parametrize("rows", FORESTS)
@pytest.mark.parametrize("taps", [1, 4, 26])
def test_a_branch_convolves_what_it_shares(rows, taps):
    inputs = x, weight = drawn((len(rows), 24, 3), (3, taps))

    def alone(x, _):
        return F.conv1d(F.pad(x.mT, (taps - 1, 0)), weight[:, None], groups=3).mT

    right = with_gradients(each_written_out(alone, rows, x), inputs)
    for convolve in (convolution, _InPlainOps.apply):
        torch.testing.assert_close(with_gradients(convolve(*inputs, places_of(rows)), inputs), right, **EXACT)


def test_a_branch_cannot_share_more_than_its_trunk_has():
    with pytest.raises(ValueError, match="past the end"):
        convolution(*drawn((1, 5, 3), (3, 4)), places_of([[(0, 3), (4, 2)]]))


RECURRENCES = {
    "delta": (delta_rule, delta_rule.delta_rule, delta_chunks, test_delta_rule.operands, slice(1, None)),
    "mamba": (mamba, mamba.selective_scan, mamba_chunks, test_mamba.operands, slice(3)),
}
# A chunk's size, or None for the reference.
CHUNKS = [None, 1, 3, 64]


def kernels_with(chunk, chunks, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_size", lambda width, tokens: min(chunk, tokens))
    return "torch" if chunk else "reference"


@pytest.mark.parametrize("rows", FORESTS)
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_branch_starts_from_its_trunks_state(name, rows, monkeypatch):
    (_, op, chunks, operands, _), places = RECURRENCES[name], places_of(rows)
    inputs = operands(places, rate=0.3, dtype=torch.float64)
    right = with_gradients(each_written_out(lambda *each: op(*each, "torch"), rows, *inputs), inputs)
    for chunk in CHUNKS:
        got = with_gradients(op(*inputs, places, kernels_with(chunk, chunks, monkeypatch)), inputs)
        torch.testing.assert_close(got, right, **EXACT)


@pytest.mark.parametrize("rows", [BY_HAND, [[(0, 5), (0, 2)], [(0, 7)]], [[(0, 1)]]])
@pytest.mark.parametrize("name", RECURRENCES)
def test_final_states_are_those_that_steps_reach(name, rows, monkeypatch):
    (module, _, chunks, operands, writing), places = RECURRENCES[name], places_of(rows)
    inputs = [t.detach() for t in operands(places, rate=0.3, dtype=torch.float64)]
    got = [module.final_states(*inputs[writing], places, kernels_with(n, chunks, monkeypatch)) for n in CHUNKS]
    right = []
    for tokens, _ in written_out(rows):
        state = torch.zeros_like(got[0][:1])
        for token in tokens:
            _, state = module.step(state, *(t.flatten(0, 1)[[token]] for t in inputs))
        right.append(state)
    torch.testing.assert_close(got, [torch.cat(right)] * len(CHUNKS), **EXACT)
