"""Mamba-2's scan a chunk of tokens at a time, in matmuls, with one state for each chunk.

Within a chunk that starts from the state S, and with `pair`, `entering` and `leaving` for the decay from one token to
another, from the start and to the end:

    out = x (pair * B C') + entering * S C'
    S   = entering[-1] * S + (leaving * x) B

A decay across the start of a document is zero, so chunks need not line up with documents, unless there are
branches (see `chunking`).
"""

import math

import torch
from torch import Tensor

from truemesh.kernels.chunking import Chunking, chunking_of, tree_chunking
from truemesh.kernels.places import is_first, on_host
from truemesh.kernels.precision import sum_dtype

_LONGEST_CHUNK = 128


def chunk_size(state_size: int, tokens: int) -> int:
    """Work within a chunk grows with its size, and work on the states falls with it."""
    return min(_LONGEST_CHUNK, max(32, state_size // 2), tokens)


class _Chunks:
    """Tensors are [chunks, rows, groups, heads, features, tokens of a chunk]. `B` and `C` have no heads.

    With the tokens last, the heads of a group lie as one matrix, and share each matmul with `B` and `C`.
    """

    def __init__(self, x: Tensor, decay: Tensor, B: Tensor, places: Tensor, plan: Chunking, wanted: int) -> None:
        """`wanted` is how many of the first chunks need the state that they leave."""
        self.plan, self.dtype = plan, sum_dtype(x.dtype)
        self.x, self.B = self.cut(x), self.cut(B)
        # In powers of two: on a CPU, exp is many times slower where its result is zero, and exp2 is not.
        total = self.cut(decay.unsqueeze(-1)).cumsum(-1) / math.log(2)
        document = self.cut(is_first(places)[..., None, None, None]).cumsum(-1)
        apart = torch.ones(plan.size, plan.size, dtype=torch.bool, device=x.device).tril(-1) | (document != document.mT)
        # [from, to].
        self.pair = (total - total.mT).add_(torch.where(apart, -torch.inf, 0)).exp2_()

        self.entering = total.exp2() * (document == 0)
        self.leaving = self.pair[:wanted, ..., -1:].mT.clone(memory_format=torch.contiguous_format)
        self.kept = self.entering[..., -1:]
        self.written = self.x[:wanted] * self.leaving
        self.states = _by_group(self.written, self.B[:wanted].mT)
        self.steps = plan.steps[:-1] if wanted == plan.continued else plan.steps
        for chunks, parents in self.steps:
            self.states[chunks].addcmul_(self.states[parents], self.kept[chunks])

    def cut(self, x: Tensor) -> Tensor:
        x = self.plan.cut(x).movedim((1, 2), (0, -1))
        return x.to(self.dtype, memory_format=torch.contiguous_format).contiguous()

    def join(self, x: Tensor) -> Tensor:
        return self.plan.join(x.movedim((0, -1), (1, 2)))


def _chunks(x: Tensor, decay: Tensor, B: Tensor, places: Tensor) -> _Chunks:
    plan = chunking_of(places, chunk_size(B.shape[3], B.shape[1]))
    return _Chunks(x, decay, B, places, plan, plan.continued)


def forward(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> Tensor:
    c = _chunks(x, decay, B, places)
    C, later = c.cut(C), slice(c.plan.roots, None)
    out = c.x @ c.pair.mul_((c.B.mT @ C).unsqueeze(3))
    out[later].addcmul_(_by_group(c.states[c.plan.parents], C[later]), c.entering[later])
    return c.join(out)


def final_states(x: Tensor, decay: Tensor, B: Tensor, places: Tensor) -> Tensor:
    plan = tree_chunking(on_host(places), chunk_size(B.shape[3], B.shape[1]), places.device)
    return _Chunks(x, decay, B, places, plan, plan.count).states[plan.ends, 0]


def backward(grad: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> list[Tensor]:
    """The gradients of the forward's first four arguments."""
    c = _chunks(x, decay, B, places)
    plan, grad, C = c.plan, c.cut(grad), c.cut(C)
    scores = (c.B.mT @ C).unsqueeze(3)

    # Within the chunks. Every decay is the exponential of a difference of running totals.
    terms = (c.x.mT @ grad).mul_(c.pair)
    dscores = terms.sum(3)
    dB, dC = C @ dscores.mT, c.B @ dscores
    terms.mul_(scores.triu(1))  # a token's own term would only cancel
    dtotal = (terms.sum(-2) - terms.sum(-1)).unsqueeze(-2)
    del terms
    dx = grad @ c.pair.mul_(scores).mT

    # Through the states.
    later, continued, between = slice(plan.roots, None), slice(plan.continued), slice(plan.roots, plan.continued)
    entered, dread = c.states[plan.parents], grad[later] * c.entering[later]
    dC[later] += entered.flatten(3, 4).mT @ dread.flatten(3, 4)
    dtotal[later] += _by_group(entered, C[later]).mul_(dread).sum(-2, keepdim=True)
    dstates = plan.summed_by_parent(_by_group(dread, C[later].mT))
    for chunks, parents in reversed(c.steps):
        if isinstance(parents, Tensor):  # several branches may have one parent
            dstates.index_add_(0, parents, dstates[chunks] * c.kept[chunks])
        else:
            dstates[parents].addcmul_(dstates[chunks], c.kept[chunks])
    dB[continued] += dstates.flatten(3, 4).mT @ c.written.flatten(3, 4)
    dwritten = _by_group(dstates, c.B[continued])
    dx[continued].addcmul_(dwritten, c.leaving)
    left = dwritten.mul_(c.written).sum(-2, keepdim=True)
    dtotal[continued] -= left
    dtotal[continued, ..., -1:] += left.sum(-1, keepdim=True)
    carried = dstates[later].mul_(entered[: len(dstates[later])]).sum((-2, -1), keepdim=True)
    dtotal[between, ..., -1:] += c.kept[between] * carried

    ddecay = dtotal.flip(-1).cumsum(-1).flip(-1)
    return [c.join(dx), c.join(ddecay).squeeze(-1), c.join(dB), c.join(dC)]


def _by_group(of_heads: Tensor, shared: Tensor) -> Tensor:
    return (of_heads.flatten(3, 4) @ shared).unflatten(3, of_heads.shape[3:5])
