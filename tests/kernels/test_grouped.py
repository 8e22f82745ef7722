import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truemesh.kernels import grouped
from truemesh.kernels.grouped import grouped_linear


def compare(counts, inputs, outputs, tolerance, **kind):
    torch.manual_seed(0)
    x = torch.randn(sum(counts), inputs, **kind, requires_grad=True)
    weight = torch.randn(len(counts), outputs, inputs, **kind, requires_grad=True)
    sizes, grad = torch.tensor(counts, device=x.device), torch.randn(len(x), outputs, **kind)
    expected = torch.einsum("ni,noi->no", x.double(), weight.double().repeat_interleave(sizes, 0)).to(x.dtype)
    results = [(y, *torch.autograd.grad(y, (x, weight), grad)) for y in (grouped_linear(x, weight, sizes), expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=5),
    st.sampled_from([1, 5, 8]),
    st.sampled_from([1, 3, 8]),
    st.booleans(),
)
def test_each_row_meets_its_own_expert(counts, inputs, outputs, fused):
    """torch's fused op also runs on a CPU, so the padding that a GPU needs is tested here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouped, "_is_fused", lambda x: fused and len(x))
        compare(counts, inputs, outputs, 1e-5, dtype=torch.float32)


@pytest.mark.parametrize("counts", [[2, 0, 3], [0, 0, 0]])
def test_the_compilers_form_of_the_bias_is_the_same(counts):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((sum(counts), 1), (3, 4))]
    grad = torch.randn(sum(counts), 4, dtype=torch.float64)
    outputs = [form(*inputs, torch.tensor(counts)) for form in (grouped.grouped_bias, grouped._BiasInPlainOps.apply)]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, inputs, grad)) for y in outputs], rtol=0, atol=1e-12)


def test_the_op_is_registered_soundly():
    arguments = (
        torch.randn(5, 4, requires_grad=True),
        torch.randn(3, 2, 4, requires_grad=True),
        torch.tensor([2, 0, 3]),
    )
    assert set(torch.library.opcheck(grouped_linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("before", [1, 2, 3])
def test_an_experts_bits_do_not_depend_on_the_rows_and_experts_before_it(before):
    torch.manual_seed(0)
    x, weight, grad = torch.randn(before + 3, 19), torch.randn(3, 21, 19), torch.randn(before + 3, 21)

    def of(x, weight, grad, sizes):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = grouped_linear(x, weight, torch.tensor(sizes))
        dx, dweight = torch.autograd.grad(y, (x, weight), grad.clone())
        return y[-3:], dx[-3:], dweight[-2:]

    alone = of(x[before:], weight[1:], grad[before:], [1, 2])
    assert all(map(torch.equal, of(x, weight, grad, [before, 1, 2]), alone))
