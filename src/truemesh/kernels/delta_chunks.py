"""The gated delta rule a chunk of tokens at a time, in matmuls, with one state for each chunk.

Within a chunk that starts from the state S, token i writes k_i u_i into the state. With `pair`, `entering` and
`leaving` for the decay from one token to another, from the start and to the end:

    u   = (1 + beta * pair * k k')^-1 beta (v - entering * k S)      (strictly below the diagonal)
    out = entering * q S + (pair * q k') u
    S   = entering[-1] * S + k' (leaving * u)

A decay across the start of a document is zero, so chunks need not line up with documents, unless there are
branches (see `chunking`).
"""

import math

import torch
from torch import Tensor

from truemesh.kernels.chunking import Chunking, Index, TreeChunking, chunking_of, tree_chunking
from truemesh.kernels.places import is_first, on_host
from truemesh.kernels.precision import sum_dtype

_LONGEST_CHUNK = 64


def chunk_size(key_width: int, tokens: int) -> int:
    """Work within a chunk grows with its size, and work on the states falls with it."""
    return min(_LONGEST_CHUNK, max(32, key_width // 2), tokens)


class _Chunks:
    """Tensors are [chunks, rows * heads, tokens of a chunk, ...]."""

    def __init__(self, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor, plan: Chunking) -> None:
        self.plan, self.dtype, self.heads = plan, sum_dtype(v.dtype), v.shape[2]
        self.k, self.v = self.cut(for_each_head(k, v)), self.cut(v)
        # In powers of two: on a CPU, exp is many times slower where its result is zero, and exp2 is not.
        self.beta, total = self.cut(beta.unsqueeze(-1)), self.cut(decay.unsqueeze(-1)).cumsum(2) / math.log(2)
        document = self.cut(is_first(places)[..., None, None]).cumsum(2).unsqueeze(2)
        apart = torch.ones(plan.size, plan.size, dtype=torch.bool, device=v.device).triu(1) | (document != document.mT)
        self.pair = total - total.mT
        self.pair.unflatten(1, (-1, self.heads)).add_(torch.where(apart, -torch.inf, 0))
        self.pair.exp2_()
        self.entering = (total.exp2().unflatten(1, (-1, self.heads)) * (document == 0)).flatten(1, 2)
        self.leaving, self.kept = self.pair[:, :, -1:].mT, self.entering[:, :, -1:]

        self.key_pairs = (self.k @ self.k.mT).mul_(self.pair)
        self.inverse = _inverse(self.key_pairs * self.beta)
        self.leaving_keys, self.reading = self.k * self.leaving, -self.beta * self.entering

        self.states = self.k.new_empty(*self.k.shape[:2], k.shape[3], v.shape[3])
        self.written, roots = torch.empty_like(self.v), slice(plan.roots)
        self.states[roots] = 0
        for chunks, parents in [(roots, None), *plan.steps]:
            error = self.v[chunks] * self.beta[chunks]
            if parents is not None:
                error.addcmul_(self.k[chunks] @ self.left_by(parents, out=self.states[chunks]), self.reading[chunks])
            torch.matmul(self.inverse[chunks], error, out=self.written[chunks])

    def left_by(self, chunks: Index, out: Tensor | None = None) -> Tensor:
        """The states after them."""
        state = torch.mul(self.states[chunks], self.kept[chunks], out=out)
        return _add_product(state, self.leaving_keys[chunks].mT, self.written[chunks])

    def queries_and_scores(self, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q = self.cut(for_each_head(q, v))
        return q, (q @ self.k.mT).mul_(self.pair)

    def cut(self, x: Tensor) -> Tensor:
        x = self.plan.cut(x).permute(1, 0, 3, 2, 4)
        return x.to(self.dtype, memory_format=torch.contiguous_format).contiguous().flatten(1, 2)

    def join(self, x: Tensor) -> Tensor:
        return self.plan.join(x.unflatten(1, (-1, self.heads)).permute(1, 0, 3, 2, 4))


def for_each_head(x: Tensor, v: Tensor) -> Tensor:
    """Queries or keys, with a head for each of the values'."""
    return x if x.shape[-2] == v.shape[-2] else x.repeat_interleave(v.shape[-2] // x.shape[-2], -2)


def _chunks(k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> _Chunks:
    return _Chunks(k, v, decay, beta, places, chunking_of(places, chunk_size(k.shape[3], k.shape[1])))


def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    c = _chunks(k, v, decay, beta, places)
    q, scores = c.queries_and_scores(q, v)
    return c.join(_add_product((q @ c.states).mul_(c.entering), scores, c.written))


def final_states(k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    plan = tree_chunking(on_host(places), chunk_size(k.shape[3], k.shape[1]), places.device)
    return _Chunks(k, v, decay, beta, places, plan).left_by(plan.ends)


def backward(grad: Tensor, *inputs: Tensor, places: Tensor) -> list[Tensor]:
    """The gradients of the forward's first five arguments."""
    q, k, v, decay, beta = inputs
    c = _chunks(k, v, decay, beta, places)
    plan, grad, (queries, scores) = c.plan, c.cut(grad), c.queries_and_scores(q, v)
    dwritten, derror = scores.mT @ grad, torch.empty_like(grad)
    # Of the state that each chunk leaves. In a tree, a chunk at any depth may have nothing after it.
    dstates = torch.empty_like(c.states)
    dstates[0 if isinstance(plan, TreeChunking) else -1 :] = 0
    for number, (chunks, parents) in enumerate([*reversed(plan.steps), (slice(plan.roots), None)]):
        if number:
            _add_product(dwritten[chunks], c.leaving_keys[chunks], dstates[chunks])
        torch.matmul(c.inverse[chunks].mT, dwritten[chunks], out=derror[chunks])
        if parents is None:
            break
        # Several branches may have one parent.
        into = None if isinstance(parents, Tensor) else dstates[parents]
        earlier = torch.mul(dstates[chunks], c.kept[chunks], out=into)
        _add_product(earlier, queries[chunks].mT, grad[chunks] * c.entering[chunks])
        _add_product(earlier, c.k[chunks].mT, derror[chunks] * c.reading[chunks])
        if isinstance(parents, Tensor):
            dstates.index_add_(0, parents, earlier)

    dscores, dsystem = grad @ c.written.mT, (derror @ c.written.mT).tril_(-1).neg_()
    dq = (grad @ c.states.mT).mul_(c.entering)
    by_reading, by_leaving = (derror @ c.states.mT).mul_(c.entering), (c.written @ dstates.mT).mul_(c.leaving)
    read, left = _dot(by_reading, c.k), _dot(by_leaving, c.k)
    system_terms = dsystem * c.key_pairs
    dbeta = _dot(derror, c.v) - read + system_terms.sum(-1, keepdim=True)

    # Every decay is the exponential of a difference of running totals.
    pair_terms = system_terms.mul_(c.beta).addcmul_(dscores, scores)
    dtotal = (pair_terms.sum(-1) - pair_terms.sum(-2)).unsqueeze(-1) + _dot(dq, queries) - c.beta * read - left
    dtotal[:, :, -1:] += left.sum(2, keepdim=True) + c.kept * _dot(c.states, dstates).sum(2, keepdim=True)

    dscores, dsystem = dscores.mul_(c.pair), dsystem.mul_(c.pair).mul_(c.beta)
    dk = by_leaving.addcmul_(by_reading, c.beta, value=-1)
    dk = _add_product(_add_product(dk, dscores.mT, queries), dsystem + dsystem.mT, c.k)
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
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3))
    return total
