import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from truemesh._torch import attention as torch_attention
from truemesh.batch import Batch
from truemesh.kernels import plain_attention, tiled, tiles
from truemesh.kernels.attention import attend, attention
from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.kernels.tiles import Mask, plan_tiles, plan_varlen


def places_of(rows):
    return torch.stack([torch.cat([i * DOCUMENT_STRIDE + torch.arange(n) for i, n in enumerate(row)]) for row in rows])


def with_a_full_mask(q, k, v, query_places, key_places, window):
    query, key = query_places[:, None, :, None], key_places[:, None, None, :]
    seen = (query // DOCUMENT_STRIDE == key // DOCUMENT_STRIDE) & (key <= query) & (query - key < (window or 1 << 20))
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), seen, enable_gqa=True).transpose(
        1, 2
    )


def compare(places, first_query, window, tolerance, **kind):
    torch.manual_seed(0)
    q = torch.randn(*places[:, first_query:].shape, 4, 8, **kind, requires_grad=True)
    k, v = (torch.randn(*places.shape, 2, 8, **kind, requires_grad=True) for _ in range(2))
    grad = torch.randn_like(q)
    results = []
    for kernel in (attend, with_a_full_mask):
        out = kernel(q, k, v, places[:, first_query:], places, window)
        results.append((out, *torch.autograd.grad(out, (q, k, v), grad)))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def use_small_tiles(patch):
    for name, size in {"_BLOCK": 5, "_FEW_KEYS": 7, "_SMALL_BLOCK": 2}.items():
        patch.setattr(tiles, name, size)
    patch.setattr(plain_attention, "_BLOCK", 5)
    patch.setattr(tiled, "plan_tiles", plan_tiles.__wrapped__)


@st.composite
def packed_rows(draw, length=12):
    cuts = draw(st.lists(st.sets(st.integers(1, length - 1), max_size=4), min_size=1, max_size=3))
    # Equal rows are done together.
    return [torch.tensor([0, *sorted(row), length]).diff().tolist() for row in cuts] * draw(st.integers(1, 2))


@given(packed_rows(), st.sampled_from([0, 0, 5]), st.none() | st.integers(1, 12), st.booleans())
def test_matches_attention_with_a_full_mask(rows, first_query, window, flash):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_attention, "HAS_CPU_FLASH", flash)
        use_small_tiles(patch)
        compare(places_of(rows), first_query, window, 1e-12, dtype=torch.float64)


@given(packed_rows(), st.sampled_from([5, 8, 11]), st.booleans())
def test_sinks_are_one_more_score_and_values_have_any_width(rows, width, flash):
    torch.manual_seed(0)
    places = places_of(rows)
    q, k, v = (torch.randn(*places.shape, 2, n, dtype=torch.float64, requires_grad=True) for n in (8, 8, width))
    sinks = torch.randn(2, dtype=torch.float64, requires_grad=True)

    distance = places[:, None, :, None] - places[:, None, None, :]
    scores = (torch.einsum("bthd,bshd->bhts", q, k) * 0.3).masked_fill((distance < 0) | (distance >= 4), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    expected = torch.einsum("bhts,bshd->bthd", weights, v)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_attention, "HAS_CPU_FLASH", flash)
        got, grad = attend(q, k, v, places, places, 4, sinks, scale=0.3), torch.randn_like(expected)
        results = [(out, *torch.autograd.grad(out, (q, k, v, sinks), grad)) for out in (got, expected)]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@given(packed_rows(), st.sampled_from([0, 5]), st.booleans())
def test_without_causality_a_query_sees_all_of_its_document(rows, first_query, flash):
    torch.manual_seed(0)
    places = places_of(rows)
    queries = places[:, first_query:]
    q, k, v = (torch.randn(*t.shape, 2, 8, dtype=torch.float64, requires_grad=True) for t in (queries, places, places))
    expected = with_a_full_mask(q, k, v, queries // DOCUMENT_STRIDE * DOCUMENT_STRIDE + 99, places, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_attention, "HAS_CPU_FLASH", flash)
        use_small_tiles(patch)
        got, grad = attend(q, k, v, queries, places, causal=False), torch.randn_like(expected)
        results = [(out, *torch.autograd.grad(out, (q, k, v), grad)) for out in (got, expected)]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_nothing_between_documents_is_computed():
    places = places_of([[50, 1950], [1000, 1000]])
    plan = plan_tiles(Mask.of(places, places))
    shapes = [(tile.queries.length, tile.keys.length, tile.count) for tile in plan]
    assert shapes == [(50, 50, 1), (1950, 1950, 1), (1000, 1000, 2)]


@pytest.mark.parametrize(("length", "window", "scores"), [(512, None, 0.57 * 512**2), (10_000, 64, 128 * 10_000)])
def test_masked_blocks_are_skipped(length, window, scores):
    places = places_of([[length]])
    plan = plan_tiles(Mask.of(places, places, window))
    assert sum(tile.queries.length * tile.keys.length for tile in plan) < scores


def test_planning_reads_nothing_back_from_the_device():
    """The meta device has no values to read."""
    places, device = places_of([[2, 4], [6]]), torch.device("meta")
    sent = Batch(*[places] * 4).to(device).places
    plans = [plan_varlen(Mask.of(sent, sent), device) for _ in range(2)]
    assert plans[0] is plans[1] and plans[0].bounds[2:] == (6, 6)
    with pytest.raises(NotImplementedError):
        Mask.of(sent[:, 1:], sent)


def test_the_op_is_registered_soundly():
    q, k, v = (torch.randn(2, 6, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    places, sinks = places_of([[2, 4], [6]]), torch.randn(4, requires_grad=True)
    assert set(torch.library.opcheck(attention, (q, k, v, places, places, sinks, None, True, 0.5)).values()) == {
        "SUCCESS"
    }
