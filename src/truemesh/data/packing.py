"""Placing documents in rows of a fixed length."""

import bisect

import numpy as np

# Rows that still take documents. More would pack tighter, and stray further from the documents' order.
_OPEN_ROWS = 64


def cut_documents(ends: np.ndarray, seq_len: int, keep_tails: bool) -> np.ndarray:
    """[pieces, 2] of start and length. A document that fits in a row is one piece; a longer one is cut into several."""
    starts = np.concatenate([[0], ends[:-1]])
    lengths = ends - starts
    # A document's last token has no target, so alone it would make a piece that teaches nothing.
    counts = np.maximum(1, -(-(lengths - 1) // seq_len)) if keep_tails else np.ones_like(lengths)
    document = np.repeat(np.arange(len(ends)), counts)
    offsets = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * seq_len
    return np.stack([starts[document] + offsets, np.minimum(lengths[document] - offsets, seq_len)], axis=1)


def assign_rows(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The row of each piece: the open row that it fills best, else a new one."""
    rows = np.empty(len(lengths), np.int64)
    open_rows: list[tuple[int, int]] = []  # (room, row), sorted
    row_count = 0
    for piece, length in enumerate(map(int, lengths)):
        best = bisect.bisect_left(open_rows, (length, 0))
        if best < len(open_rows):
            room, row = open_rows.pop(best)
        else:
            room, row = seq_len, row_count
            row_count += 1
        rows[piece] = row
        bisect.insort(open_rows, (room - length, row))
        if len(open_rows) > _OPEN_ROWS:
            del open_rows[0]
    return rows
