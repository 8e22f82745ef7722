"""Rows of token files. Each is a window of one file, found by arithmetic, so nothing grows with the corpus."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.console import warn
from truemesh.data.documents import Document
from truemesh.data.left_out import LeftOut
from truemesh.data.packing import MOST_HELD_ROWS
from truemesh.data.permutation import permuted
from truemesh.data.token_files import TokenFile, in_threads
from truemesh.errors import InputError, RunError
from truemesh.files import json_digest

# How far a flat array's cut moves to reach a document's start, and how much is read at once for a person to look at.
CUT_REACH, _SHOWN = 1 << 16, 1 << 20


@dataclass(frozen=True)
class TokenCorpus:
    name: str
    shards: tuple[TokenFile, ...]
    vocab_size: int
    skips_bad: bool
    left_out: LeftOut = field(default_factory=dict)
    conversations, images, image_format, turn_ends = 0, 0, None, ()

    @cached_property
    def fingerprint(self) -> str:
        return json_digest([shard.digest for shard in self.shards])

    @property
    def files(self) -> Mapping[str, str]:
        return {shard.file.name: shard.digest for shard in self.shards}

    @property
    def documents(self) -> int:
        """At least: only reading all of a flat array would tell."""
        return sum(shard.documents or 1 for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def targets(self) -> int:
        return self.tokens - self.documents

    def each_document(self) -> Iterator[np.ndarray]:
        """In file order. A very long one comes in pieces."""
        for shard in self.shards:
            start = 0
            while start < shard.tokens:
                found = shard.split(start, stop := min(start + _SHOWN, shard.tokens))
                yield from (whole := found if stop == shard.tokens else found[:-1] or found)
                start += sum(map(len, whole))


class _Span(NamedTuple):
    """The tokens of a file that are trained on, or that are held out."""

    shard: TokenFile
    start: int
    stop: int
    # Those that are found by their number.
    documents: int


@dataclass(frozen=True)
class TokenRows:
    corpus: TokenCorpus
    seq_len: int
    pack: bool
    # None keeps the files' order.
    seed: int | None
    spans: tuple[_Span, ...]
    is_held: bool

    @classmethod
    def of(
        cls, corpus: TokenCorpus, seq_len: int, pack: bool, seed: int | None, hold_out: float = 0.0, held: bool = False
    ) -> "TokenRows":
        """Of what is left when the share `hold_out` is taken from each file's end, or with `held`, of that share."""
        if not pack and (flat := next((shard for shard in corpus.shards if not shard.documents), None)):
            raise InputError(
                f"data.pack = false needs to know where each document is, and {flat.file.name} has no index. "
                "Pack it, or save it as a 2-D array of rows."
            )
        spans = in_threads(lambda shard: _spans(shard, hold_out)[held], corpus.shards)
        rows = cls(corpus, seq_len, pack, seed, tuple(span for span in spans if span.stop > span.start + 1), held)
        if not rows.spans:
            raise InputError(f"data.hold_out leaves no target on one side in {corpus.name}. Give data.validation.")
        return rows

    def __len__(self) -> int:
        return min(self.first_rows[-1], MOST_HELD_ROWS) if self.is_held else self.first_rows[-1]

    @cached_property
    def first_rows(self) -> list[int]:
        """Each span's first row, and then the count of all."""
        return [0, *itertools.accumulate(map(self._count, self.spans))]

    def row(self, index: int) -> list[Document]:
        """Raises RunError, since only the ranks that read the row know of its fault."""
        try:
            return [document for _, _, document in self._documents(index)]
        except InputError as error:
            raise RunError(str(error)) from None

    def lengths(self, index: int) -> list[int]:
        """The row stays whole, so that only the ranks that run it need to read it."""
        return [self.seq_len]

    def where(self, index: int) -> list[str]:
        return [f"{name} from token {start}" for name, start, _ in self._documents(index)]

    def shared_paths(self) -> list[Path]:
        return [shard.file.path for shard in self.corpus.shards[:1] if not shard.file.is_remote]

    def _documents(self, index: int) -> Iterator[tuple[str, int, Document]]:
        shard, start, stop = self._window(index)
        end = start + self.seq_len
        # One token more is the last one's target, and the next row's first.
        for ids in shard.split(start, min(stop, end + 1)) if stop > start else ():
            if fault := shard.fault_in(start, ids, self.corpus.vocab_size):
                if not self.corpus.skips_bad:
                    raise InputError(f"{fault} To leave out such documents, set data.skip_bad.")
                warn(f"{fault} Its document is left out of that row.")
            elif start < end:
                tokens, targets = ids.astype(np.int32), np.append(ids[1:].astype(np.int32), np.int32(NO_TARGET))
                yield shard.file.name, start, Document(tokens[: end - start], targets[: end - start])
            start += len(ids)

    def _window(self, index: int) -> tuple[TokenFile, int, int]:
        """A row's file, its first token, and the one that it may not reach."""
        epoch, row = divmod(index, len(self))
        row = (
            row * self.first_rows[-1] // len(self) if self.seed is None else permuted(row, len(self), self.seed, epoch)
        )
        span = self.spans[at := bisect.bisect_right(self.first_rows, row) - 1]
        row -= self.first_rows[at]
        if not self.pack:
            return span.shard, span.shard.start_of(row), span.shard.start_of(row + 1)
        block, own = divmod(row, self._rows_in(size := self._block(span)))
        start = span.start + block * size
        return span.shard, start + own * self.seq_len, min(start + size, span.stop)

    def _count(self, span: _Span) -> int:
        size = self._block(span)
        return -((span.start - span.stop) // size) * self._rows_in(size) if self.pack else span.documents

    def _block(self, span: _Span) -> int:
        """The tokens after which the windows start anew. A 2-D array's rows are cut only if they are too long."""
        return (width := span.shard.width) * max(1, self.seq_len // (width or 1)) or span.stop - span.start

    def _rows_in(self, tokens: int) -> int:
        """The last token is only a target."""
        return -((1 - tokens) // self.seq_len)


def _spans(shard: TokenFile, hold_out: float) -> Sequence[_Span]:
    """Its start and its held end. A lower share holds out a part of what a higher one does."""
    kept, cut = shard.documents, shard.tokens
    if hold_out and shard.documents:
        cut = shard.start_of(kept := max(1, kept - max(1, round(hold_out * kept))))
    elif hold_out:
        cut = max(1, cut - max(2, round(hold_out * cut)))
        *before, last = shard.split(max(0, cut - CUT_REACH), cut + 1)
        cut -= len(last) - 1 if before else 0
    return _Span(shard, 0, cut, kept), _Span(shard, cut, shard.tokens, shard.documents - kept)
