import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_attention import packed_rows, places_of
from tests.kernels.test_delta_rule import each_document_alone, with_gradients
from truemesh.kernels import mamba_chunks
from truemesh.kernels.mamba import selective_scan


def operands(places, rate=1.0, **kind):
    torch.manual_seed(0)
    x, B, C = (torch.randn(*places.shape, 2, *sizes, **kind) for sizes in ((3, 5), (7,), (7,)))
    return [t.requires_grad_() for t in (x, -rate * torch.rand(x.shape[:-1], **kind), B, C)]


@given(packed_rows(), st.sampled_from([1, 3, 5, 6, 64]), st.sampled_from([0.0, 1.0, 500.0]))
def test_chunks_match_each_document_alone_a_token_at_a_time(rows, chunk, rate):
    places = places_of(rows)
    inputs = operands(places, rate, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mamba_chunks, "chunk_size", lambda state_size, tokens: min(chunk, tokens))
        got = with_gradients(selective_scan(*inputs, places, "torch"), inputs)
    alone = each_document_alone(lambda *own: selective_scan(*own, "reference"), rows, *inputs, places)
    torch.testing.assert_close(got, with_gradients(alone, inputs), rtol=1e-10, atol=1e-11)


def test_no_state_is_kept_for_the_backward():
    places, kept = places_of([[200]]), []
    inputs = operands(places)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        selective_scan(*inputs, places, "torch")
    assert sum(kept) == sum(t.numel() for t in (*inputs, places))


@pytest.mark.slow
def test_the_op_is_registered_soundly():
    places = places_of([[2, 38], [40]])
    assert set(torch.library.opcheck(selective_scan, (*operands(places), places, "torch")).values()) == {"SUCCESS"}
