import pytest
import torch
import torch.nn.functional as F

from truemesh.kernels.norm import layer_norm, rms_norm


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 4, 1), (2, 0, 7)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_it_is_torchs(shape, is_frozen):
    torch.manual_seed(0)
    # Every other feature, as a gated attention's queries are.
    x = torch.randn(*shape, 2, dtype=torch.float64).transpose(0, 1)[..., 0].add(3).requires_grad_()
    weight, grad = torch.randn(shape[-1], dtype=torch.float64, requires_grad=not is_frozen), torch.randn_like(x)
    inputs = [x] if is_frozen else [x, weight]
    ours, theirs = rms_norm(x, weight, 1e-3), F.rms_norm(x, shape[-1:], weight, 1e-3)
    results = ([y, *torch.autograd.grad(y, inputs, grad)] for y in (ours, theirs))
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_input_may_be_wider_than_the_weight():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, dtype=torch.bfloat16, requires_grad=True)
    ours, theirs = rms_norm(x, weight, 1e-3), F.rms_norm(x, (8,), weight, 1e-3)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, weight]) for y in (ours, theirs)))


def test_a_layer_norm_in_bfloat16_is_float32s_rounded_once():
    draw = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(*shape, 8, generator=draw).bfloat16() for shape in ([5], [], []))
    wanted = F.layer_norm(x.float(), [8], weight.float(), bias.float(), 0.5)
    assert torch.equal(layer_norm(x, [8], weight, bias, 0.5), wanted.bfloat16())
