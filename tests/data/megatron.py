"""Megatron's .bin and .idx, laid out as its megatron/core/datasets/indexed_dataset.py does."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def write_index(prefix, lengths, bounds, dtype="uint16", modes=()):
    lengths = np.asarray(lengths, np.int64)
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds)))
        pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
        for values, kind in (lengths, "<i4"), (pointers, "<i8"), (bounds, "<i8"), (modes, "i1"):
            file.write(np.asarray(values, kind).tobytes())


def write_megatron(prefix, documents, dtype="uint16", sentence=1 << 30, mode=None):
    """Each document is split into sequences of `sentence` tokens, so an empty one has none."""
    split = [[len(each[at : at + sentence]) for at in range(0, len(each), sentence)] for each in documents]
    lengths = [length for each in split for length in each]
    Path(f"{prefix}.bin").write_bytes(np.array([token for each in documents for token in each], dtype).tobytes())
    write_index(prefix, lengths, np.cumsum([0, *map(len, split)]), dtype, () if mode is None else [mode] * len(lengths))
    return str(prefix)
