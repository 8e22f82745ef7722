"""A loss that runs in the caller's process. The ranks send it log-probabilities, and get back its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from truemesh.errors import InputError


class Gradient(NamedTuple):
    loss: float
    # By the numbers of the rows. One that the loss does not use is left out.
    of_rows: dict[int, Tensor]


class CallersLoss:
    """Answers None once the function has failed, so that the ranks can finish what they have begun."""

    def __init__(self, function: Callable[..., object], is_per_row: bool) -> None:
        if not callable(function):
            raise InputError(f"A loss must be a function, not a {type(function).__name__}.")
        self.function, self.is_per_row = function, is_per_row
        self.failure: BaseException | None = None
        self._terms: list[Tensor] = []

    def __call__(self, logprobs: dict[int, Tensor]) -> Gradient | None:
        try:
            return None if self.failure else self._gradient(logprobs)
        except BaseException as error:
            self.failure = error
            return None

    def of_documents(self, by_row: Callable[[list[Tensor]], list[Tensor]]) -> "CallersLoss":
        """For rows of several documents. Those may be on different ranks, so all rows are gathered first."""

        def loss(logprobs: list[Tensor]) -> object:
            rows = by_row(logprobs)
            if self.is_per_row:
                return sum(_checked(self.function(row, number)) for number, row in enumerate(rows))
            return self.function(rows)

        return CallersLoss(loss, is_per_row=False)

    def reach_callers_parameters(self) -> None:
        """Once the call has succeeded, so that a failed one leaves their gradients alone too."""
        if self._terms:
            torch.autograd.backward(self._terms)

    @torch.enable_grad()
    def _gradient(self, logprobs: dict[int, Tensor]) -> Gradient:
        leaves = {number: logprobs[number].clone().requires_grad_() for number in sorted(logprobs)}
        # Copies again, which the function may change in place.
        given = {number: leaf.clone() for number, leaf in leaves.items()}
        if self.is_per_row:
            terms = [_checked(self.function(row, number)) for number, row in given.items()]
        else:
            terms = [_checked(self.function(list(given.values())))]
        grads = {}
        if differentiable := [term for term in terms if term.requires_grad]:
            # The graph is kept, since a part that the function closes over may serve other rows too.
            found = torch.autograd.grad(differentiable, [*leaves.values()], retain_graph=True, allow_unused=True)
            grads = {number: grad for number, grad in zip(leaves, found, strict=True) if grad is not None}
            self._terms += differentiable
        if not (grads or self.is_per_row):
            raise InputError(
                "The loss has no gradient with respect to the log-probabilities. Is it detached from them?"
            )
        if bad := [number for number, grad in grads.items() if not grad.isfinite().all()]:
            raise InputError(f"The loss's gradient with respect to rows[{bad[0]}] is not finite.")
        return Gradient(sum(term.item() for term in terms), grads)


def _checked(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        found = f"a {loss.dtype} tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise InputError(f"The loss must be a scalar floating-point tensor, and is {found}.")
    if not loss.isfinite():
        raise InputError(f"The loss is {loss.item()}, which is not finite.")
    return loss
