import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import ThreadpoolController

from truemesh import _torch
from truemesh.kernels import blas
from truemesh.kernels.blas import fastest_matmul

CPU = torch.device("cpu")
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "a slice": lambda x: x.repeat(2, 2)[len(x) :, x.shape[1] :],
    "every other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "one row repeated": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(scope="module")
def products():
    """As on an AMD processor, for matrices of any size. Has an item for each product that NumPy made."""
    made, multiply, threads = [], blas._multiply, torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        libraries = ThreadpoolController()
        patch.setattr(blas, "better_blas", lambda: libraries)
        patch.setattr(blas, "_SMALLEST", 1)
        patch.setattr(blas, "_multiply", lambda *operands: made.append(multiply(*operands)))
        yield made
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(st.tuples(*[st.integers(0, 9)] * 3), st.tuples(*[st.sampled_from(list(LAYOUTS.values()))] * 2), st.booleans())
def test_any_layout_gives_the_product(products, dtype, sizes, layouts, into):
    torch.manual_seed(0)
    left, right = (layout(torch.randn(sizes[at : at + 2], dtype=dtype)) for at, layout in enumerate(layouts))
    out = torch.full((sizes[2], sizes[0]), torch.nan, dtype=dtype).T if into else None
    with fastest_matmul(CPU, dtype):
        got = torch.mm(left, right, out=out)
    torch.testing.assert_close(out if into else got, left @ right)


def test_it_serves_the_backward_and_leaves_no_trace(products):
    x, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    products.clear()
    with fastest_matmul(CPU, torch.float32):
        got = torch.autograd.grad(torch.nn.functional.linear(x, weight).square().sum(), (x, weight))
    torch.testing.assert_close(got, torch.autograd.grad((x @ weight.T).square().sum(), (x, weight)))
    assert len(products) == 3
    assert weight.untyped_storage().resizable()


@pytest.mark.filterwarnings("error")
def test_errors_and_other_dtypes_are_as_in_torch(products):
    x = torch.full((2, 3), 1e30)
    with fastest_matmul(CPU, torch.float32):
        assert (x @ x.T).isinf().all()
        assert (x.double() @ x.double().T).isfinite().all()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
        with pytest.raises(RuntimeError, match="same dtype"):
            x @ x.double().T


def test_a_varying_size_is_compiled_once(products):
    before, product = _torch.compiled_graph_count(), torch.compile(torch.mm, backend="aot_eager", dynamic=True)
    with pytest.MonkeyPatch.context() as patch, fastest_matmul(CPU, torch.float32):
        patch.setattr(blas, "_SMALLEST", 100)
        for rows in (5, 50):
            assert (product(torch.ones(rows, 3), torch.ones(3, 4)) == 3).all()
    assert _torch.compiled_graph_count() == before + 1
