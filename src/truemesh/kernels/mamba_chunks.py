"""Mamba-2's scan a chunk of tokens at a time, in matmuls, with one state for each chunk.

Within a chunk that starts from the state S, and with `pair`, `entering` and `leaving` for the decay from one token to
another, from the start and to the end:

    out = x (pair * B C') + entering * S C'
    S   = entering[-1] * S + (leaving * x) B

A decay across the start of a document is zero, so chunks need not line up with documents.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.kernels.places import is_first
from truemesh.kernels.precision import sum_dtype


def chunk_size(state_size: int, tokens: int) -> int:
    """Work within a chunk grows with its size, and work on the states falls with it."""
    return min(128, max(32, state_size // 2), tokens)


class _Chunks:
    """Tensors are [chunks, rows, groups, heads, features, tokens of a chunk]. `B` and `C` have no heads.

    With the tokens last, the heads of a group lie as one matrix, and share each matmul with `B` and `C`.
    """

    def __init__(self, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> None:
        self.tokens = x.shape[1]
        self.dtype, self.size = sum_dtype(x.dtype), chunk_size(B.shape[-1], self.tokens)
        self.x, self.B, self.C = map(self.cut, (x, B, C))
        # In powers of two: on a CPU, exp is many times slower where its result is zero, and exp2 is not.
        total = self.cut(decay.unsqueeze(-1)).cumsum(-1) / math.log(2)
        document = self.cut(is_first(places)[..., None, None, None]).cumsum(-1)
        apart = torch.ones(self.size, self.size, dtype=torch.bool, device=x.device).tril(-1) | (document != document.mT)
        # [from, to].
        self.pair = (total - total.mT).add_(torch.where(apart, -torch.inf, 0)).exp2_()
        self.scores = (self.B.mT @ self.C).unsqueeze(3)

        # The rest is for each border between two chunks.
        self.entering = (total.exp2() * (document == 0))[1:]
        self.leaving = self.pair[:-1, ..., -1:].mT.clone(memory_format=torch.contiguous_format)
        self.kept = self.entering[..., -1:]
        self.written = self.x[:-1] * self.leaving
        self.states = _by_group(self.written, self.B[:-1].mT)
        for index in range(1, len(self.states)):
            self.states[index].addcmul_(self.states[index - 1], self.kept[index - 1])

    def cut(self, x: Tensor) -> Tensor:
        if extra := -self.tokens % self.size:
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, extra))
        x = x.unflatten(1, (-1, self.size)).movedim((1, 2), (0, -1))
        return x.to(self.dtype, memory_format=torch.contiguous_format).contiguous()

    def join(self, x: Tensor) -> Tensor:
        return x.movedim((0, -1), (1, 2)).flatten(1, 2)[:, : self.tokens]


def forward(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> Tensor:
    c = _Chunks(x, decay, B, C, places)
    out = c.x @ c.pair.mul_(c.scores)
    out[1:].addcmul_(_by_group(c.states, c.C[1:]), c.entering)
    return c.join(out)


def backward(grad: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> list[Tensor]:
    """The gradients of the forward's first four arguments."""
    c = _Chunks(x, decay, B, C, places)
    grad = c.cut(grad)

    # Within the chunks. Every decay is the exponential of a difference of running totals.
    terms = (c.x.mT @ grad).mul_(c.pair)
    dscores = terms.sum(3)
    dB, dC = c.C @ dscores.mT, c.B @ dscores
    terms.mul_(c.scores.triu(1))  # a token's own term would only cancel
    dtotal = (terms.sum(-2) - terms.sum(-1)).unsqueeze(-2)
    del terms
    dx = grad @ c.pair.mul_(c.scores).mT

    # Through the states.
    dread = grad[1:] * c.entering
    dC[1:] += c.states.flatten(3, 4).mT @ dread.flatten(3, 4)
    dtotal[1:] += _by_group(c.states, c.C[1:]).mul_(dread).sum(-2, keepdim=True)
    dstates = _by_group(dread, c.C[1:].mT)
    for index in reversed(range(1, len(dstates))):
        dstates[index - 1].addcmul_(dstates[index], c.kept[index - 1])
    dB[:-1] += dstates.flatten(3, 4).mT @ c.written.flatten(3, 4)
    dwritten = _by_group(dstates, c.B[:-1])
    dx[:-1].addcmul_(dwritten, c.leaving)
    left = dwritten.mul_(c.written).sum(-2, keepdim=True)
    dtotal[:-1] -= left
    dtotal[:-1, ..., -1:] += left.sum(-1, keepdim=True)
    dtotal[1:-1, ..., -1:] += c.kept[:-1] * dstates[1:].mul_(c.states[:-1]).sum((-2, -1), keepdim=True)

    ddecay = dtotal.flip(-1).cumsum(-1).flip(-1)
    return [c.join(dx), c.join(ddecay).squeeze(-1), c.join(dB), c.join(dC)]


def _by_group(of_heads: Tensor, shared: Tensor) -> Tensor:
    return (of_heads.flatten(3, 4) @ shared).unflatten(3, of_heads.shape[3:5])
