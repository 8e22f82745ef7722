"""Laying out the images of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from truemesh.batch import Images, Patches
from truemesh.data.images import ImageFormat
from truemesh.kernels.places import DOCUMENT_STRIDE


class Placed(NamedTuple):
    """An image in a row. A document that was cut may hold only some of its tokens."""

    row: int
    # Where its first token would be, and where the piece of a document that holds it starts and ends.
    start: int
    piece: tuple[int, int]
    # Its rows and columns of tokens.
    grid: tuple[int, int]
    pixels: np.ndarray


def lay_out_images(placed: Sequence[Placed], positions: np.ndarray, form: ImageFormat, multiple_of: int) -> Images:
    """`placed` is in the order of the tokens. With none, there is only the blank, and the layers still run."""
    slots, coordinates = np.full_like(positions, -1), positions[..., None].repeat(3, -1)
    count = 0
    for row, start, (first, end), (height, width), _ in placed:
        own = np.arange(max(0, first - start), min(height * width, end - start))
        at, after = start + own, start + own[-1] + 1
        origin = coordinates[row, at[0], 0]
        slots[row, at] = count + own
        coordinates[row, at] = origin + np.stack([0 * own, *divmod(own, width)], -1)
        # Text goes on from the image's longer side.
        coordinates[row, after:end] = (origin + max(height, width) + np.arange(end - after))[:, None]
        count += height * width

    # At least two tokens a rank, since the compiler takes a size of 1 for a constant.
    blank = max(2 * multiple_of - count, -count % multiple_of or multiple_of)
    grids, merge = [*(image.grid for image in placed), (1, blank)], form.merge_size
    pixels = [*(image.pixels for image in placed), np.zeros((blank * merge**2, form.patch_features), np.float32)]
    fields = (
        pixels,
        [_patch_positions(grid, merge) for grid in grids],
        [np.tile(np.array(grid) * merge, (len(each), 1)) for grid, each in zip(grids, pixels, strict=True)],
        [index * DOCUMENT_STRIDE + np.arange(len(each)) for index, each in enumerate(pixels)],
    )
    patches = Patches(*(torch.from_numpy(np.concatenate(parts)[None]) for parts in fields))
    return Images(patches, torch.from_numpy(slots), torch.from_numpy(coordinates))


def _patch_positions(grid: tuple[int, int], merge: int) -> np.ndarray:
    token_row, token_column, row, column = np.indices((*grid, merge, merge)).reshape(4, -1)
    return np.stack([token_row * merge + row, token_column * merge + column], -1)
