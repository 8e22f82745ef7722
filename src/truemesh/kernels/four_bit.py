"""Weights in four bits: nf4 as bitsandbytes has it, and MXFP4. A weight is one of 16 levels times its block's scale.

A rank's slice may begin and end inside a block, so each of its rows is packed by itself, as a line of bytes: the codes,
two to a byte, and then the scale of each block that the row touches. If rows may begin inside a block, a last word says
how far in.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh import _torch, devices
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.dims import Factor, tidy
from truemesh.spmd.checker.registry import RULES
from truemesh.spmd.checker.tensor_type import Type

NF4, MXFP4 = "nf4", "mxfp4"
BLOCK = {NF4: 64, MXFP4: 32}
_LEVELS = {
    # Quantiles of the normal distribution, from QLoRA (arXiv:2305.14314).
    NF4: (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    # A four-bit float has two zeros, which leaves a code spare.
    MXFP4: (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 6.0),
}
# The place of zero among the levels. Codes count from there, so that padding unpacks to zeros.
_ZERO = 7
_WORD = 4
# The weights that are unpacked at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 24
# The levels lie within so much of zero. With so many cells to a unit, no three cells hold two midpoints.
_REACH, _CELLS = 8, 64
# Bytes. Larger blocks are mapped by themselves.
_LARGE_ON_THE_HEAP, _TRIM_EVERY = range(1 << 20, 1 << 25), 1 << 25
_bytes_since_trim = 0


class Lines(NamedTuple):
    """How rows of `length` weights are packed."""

    format: str
    length: int
    # The weights of a row that share a scale: a block, or half of one if two rows take turns in it.
    run: int
    # Whether every row begins where a block does.
    are_aligned: bool

    @property
    def runs(self) -> int:
        return -(-self.length // self.run)

    @property
    def scales(self) -> int:
        return self.runs + (0 if self.are_aligned else 1)

    @property
    def end_of_codes(self) -> int:
        return self.runs * self.run // 2

    @property
    def end_of_scales(self) -> int:
        """nf4's are float32, and MXFP4's are a byte of exponent."""
        return self.end_of_codes + self.scales * (_WORD if self.format == NF4 else 1)

    @property
    def width(self) -> int:
        return self.end_of_scales + (0 if self.are_aligned else _WORD)


def pack(rows: Tensor, absmax: Tensor, phases: Tensor, lines: Lines) -> Tensor:
    """`absmax` is of the blocks that each row touches, and `phases` says how far into its first run a row begins."""
    packed = rows.new_zeros(len(rows), lines.width, dtype=torch.uint8)
    if lines.format == NF4:
        scales, stored = absmax, absmax.view(torch.uint8)
    else:  # puts the largest in [4, 8), where weights that came as MXFP4 land on its levels again
        stored = ((absmax.view(torch.int32) >> 23) - 2).clamp(min=1).to(torch.uint8)
        scales = _powers_of_two(stored)
    runs = F.pad(rows, (0, lines.runs * lines.run - rows.shape[1])).view(len(rows), -1, lines.run)
    # By the reciprocal, which rounds as bitsandbytes does.
    scaled = runs * _by_weight(1 / scales.clamp(min=2.0**-126), phases, lines)
    places = _nearest(scaled.flatten(), _tables(lines.format, rows.device))
    codes = places.sub_(_ZERO).bitwise_and_(15).view(len(rows), -1)
    packed[:, : lines.end_of_codes] = codes[:, 0::2] | codes[:, 1::2] << 4
    packed[:, lines.end_of_codes : lines.end_of_scales] = stored
    if not lines.are_aligned:
        packed[:, lines.end_of_scales] = phases
    return packed


def unpack(packed: Tensor, lines: Lines, transposed: bool, dtype: torch.dtype) -> Tensor:
    """[..., rows, width] gives [..., rows, length], or if `transposed`, [..., length, rows]."""
    if torch.compiler.is_compiling() and devices.is_gpu(packed.device):
        return _fusible_unpack(packed, lines, transposed, dtype)
    return _unpack(packed, *lines, transposed, dtype)


@_torch.custom_op("truemesh::unpack", mutates_args=())
def _unpack(
    packed: Tensor, format: str, length: int, run: int, are_aligned: bool, transposed: bool, dtype: torch.dtype
) -> Tensor:
    lines, pairs = Lines(format, length, run, are_aligned), _tables(format, packed.device).pairs
    if packed.is_cpu:
        _keep_heap_small(packed.shape[:-1].numel() * length * dtype.itemsize)
    weight = _empty_weight(packed, format, length, run, are_aligned, transposed, dtype)
    rows = max(1, (_CPU_CHUNK if packed.is_cpu else _GPU_CHUNK) // length)
    matrices = weight.view(-1, *weight.shape[-2:]).mT if transposed else weight.view(1, -1, length)
    for matrix, own in zip(matrices, packed.reshape(*matrices.shape[:2], lines.width), strict=True):
        for out, chunk in zip(matrix.split(rows), own.split(rows), strict=True):
            levels = pairs.index_select(0, chunk[:, : lines.end_of_codes].int().flatten()).view(torch.float32)
            levels.view(len(chunk), -1, run).mul_(_scales_of(chunk, lines))
            out.copy_(levels.view(len(chunk), -1)[:, :length])
    return weight


@_unpack.register_fake
def _empty_weight(
    packed: Tensor, format: str, length: int, run: int, are_aligned: bool, transposed: bool, dtype: torch.dtype
) -> Tensor:
    *stack, rows, _ = packed.shape
    return packed.new_empty(*stack, *((length, rows) if transposed else (rows, length)), dtype=dtype)


def _keep_heap_small(size: int) -> None:
    """Activations settle in the hole that a weight leaves in glibc's heap, and the next weight then grows the heap."""
    global _bytes_since_trim
    if _bytes_since_trim > _TRIM_EVERY:
        devices.release_free_memory()
        _bytes_since_trim = 0
    _bytes_since_trim += size if size in _LARGE_ON_THE_HEAP else 0


def _fusible_unpack(packed: Tensor, lines: Lines, transposed: bool, dtype: torch.dtype) -> Tensor:
    """The compiler makes one pass of this. The bits of a code choose its level, so no table is read."""
    pairs = packed[..., : lines.end_of_codes].unsqueeze(-1)
    codes = torch.where(torch.arange(2, device=packed.device) == 0, pairs, pairs >> 4)
    levels: list = [_LEVELS[lines.format][(code + _ZERO) % 16] for code in range(16)]
    for bit in (1, 2, 4, 8):
        is_set = (codes & bit) != 0
        levels = [torch.where(is_set, levels[at + 1], levels[at]) for at in range(0, len(levels), 2)]
    runs = levels[0].view(*packed.shape[:-1], -1, lines.run) * _scales_of(packed, lines)
    rows = runs.flatten(-2)[..., : lines.length].to(dtype)
    return (rows.mT if transposed else rows).contiguous()


def _scales_of(packed: Tensor, lines: Lines) -> Tensor:
    stored = packed[..., lines.end_of_codes : lines.end_of_scales]
    scales = stored.view(torch.float32) if lines.format == NF4 else _powers_of_two(stored)
    return _by_weight(scales, packed[..., 0 if lines.are_aligned else lines.end_of_scales], lines)


def _by_weight(scales: Tensor, phases: Tensor, lines: Lines) -> Tensor:
    """Broadcasts to [..., runs, run]. A run that begins inside a block ends inside the next."""
    if lines.are_aligned:
        return scales.unsqueeze(-1)
    is_in_first = torch.arange(lines.run, device=scales.device) + phases[..., None, None] < lines.run
    return torch.where(is_in_first, scales[..., :-1, None], scales[..., 1:, None])


def _powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - 127)


class _Tables(NamedTuple):
    # For each byte its two levels, as one number, to look both up at once.
    pairs: Tensor
    # For each cell of a grid over the levels: the level nearest to the cell before, and the midpoint after that level.
    lower: Tensor
    midpoints: Tensor


@functools.cache
def _tables(format: str, device: torch.device) -> _Tables:
    levels, byte = torch.tensor(_LEVELS[format], dtype=torch.float32), torch.arange(256)
    pairs = levels.roll(-_ZERO)[torch.stack([byte & 15, byte >> 4], 1)].view(torch.int64).flatten()
    midpoints = F.pad((levels[:-1] + levels[1:]) / 2, (0, 1), value=torch.inf)
    lower = torch.bucketize(torch.arange(-1, 2 * _REACH * _CELLS - 1) / _CELLS - _REACH, midpoints)
    return _Tables(pairs.to(device), lower.to(device, torch.uint8), midpoints[lower].to(device))


def _nearest(scaled: Tensor, tables: _Tables) -> Tensor:
    """Each one's place among the levels, as `bucketize` by the midpoints gives it, but several times as fast."""
    cells = (scaled + _REACH).mul_(_CELLS).int().clamp_(0, len(tables.lower) - 1)
    return tables.lower.index_select(0, cells).add_(scaled > tables.midpoints.index_select(0, cells))


def _type_of_weight(call: Call) -> Type:
    """It is split as its lines are."""
    *stack, rows, line = call["packed"].dims
    row = tidy([*(factor for factor in line if factor.atom), Factor(call["length"])])
    return Type((*stack, *((row, rows) if call["transposed"] else (rows, row))))


RULES["truemesh::unpack"] = _type_of_weight
