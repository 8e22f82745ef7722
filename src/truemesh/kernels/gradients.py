"""The backward of an op whose kernel has only autograd's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truemesh import _torch


def by_autograd(forward: Callable[..., Tensor], grad: Tensor, inputs: list[Tensor], places: Tensor) -> list[Tensor]:
    # Hooks of its own, or what it saves would go to those of a recomputed block around it.
    with _torch.autograd_inside_an_op(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = forward(*inputs, places)
        return list(torch.autograd.grad(out, inputs, grad.to(out.dtype)))
