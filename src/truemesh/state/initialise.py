"""Initial weights that depend on the seed, the parameter's name and the position in it, and not on the mesh."""

import hashlib
import itertools

import numpy as np
import torch

from truemesh.layers.parameter import Initialiser
from truemesh.parallel.shard import Piece, Shard

# A parameter's last two dimensions are drawn in blocks of this shape, each from a generator of its own. A rank draws
# only the blocks that touch its piece. Changing the shape changes every seed's weights.
_BLOCK = (64, 1024)


def initialise(shards: dict[str, Shard], seed: int) -> None:
    for name, shard in shards.items():
        draw(shard.piece(shard.tensor), shard.declaration.init, name, seed)


def draw(piece: Piece, init: Initialiser, name: str, seed: int) -> None:
    if not piece.values.numel():
        return
    key = [int.from_bytes(hashlib.sha256(name.encode()).digest()[:16]), seed]
    steps = ((1,) * len(piece.shape) + _BLOCK)[-len(piece.shape) :]
    corners = [range(span.start // step * step, span.stop, step) for span, step in zip(piece.box, steps, strict=True)]
    for corner in itertools.product(*corners):
        shape, in_block, in_piece = [], [], []
        for start, step, size, span in zip(corner, steps, piece.shape, piece.box, strict=True):
            low, high = max(start, span.start), min(start + step, span.stop)
            shape.append(min(step, size - start))
            in_block.append(slice(low - start, high - start))
            in_piece.append(slice(low - span.start, high - span.start))
        block = init(np.random.default_rng(np.random.SeedSequence(key, spawn_key=corner)), tuple(shape))
        piece.values[tuple(in_piece)].copy_(torch.from_numpy(block[tuple(in_block)]))
