"""The tensors of a Hugging Face folder, read a box at a time and dequantised on the way."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from truemesh.errors import InputError
from truemesh.files import read_json_object
from truemesh.hf.converted import Converted
from truemesh.models.weight_files import Box, Plain, list_tensors, whole_box

# The sixteen values of a four-bit float (E2M1), by code.
_FP4 = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_FP4_BLOCK = 32
_SLAB_ROWS = 1024


@dataclass(frozen=True)
class BlockFp8:
    """Eight-bit floats, times a scale for each block of the last two dimensions. Blocks at the edges are smaller."""

    values: Plain
    scales: Plain
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def sources(self) -> tuple[Plain, ...]:
        return self.values, self.scales

    @property
    def fault(self) -> str | None:
        wanted = tuple(math.ceil(size / step) for size, step in zip(self.shape, self._steps(), strict=True))
        if self.scales.shape == wanted or math.prod(wanted) == math.prod(self.scales.shape) == 1:
            return None
        return f"has scales of shape {self.scales.shape}, but blocks of {list(self.block)} call for {wanted}"

    def read(self, box: Box) -> Tensor:
        scales = _as_factors(self.scales.read((slice(None),) * len(self.scales.shape)))
        if scales.numel() > 1:
            for dim, (span, step) in enumerate(zip(box, self._steps(), strict=True)):
                scales = scales.index_select(dim, torch.arange(span.start, span.stop) // step)
        return self.values.read(box).float() * scales

    def _steps(self) -> tuple[int, ...]:
        return ((1,) * len(self.shape) + self.block)[-len(self.shape) :]


@dataclass(frozen=True)
class Mxfp4:
    """[experts, inputs, outputs], stored with the inputs last: two four-bit floats a byte, and a scale for each 32."""

    blocks: Plain
    scales: Plain

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups, _ = self.blocks.shape
        return experts, groups * _FP4_BLOCK, outputs

    @property
    def sources(self) -> tuple[Plain, ...]:
        return self.blocks, self.scales

    @property
    def fault(self) -> str | None:
        fits = len(self.scales.shape) == 3 and self.blocks.shape == (*self.scales.shape, _FP4_BLOCK // 2)
        if fits and self.blocks.dtype == "U8" and self.scales.dtype in ("U8", "F8_E8M0"):
            return None
        return "is not MXFP4, which has bytes [experts, outputs, groups, 16] and scales [experts, outputs, groups]"

    def read(self, box: Box) -> Tensor:
        experts, inputs, outputs = box
        groups = slice(inputs.start // _FP4_BLOCK, math.ceil(inputs.stop / _FP4_BLOCK))
        packed = self.blocks.read((experts, outputs, groups))
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
        values = torch.tensor(_FP4)[codes] * _as_factors(self.scales.read((experts, outputs, groups))).unsqueeze(-1)
        return values.flatten(-2).narrow(-1, inputs.start % _FP4_BLOCK, inputs.stop - inputs.start).mT


@dataclass(frozen=True)
class Grown:
    """An embedding or a head with rows for new tokens. Each is the mean of the old, so none starts out likely."""

    old: "Stored"
    shape: tuple[int, ...]
    mean: Tensor

    @classmethod
    def of(cls, old: "Stored", rows: int) -> "Grown":
        count, *rest = old.shape
        slabs = (
            old.read((slice(at, min(at + _SLAB_ROWS, count)), *whole_box(rest))) for at in range(0, count, _SLAB_ROWS)
        )
        dtype = old.read((slice(0, 1),) * len(old.shape)).dtype
        return cls(old, (rows, *rest), mean_row(slabs, count).to(dtype))

    @property
    def sources(self) -> tuple[Plain, ...]:
        return self.old.sources

    @property
    def fault(self) -> str | None:
        return None

    def read(self, box: Box) -> Tensor:
        rows, columns = box[0], box[1:]
        values = self.mean[columns].repeat(rows.stop - rows.start, *[1] * len(columns))
        if (end := min(rows.stop, self.old.shape[0])) > rows.start:
            values[: end - rows.start] = self.old.read((slice(rows.start, end), *columns))
        return values


Stored = Plain | BlockFp8 | Mxfp4 | Grown | Converted


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """By key. A quantised tensor and its scales are one, under the key that the tensor would have unquantised."""
    plain = list_tensors(folder)
    found: dict[str, Stored] = dict(plain)
    block = None
    for key, tensor in plain.items():
        if tensor.dtype.startswith("F8") and (scales := plain.get(f"{key}_scale_inv")):
            block = block or _fp8_block(folder)
            found[key] = BlockFp8(tensor, scales, block)
            del found[scales.key]
        elif (name := key.removesuffix("_blocks")) != key and (scales := plain.get(f"{name}_scales")):
            found[name] = Mxfp4(tensor, scales)
            del found[key], found[scales.key]
    return found


def mean_row(slabs: Iterable[Tensor], rows: int) -> Tensor:
    """In numpy, which adds the rows in the same order on any number of threads."""
    return torch.as_tensor(sum(slab.double().numpy().sum(0) for slab in slabs) / rows)


def _as_factors(scales: Tensor) -> Tensor:
    """A scale in a byte is a power of two."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _fp8_block(folder: Path) -> tuple[int, ...]:
    settings = read_json_object(folder / "config.json").get("quantization_config") or {}
    block = settings.get("weight_block_size", [128, 128])
    if block is None:  # one scale for the whole matrix
        return 1 << 62, 1 << 62
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise InputError(
            f"{folder / 'config.json'}: weight_block_size must be two positive numbers, not {block!r:.80}."
        )
    return tuple(block)
