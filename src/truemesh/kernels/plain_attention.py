"""Attention in plain matmuls, for the devices, dtypes and heads that have no flash kernel. Operands are as in `tiled`.

A block of queries may hold several documents. That multiplies more than is needed, but a GPU would otherwise spend its
time waiting for the host to launch each document's kernels.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from truemesh.devices import send, tensor_cores_for
from truemesh.kernels.places import kept
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import Mask, keys_of_tiles, keys_seen, picked, summed_back

# Queries whose scores exist at a time.
_BLOCK = 512


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))
    k, v = (_by_head(picked(t, keys_of_tiles(mask.keys, q.device))) for t in (k, v))
    with tensor_cores_for(q):
        for rows, keys, unseen in _blocks(mask, q.device):
            scores = _scores(_by_key_head(q[rows], k) * scale, k[:, keys], unseen)
            total = scores.logsumexp(-1, keepdim=True)
            _put(lse[rows].unsqueeze(-1), total)
            _put(out[rows], scores.sub_(total).exp_() @ v[:, keys])
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq, count, tokens = q.new_empty(q.shape), len(k), keys_of_tiles(mask.keys, q.device)
    k, v = _by_head(picked(k, tokens)), _by_head(picked(v, tokens))
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    with tensor_cores_for(q):
        for rows, keys, unseen in _blocks(mask, q.device):
            queries, grads, outs, total = (_by_key_head(t[rows], k) for t in (q, grad, out, lse.unsqueeze(-1)))
            queries = queries * scale
            weights = _scores(queries, k[:, keys], unseen).sub_(total).exp_()
            dscores = (grads @ v[:, keys].mT).sub_((grads * outs).sum(-1, keepdim=True)).mul_(weights)
            _put(dq[rows], (dscores @ k[:, keys]).mul_(scale))
            dk[:, keys].baddbmm_(dscores.mT, queries)
            dv[:, keys].baddbmm_(weights.mT, grads)
    dk, dv = (summed_back(t.transpose(0, 1).contiguous(), tokens, count) for t in (dk, dv))
    return dq, dk, dv


def _blocks(mask: Mask, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each one's queries, the keys that any of them sees, and which of those each does not see."""
    starts, ends, bounds = _bounds(mask, device)
    for first in range(0, len(starts), _BLOCK):
        rows = slice(first, first + _BLOCK)
        keys = slice(int(starts[rows].min()), int(ends[rows].max()))
        index, (start, end) = torch.arange(keys.start, keys.stop, device=device), bounds[:, rows, None]
        yield rows, keys, (index < start) | (index >= end)


@kept
def _bounds(mask: Mask, device: torch.device) -> tuple[np.ndarray, np.ndarray, Tensor]:
    _, starts, ends = keys_seen(mask)
    return starts, ends, send(torch.from_numpy(np.stack([starts, ends])), device)


def _scores(queries: Tensor, keys: Tensor, unseen: Tensor) -> Tensor:
    scores = queries @ keys.mT
    scores.unflatten(1, (len(unseen), -1)).masked_fill_(unseen.unsqueeze(1), -torch.inf)
    return scores


def _by_head(x: Tensor) -> Tensor:
    """[heads, tokens, ...], in the precision of sums."""
    return x.transpose(0, 1).to(sum_dtype(x.dtype), memory_format=torch.contiguous_format).contiguous()


def _by_key_head(x: Tensor, keys: Tensor) -> Tensor:
    """[key heads, tokens * their query heads, width], so that the query heads of a key head share a matmul."""
    return _by_head(x.unflatten(1, (len(keys), -1))).flatten(1, 2)


def _put(into: Tensor, by_key_head: Tensor) -> None:
    into.unflatten(1, (len(by_key_head), -1)).copy_(by_key_head.unflatten(1, (len(into), -1)).transpose(0, 1))
