import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from truemesh.batch import Batch
from truemesh.launch.local import launch
from truemesh.layers.head import Head
from truemesh.layers.parameter import constant
from truemesh.spmd import Mesh

TOKENS, VOCABULARY, WIDTH, CHUNK = 40, 101, 4, 6


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def _chunked_loss():
    mesh = Mesh.connect(tp=2, sequence_parallel=False)
    torch.manual_seed(0)
    # Logits far below zero, where a padded column left at zero would take all the probability.
    x = (torch.randn(2, TOKENS // 2, WIDTH, dtype=torch.float64) + 30).requires_grad_()
    weight = (torch.randn(VOCABULARY, WIDTH, dtype=torch.float64) - 10).requires_grad_()
    targets = torch.randint(VOCABULARY, x.shape[:2]).where(torch.rand(x.shape[:2]) < 0.7, -100)
    expected = F.cross_entropy((x @ weight.T).flatten(0, 1), targets.flatten(), reduction="sum")
    expected_dx, expected_dweight = torch.autograd.grad(expected * 0.3, (x, weight))

    def own(whole):
        return F.pad(whole.detach(), (0, 0, 0, 1)).chunk(2)[mesh.tp.rank]

    head = Head(mesh, VOCABULARY, WIDTH, constant(0))
    head.weight, head.chunk = torch.nn.Parameter(own(weight)), CHUNK
    with LargestTensor() as largest:
        loss = head(x, Batch(targets, targets, targets, targets))
        (loss * 0.3).backward()
    torch.testing.assert_close((loss, x.grad, head.weight.grad), (expected, expected_dx, own(expected_dweight)))
    return largest.elements


def test_the_loss_is_exact_and_holds_one_chunk_of_one_slice_of_the_logits():
    assert launch(_chunked_loss, 2, "cpu") == CHUNK * (VOCABULARY + 1) // 2
