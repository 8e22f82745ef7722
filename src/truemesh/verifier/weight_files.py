"""The model's own files, in whatever form they are: a rank's slice of a tensor must be that slice of the whole."""

import math
import re
from contextlib import suppress

import torch

from truemesh.console import console
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.models.source import ModelSource
from truemesh.parallel.shard import Piece
from truemesh.run.finding import TrainedSource, weights_of
from truemesh.spmd import Mesh

# Of a tensor, only so much is read.
_MOST_ELEMENTS = 1 << 22


def is_at_hand(source: ModelSource) -> bool:
    """Whether its weights, if it has any, can be read without a download."""
    return isinstance(source, TrainedSource) or bool(source.folder and user_path(source.name).is_dir())


def has_weights(source: ModelSource) -> bool:
    if isinstance(source, TrainedSource) or not is_at_hand(source):
        return source.folder is not None
    with suppress(InputError):
        return source.fetch_weights() is not None
    return True


def fault_in_slices(source: ModelSource) -> str | None:
    """Of one tensor of each kind. Raises InputError as the run would."""
    model = source.build(Mesh())
    with console.capture():  # the run says what there is to say of them
        pretrained = weights_of(source, model)
    shapes = {name: shape for name, shape in model.shapes().items() if pretrained and name in pretrained.locations}
    for name in {re.sub(r"\d+", "", name): name for name, shape in shapes.items() if shape}.values():
        assert pretrained
        shape, sizes = shapes[name], [*shapes[name]]
        for dim in range(len(sizes) - 1):
            sizes[dim] = min(sizes[dim], max(2, _MOST_ELEMENTS // math.prod(sizes[dim + 1 :])))
        corner = Piece(torch.zeros(sizes), (0,) * len(shape), shape)
        offset = tuple(min(size - 1, size // 2 + 1) for size in sizes)
        inner = Piece(torch.zeros([size - start for size, start in zip(sizes, offset, strict=True)]), offset, shape)
        for piece in (corner, inner):
            pretrained.load_weights({name: piece})
        if not torch.allclose(inner.values, corner.values[inner.box], rtol=1e-5, atol=1e-8, equal_nan=True):
            return f"In the files of {source.name}, the slice of {name} from {offset} is not read as the whole is."
    return None
