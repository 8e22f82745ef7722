"""Which keys each query sees, as rectangles that skip everything between documents.

A query sees the keys of its row and document; if causal, only those whose place is not above its own. The keys' places
must ascend within a row. Spans of keys count them with each branch written out (see `branches`).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truemesh._torch.attention import VarlenPlan
from truemesh.devices import send
from truemesh.kernels.branches import has_branches, ranges, written_out
from truemesh.kernels.places import DOCUMENT_STRIDE, HostPlaces, gathered_on_host, kept, on_host

# Bounds the queries of a tile that needs a mask, so that this does not grow with the square of a row.
_BLOCK = 256
# The CPU's flash kernel skips nothing within 512 keys. With fewer keys than this, small tiles that do are faster.
_FEW_KEYS = 768
_SMALL_BLOCK = 64


class Mask(NamedTuple):
    """All that decides which keys a query sees."""

    queries: HostPlaces
    keys: HostPlaces
    window: int | None = None
    causal: bool = True

    @classmethod
    def of(cls, query_places: Tensor, key_places: Tensor, window: int | None = None, causal: bool = True) -> "Mask":
        return cls(on_host(query_places), gathered_on_host(query_places, key_places), window, causal)


class Span(NamedTuple):
    """Tokens of the flattened rows. The same span of the next rectangle is `step` further on."""

    start: int
    length: int
    step: int

    def of(self, x: Tensor, count: int) -> Tensor:
        """[tokens, heads, ...] -> [count, heads, length, ...]"""
        return x[self.start :].unfold(0, self.length, self.step)[:count].movedim(-1, 2)


@dataclass(frozen=True)
class Tile:
    """`count` equal rectangles, of documents that follow each other. Each holds all the keys of its queries."""

    queries: Span
    keys: Span
    count: int = 1

    def of_queries(self, x: Tensor) -> Tensor:
        return self.queries.of(x, self.count)

    def of_keys(self, x: Tensor) -> Tensor:
        return self.keys.of(x, self.count)

    def is_plain_causal(self, window: int | None) -> bool:
        return self.queries.length == self.keys.length and (window is None or window >= self.keys.length)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """What to add to the scores. The last query and the last key are the same token."""
        queries, keys = self.queries.length, self.keys.length
        hidden = like.new_full((queries, keys), -torch.inf)
        later = hidden.triu(keys - queries + 1)
        return later if window is None else later.add_(hidden.tril_(keys - queries - window))


@kept
def plan_tiles(mask: Mask) -> tuple[Tile, ...]:
    """Cover every query once."""
    runs: list[tuple[Tile, int]] = []
    for start, length, own, first, end in _runs(mask).T.tolist():
        keys = Span(first, (own + length if mask.causal else end) - first, end - first)
        tile = Tile(Span(start, length, length), keys)
        if runs and _continues(runs[-1][0], tile):
            runs[-1] = replace(runs[-1][0], count=runs[-1][0].count + 1), runs[-1][1]
        else:
            runs.append((tile, own))
    return tuple(part for tile, own in runs for part in _parts(tile, own, mask))


def _continues(previous: Tile, tile: Tile) -> bool:
    following = previous.keys._replace(start=previous.keys.start + previous.count * previous.keys.step)
    return previous.queries.length == tile.queries.length and following == tile.keys


def _parts(tile: Tile, own: int, mask: Mask) -> Iterator[Tile]:
    """`own` is the first query's key."""
    queries, keys, window = tile.queries, tile.keys, mask.window
    small = mask.causal and min(keys.length, window or keys.length) < _FEW_KEYS
    if not small and (not mask.causal or tile.is_plain_causal(window)):
        yield tile
        return
    size = _SMALL_BLOCK if small else _BLOCK
    for offset in range(0, queries.length, size):
        block = min(size, queries.length - offset)
        oldest = keys.start if window is None else max(keys.start, own + offset - window + 1)
        end = own + offset + block if mask.causal else keys.start + keys.length
        yield Tile(Span(queries.start + offset, block, queries.step), Span(oldest, end - oldest, keys.step), tile.count)


@kept
def plan_varlen(mask: Mask, device: torch.device) -> VarlenPlan:
    """For a kernel that does all of a batch's documents in one call."""
    _, lengths, own, first, end = _runs(mask)
    if mask.causal:
        first, end = first if mask.window is None else np.maximum(first, own - mask.window + 1), own + lengths
    bounds = np.pad(np.cumsum([lengths, end - first], 1), ((0, 0), (1, 0)))
    tokens = written_out(mask.keys)[0][ranges(first, end - first)]
    is_all = np.array_equal(tokens, np.arange(np.prod(mask.keys.shape)))
    keys = None if is_all else send(torch.from_numpy(tokens), device)
    query_bounds, key_bounds = send(torch.from_numpy(bounds).int(), device)
    # Told of single queries, the kernel would take a path for generation.
    longest = max(2, int(lengths.max())), max(2, int((end - first).max()))
    return VarlenPlan((query_bounds, key_bounds, *longest), keys, mask.window, mask.causal)


def keys_seen(mask: Mask) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each query: its document's first key, and the start and the end of the keys that it sees."""
    _, lengths, own, first, end = _runs(mask)
    first, end = np.repeat(first, lengths), np.repeat(end, lengths)
    if not mask.causal:
        return first, first, end
    end = np.minimum(end, ranges(own + 1, lengths))
    return first, first if mask.window is None else np.maximum(first, end - mask.window), end


@kept
def keys_of_tiles(keys: HostPlaces, device: torch.device) -> Tensor | None:
    """Which token each key of the tiles is, unless it is that very one."""
    return send(torch.from_numpy(written_out(keys)[0]), device) if has_branches(keys) else None


def picked(x: Tensor, keys: Tensor | None) -> Tensor:
    return x if keys is None else x.index_select(0, keys)


def summed_back(grad: Tensor, keys: Tensor | None, count: int) -> Tensor:
    """The gradient of `picked`. A prompt's key has a term from each answer."""
    return grad if keys is None else grad.new_zeros(count, *grad.shape[1:]).index_add_(0, keys, grad)


def _runs(mask: Mask) -> np.ndarray:
    """Of each run of queries: its start, its length, its first query's key, and its document's first key and end."""
    queries, keys = mask.queries.flattened(), written_out(mask.keys)[1]
    starts = np.flatnonzero(np.diff(queries, prepend=-2) != 1)
    documents = queries[starts] // DOCUMENT_STRIDE * DOCUMENT_STRIDE
    among_keys = np.searchsorted(keys, [queries[starts], documents, documents + DOCUMENT_STRIDE])
    return np.stack([starts, np.diff(starts, append=len(queries)), *among_keys])
