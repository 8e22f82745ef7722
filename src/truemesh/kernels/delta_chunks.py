"""The gated delta rule a chunk of tokens at a time, in matmuls, with one state for each chunk.

Within a chunk that starts from the state S, token i writes k_i u_i into the state. With `pair`, `entering` and
`leaving` for the decay from one token to another, from the start and to the end:

    u   = (1 + beta * pair * k k')^-1 beta (v - entering * k S)      (strictly below the diagonal)
    out = entering * q S + (pair * q k') u
    S   = entering[-1] * S + k' (leaving * u)

A decay across the start of a document is zero, so chunks need not line up with documents.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.kernels.places import is_first
from truemesh.kernels.precision import sum_dtype


def chunk_size(key_width: int, tokens: int) -> int:
    """Work within a chunk grows with its size, and work on the states falls with it."""
    return min(64, max(32, key_width // 2), tokens)


class _Chunks:
    """Tensors are [chunks, rows * heads, tokens of a chunk, ...]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> None:
        self.rows, self.tokens, heads = decay.shape
        self.dtype, self.size = sum_dtype(v.dtype), chunk_size(k.shape[-1], self.tokens)
        self.q, self.k, self.v = map(self.cut, (*for_each_head(q, k, v), v))
        # In powers of two: on a CPU, exp is many times slower where its result is zero, and exp2 is not.
        self.beta, total = self.cut(beta.unsqueeze(-1)), self.cut(decay.unsqueeze(-1)).cumsum(2) / math.log(2)
        document = self.cut(is_first(places)[..., None, None]).cumsum(2).unsqueeze(2)
        apart = torch.ones(self.size, self.size, dtype=torch.bool, device=v.device).triu(1) | (document != document.mT)
        self.pair = total - total.mT
        self.pair.unflatten(1, (-1, heads)).add_(torch.where(apart, -torch.inf, 0))
        self.pair.exp2_()
        self.entering = (total.exp2().unflatten(1, (-1, heads)) * (document == 0)).flatten(1, 2)
        self.leaving, self.kept = self.pair[:, :, -1:].mT, self.entering[:, :, -1:]

        self.key_pairs = (self.k @ self.k.mT).mul_(self.pair)
        self.scores = (self.q @ self.k.mT).mul_(self.pair)
        self.inverse = _inverse(self.key_pairs * self.beta)
        self.leaving_keys, self.reading = self.k * self.leaving, -self.beta * self.entering

        self.states, self.written = self.zero_states(first=0), torch.empty_like(self.v)
        for index, state in enumerate(self.states):
            error = self.v[index] * self.beta[index]
            if index:
                error.addcmul_(self.k[index] @ state, self.reading[index])
            torch.bmm(self.inverse[index], error, out=self.written[index])
            if index + 1 < len(self.states):
                following = torch.mul(state, self.kept[index], out=self.states[index + 1])
                following.baddbmm_(self.leaving_keys[index].mT, self.written[index])

    def zero_states(self, first: int) -> Tensor:
        """A state for each chunk, of which only the `first` is filled."""
        states = self.k.new_empty(*self.k.shape[:2], self.k.shape[3], self.v.shape[3])
        states[first] = 0
        return states

    def cut(self, x: Tensor) -> Tensor:
        if extra := -self.tokens % self.size:
            x = F.pad(x, (0, 0, 0, 0, 0, extra))
        x = x.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4)
        return x.to(self.dtype, memory_format=torch.contiguous_format).contiguous().flatten(1, 2)

    def join(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.rows, -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.tokens]


def for_each_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The queries and keys, with a head for each of the values'."""
    return [t if t.shape[2] == v.shape[2] else t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k)]


def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    c = _Chunks(q, k, v, decay, beta, places)
    return c.join(_add_product((c.q @ c.states).mul_(c.entering), c.scores, c.written))


def backward(grad: Tensor, *inputs: Tensor, places: Tensor) -> list[Tensor]:
    """The gradients of the forward's first five arguments."""
    q, k, v, decay, beta = inputs
    c = _Chunks(q, k, v, decay, beta, places)
    grad = c.cut(grad)
    dwritten, derror = c.scores.mT @ grad, torch.empty_like(grad)
    # Of the state that each chunk leaves.
    dstates = c.zero_states(first=-1)
    for index in reversed(range(len(dstates))):
        if index + 1 < len(dstates):
            dwritten[index].baddbmm_(c.leaving_keys[index], dstates[index])
        torch.bmm(c.inverse[index].mT, dwritten[index], out=derror[index])
        if index:
            earlier = torch.mul(dstates[index], c.kept[index], out=dstates[index - 1])
            earlier.baddbmm_(c.q[index].mT, grad[index] * c.entering[index])
            earlier.baddbmm_(c.k[index].mT, derror[index] * c.reading[index])

    dscores, dsystem = grad @ c.written.mT, (derror @ c.written.mT).tril_(-1).neg_()
    dq = (grad @ c.states.mT).mul_(c.entering)
    by_reading, by_leaving = (derror @ c.states.mT).mul_(c.entering), (c.written @ dstates.mT).mul_(c.leaving)
    read, left = _dot(by_reading, c.k), _dot(by_leaving, c.k)
    system_terms = dsystem * c.key_pairs
    dbeta = _dot(derror, c.v) - read + system_terms.sum(-1, keepdim=True)

    # Every decay is the exponential of a difference of running totals.
    pair_terms = system_terms.mul_(c.beta).addcmul_(dscores, c.scores)
    dtotal = (pair_terms.sum(-1) - pair_terms.sum(-2)).unsqueeze(-1) + _dot(dq, c.q) - c.beta * read - left
    dtotal[:, :, -1:] += left.sum(2, keepdim=True) + c.kept * _dot(c.states, dstates).sum(2, keepdim=True)

    dscores, dsystem = dscores.mul_(c.pair), dsystem.mul_(c.pair).mul_(c.beta)
    dk = by_leaving.addcmul_(by_reading, c.beta, value=-1)
    dk = _add_product(_add_product(dk, dscores.mT, c.q), dsystem + dsystem.mT, c.k)
    dq = _add_product(dq, dscores, c.k)
    ddecay = dtotal.flip(2).cumsum(2).flip(2)
    dq, dk = c.join(dq), c.join(dk)
    if q.shape[2] != v.shape[2]:
        dq, dk = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (dq, dk))
    return [dq, dk, c.join(derror.mul_(c.beta)), c.join(ddecay).squeeze(-1), c.join(dbeta).squeeze(-1)]


def _inverse(system: Tensor) -> Tensor:
    """Of one plus what `system` has strictly below its diagonal."""
    identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
    return torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return total
