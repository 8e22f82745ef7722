"""The model's own files: a tensor's slice is that slice of the whole, and a quantised value is what its bits say."""

import math
import random
import re
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from truemesh.console import console
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.hf.tensors import BlockFp8, Mxfp4, Stored
from truemesh.models.source import ModelSource
from truemesh.parallel.packed import Fill
from truemesh.parallel.shard import Piece
from truemesh.run.finding import TrainedSource, weights_of
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd import Mesh

# Of a tensor, only so much is read.
_MOST_ELEMENTS = 1 << 22
# A slab may take the making of its whole matrix.
_MOST_FOR_SLABS = 1 << 26
_SAMPLES = 32
_ONE_ROUNDING = 2**-8


def is_at_hand(source: ModelSource) -> bool:
    """Whether its weights, if it has any, can be read without a download."""
    return isinstance(source, TrainedSource) or bool(source.folder and user_path(source.name).is_dir())


def has_weights(source: ModelSource) -> bool:
    if isinstance(source, TrainedSource) or not is_at_hand(source):
        return source.folder is not None
    with suppress(InputError):
        return source.fetch_weights() is not None
    return True


def pretrained_models(settings: Settings, source: ModelSource) -> list[ModelSource]:
    """Those whose files the run reads: its own model, and a teacher."""
    teacher = task_class(settings)(settings).other_model()
    return [each for each in (source if settings.model.pretrained else None, teacher) if each and has_weights(each)]


def fault_in_slices(source: ModelSource) -> str | None:
    """Of one tensor of each kind. Raises InputError as the run would."""
    model = source.build(Mesh())
    with console.capture():  # the run says what there is to say of them
        pretrained = weights_of(source, model)
    if not pretrained:
        return None
    shapes = {name: shape for name, shape in model.shapes().items() if name in pretrained.locations}
    read_slab = pretrained.reader_of_slabs()  # as packed weights are read
    for name in {re.sub(r"\d+", "", name): name for name, shape in shapes.items() if shape}.values():
        shape, sizes = shapes[name], [*shapes[name]]
        for dim in range(len(sizes) - 1):
            sizes[dim] = min(sizes[dim], max(2, _MOST_ELEMENTS // math.prod(sizes[dim + 1 :])))
        for _, stored in pretrained.locations[name][:1]:
            if isinstance(stored, BlockFp8 | Mxfp4) and not _is_dequantised_rightly(stored):
                return f"In the files of {source.name}, {name} is not dequantised as its format says."
        corner = Piece(torch.zeros(sizes), (0,) * len(shape), shape)
        offset = tuple(min(size - 1, size // 2 + 1) for size in sizes)
        inner = Piece(torch.zeros([size - start for size, start in zip(sizes, offset, strict=True)]), offset, shape)
        pretrained.load_weights({name: corner})
        readers: list[Fill] = [pretrained.load_weights]
        if math.prod(shape[-2:]) <= _MOST_FOR_SLABS:
            readers.append(read_slab)
        for read in readers:
            inner.values.zero_()
            read({name: inner})
            if not torch.allclose(inner.values, corner.values[inner.box], rtol=1e-5, atol=1e-8, equal_nan=True):
                return f"In the files of {source.name}, the slice of {name} from {offset} is not read as the whole is."
        pretrained.load_weights({name: (narrow := corner._replace(values=corner.values.bfloat16().zero_()))})
        if not torch.allclose(narrow.values.float(), corner.values, _ONE_ROUNDING, atol=1e-30, equal_nan=True):
            return f"From the files of {source.name}, {name} loses more in bfloat16 than one rounding does."
    return None


def _is_dequantised_rightly(stored: BlockFp8 | Mxfp4) -> bool:
    """Of a few values, each worked out by itself."""

    def one(tensor: Stored, index: Sequence[int]) -> Tensor:
        return tensor.read(tuple(slice(at, at + 1) for at in index)).flatten()

    def factor(index: Sequence[int]) -> float:
        scale = one(stored.scales, index)
        return 2.0 ** (int(scale.view(torch.uint8)) - 127) if scale.element_size() == 1 else float(scale)

    def value(index: list[int]) -> float:
        if isinstance(stored, BlockFp8):
            blocks = [*index[:-2], *(at // size for at, size in zip(index[-2:], stored.block, strict=False))]
            is_single = math.prod(stored.scales.shape) == 1
            return float(one(stored.values, index).float()) * factor(
                [0] * len(stored.scales.shape) if is_single else blocks
            )
        expert, (group, place), output = index[0], divmod(index[1], 32), index[2]
        code = int(one(stored.blocks, [expert, output, group, place // 2])) >> 4 * (place % 2)
        sign, exponent, half = (-1) ** (code >> 3 & 1), code >> 1 & 3, (code & 1) / 2
        return float(sign * ((1 + half) * 2 ** (exponent - 1) if exponent else half) * factor([expert, output, group]))

    draw = random.Random(0)
    indices = ([*map(draw.randrange, stored.shape)] for _ in range(_SAMPLES))
    return all(math.isclose(float(one(stored, index)), value(index), rel_tol=1e-6) for index in indices)
