"""Which keys each query sees, as rectangles that skip everything between documents.

A token's *place* is `document * DOCUMENT_STRIDE + position`. A query sees the keys of its row and document; if
causal, only those whose place is not above its own. The keys' places must ascend within a row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

DOCUMENT_STRIDE = 1 << 24
_ROW_STRIDE = 1 << 48
# Bounds the queries of a tile that needs a mask or a score matrix, so that neither grows with the square of a row.
_BLOCK = 256


class Sight(NamedTuple):
    """All that decides which keys a query sees."""

    query_places: Tensor
    key_places: Tensor
    window: int | None = None
    causal: bool = True


@dataclass(frozen=True)
class Tile:
    """`count` equal rectangles, one after another in the flattened rows. Each holds all the keys of its queries."""

    query_start: int
    queries: int
    key_start: int
    keys: int
    count: int = 1

    def of_queries(self, x: Tensor) -> Tensor:
        """[tokens, heads, ...] -> [count, heads, queries, ...]"""
        return _cut(x, self.query_start, self.queries, self.count)

    def of_keys(self, x: Tensor) -> Tensor:
        return _cut(x, self.key_start, self.keys, self.count)

    def is_plain_causal(self, window: int | None) -> bool:
        return self.queries == self.keys and (window is None or window >= self.keys)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """What to add to the scores. The last query and the last key are the same token."""
        query = torch.arange(self.keys - self.queries, self.keys, device=like.device)
        distance = query[:, None] - torch.arange(self.keys, device=like.device)
        hidden = (distance < 0) | (distance >= (window or self.keys))
        return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def plan_tiles(sight: Sight, whole_documents: bool) -> list[Tile]:
    """Cover every query once. `whole_documents` is for kernels that do attention without a score matrix."""
    query_places, key_places, window, causal = sight
    tiles: list[Tile] = []
    for start, length, own, first, end in _runs(query_places, key_places).T.tolist():
        tile = Tile(start, length, first, (own + length if causal else end) - first)
        if not (whole_documents and (not causal or tile.is_plain_causal(window))):
            for offset in range(0, length, _BLOCK):
                block = min(_BLOCK, length - offset)
                oldest = first if window is None else max(first, own + offset - window + 1)
                tiles.append(Tile(start + offset, block, oldest, (own + offset + block if causal else end) - oldest))
        elif tiles and _continues(tiles[-1], tile):
            tiles[-1] = replace(tiles[-1], count=tiles[-1].count + 1)
        else:
            tiles.append(tile)
    return tiles


class Stretches(NamedTuple):
    """Runs of queries, each with its own run of keys, whose last is the last query's own if attention is causal."""

    query_bounds: Tensor
    key_bounds: Tensor
    # Which keys make up those runs. None if that is all of them in order.
    keys: Tensor | None
    # No run of queries or of keys is longer.
    longest: tuple[int, int]


def plan_stretches(sight: Sight) -> Stretches:
    """For a kernel that does all of a batch's documents in one call."""
    query_places, key_places, window, causal = sight
    _, lengths, own, first, end = _runs(query_places, key_places)
    if causal:
        first, end = first if window is None else np.maximum(first, own - window + 1), own + lengths
    bounds = np.pad(np.cumsum([lengths, end - first], 1), ((0, 0), (1, 0)))
    keys, device = None, key_places.device
    if bounds[1, -1] != key_places.numel() or (first != bounds[1, :-1]).any():
        keys = torch.from_numpy(np.arange(bounds[1, -1]) + np.repeat(first - bounds[1, :-1], end - first)).to(device)
    query_bounds, key_bounds = torch.from_numpy(bounds).int().to(device)
    # Told of single queries, the kernel would take a path for generation.
    return Stretches(query_bounds, key_bounds, keys, (max(2, int(lengths.max())), max(2, int((end - first).max()))))


def _runs(query_places: Tensor, key_places: Tensor) -> np.ndarray:
    """Of each run of queries: its start, its length, its first query's key, and its document's first key and end."""
    queries, keys = _flatten(query_places), _flatten(key_places)
    starts = np.flatnonzero(np.diff(queries, prepend=-2) != 1)
    documents = queries[starts] // DOCUMENT_STRIDE * DOCUMENT_STRIDE
    among_keys = np.searchsorted(keys, [queries[starts], documents, documents + DOCUMENT_STRIDE])
    return np.stack([starts, np.diff(starts, append=len(queries)), *among_keys])


def _continues(previous: Tile, tile: Tile) -> bool:
    same_shape = (previous.queries, previous.keys) == (tile.queries, tile.keys)
    return same_shape and previous.key_start + previous.count * previous.keys == tile.key_start


def _flatten(places: Tensor) -> np.ndarray:
    rows = places.cpu().numpy()
    return (rows + np.arange(len(rows))[:, None] * _ROW_STRIDE).ravel()


def _cut(x: Tensor, start: int, length: int, count: int) -> Tensor:
    return x[start : start + count * length].unflatten(0, (count, length)).transpose(1, 2)
