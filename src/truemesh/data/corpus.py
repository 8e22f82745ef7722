"""The documents of some data files, tokenised once, as one sequence of tokens over their shards."""

import bisect
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from truemesh.console import note, warn
from truemesh.data import left_out
from truemesh.data.documents import Document
from truemesh.data.image_index import ImageIndex, digest_line
from truemesh.data.images import ImageFormat
from truemesh.data.shards import Shard, grouped, summed
from truemesh.data.sources import DataFile, DataSource
from truemesh.data.table import Figures, cached_table
from truemesh.data.tokenising import Keeping, Tokenising, shards_of
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.files import json_digest

# A corpus with more of either is packed file by file, since all else takes time and memory that grow with it.
MOST_TOKENS, MOST_DOCUMENTS = 1 << 30, 1 << 22
# Starts the fingerprint of such a corpus.
BY_FILE = "files-"
_KEEPING_ALL = Keeping()


@dataclass(frozen=True)
class Corpus:
    name: str
    # Where its shards are, and its packings.
    folder: Path
    shards: tuple[Shard, ...]
    image_format: ImageFormat | None
    documents: int
    conversations: int
    tokens: int
    targets: int
    # Empty rows.
    skipped: int
    # Whether a conversation became several documents, which repeat its history.
    repeats_history: bool
    left_out: left_out.LeftOut
    # The tokens with which the assistant's turns end.
    turn_ends: list[int]
    # Of the tokens themselves, so that it survives moving the files. Unless it is by file, also re-saving them.
    fingerprint: str

    @property
    def files(self) -> dict[str, str]:
        """The digest of each file that it was read from, by name."""
        return dict(file for shard in self.shards for file in shard.files)

    @functools.cached_property
    def images(self) -> int:
        return sum(shard.table.count("images") for shard in self.shards)

    @property
    def is_by_file(self) -> bool:
        return self.fingerprint.startswith(BY_FILE)

    @functools.cached_property
    def starts(self) -> list[int]:
        """Each shard's first token."""
        return [*itertools.accumulate((shard.table.figures["tokens"] for shard in self.shards[:-1]), initial=0)]

    def array(self, name: str) -> np.ndarray:
        """One of a shard's arrays, or `targets`, for the whole corpus."""
        if name in ("tokens", "targets"):
            return np.concatenate([getattr(piece, name) for piece in self._all_tokens()])
        arrays = (shard.table.read(name) for shard in self.shards)
        return np.concatenate([*(map(np.add, arrays, self.starts) if name == "ends" else arrays)])

    def lengths(self) -> np.ndarray:
        return np.diff(self.array("ends"), prepend=0)

    def length_percentiles(self, percents: Sequence[int]) -> list[int]:
        """The nearest lengths that documents have, from one shard's at a time."""
        counts = Counter[int]()
        for shard in self.shards:
            lengths, numbers = np.unique(np.diff(shard.table.read("ends"), prepend=0), return_counts=True)
            counts.update(dict(zip(lengths.tolist(), numbers.tolist(), strict=True)))
        lengths, numbers = np.array(sorted(counts.items())).T
        ranks = np.around(np.array(percents) / 100 * (self.documents - 1))
        return lengths[np.searchsorted(numbers.cumsum(), ranks, "right")].tolist()

    def labelled(self, index: int) -> Iterator[tuple[list[int], list[int]]]:
        """For a person to look at."""
        yield self.document(index)

    def piece(self, start: int, length: int) -> Document:
        """So many tokens, all of one document."""
        number = bisect.bisect_right(self.starts, start) - 1
        return self.shards[number].piece(start - self.starts[number], length)

    def where(self, start: int) -> str:
        """The file and line of the piece that starts there."""
        number = bisect.bisect_right(self.starts, start) - 1
        return self.shards[number].where(start - self.starts[number])

    def document(self, index: int) -> tuple[list[int], list[int]]:
        """Its token ids, and their labels as transformers has them: not shifted."""
        number = bisect.bisect_right(self._first_documents, index) - 1
        shard, index = self.shards[number], index - self._first_documents[number]
        start, stop = [0, *shard.table.read("ends", max(0, index - 1), index + 1).tolist()][-2:]
        tokens, targets, *_ = shard.piece(start, stop - start)
        return tokens.tolist(), [*shard.table.read("first_labels", index, index + 1).tolist(), *targets[:-1].tolist()]

    @functools.cached_property
    def _first_documents(self) -> list[int]:
        return [*itertools.accumulate((shard.table.count("ends") for shard in self.shards[:-1]), initial=0)]

    def _all_tokens(self) -> Iterator[Document]:
        for shard in self.shards:
            yield from (shard.piece(start, 1 << 18) for start in range(0, shard.table.count("tokens"), 1 << 18))

    def _whole_fingerprint(self) -> Figures:
        """Runs that were saved have it, so it stays that of these arrays, as they were once stored."""
        tokens, targets, ends, images = (hashlib.sha256() for _ in range(4))
        with ThreadPoolExecutor(2) as pool:
            hashing: Iterable[None] = ()
            for piece in self._all_tokens():  # read while the last one is hashed
                list(hashing)
                hashing = pool.map(type(tokens).update, (tokens, targets), piece[:2])
        for shard, start in zip(self.shards, self.starts, strict=True):
            ends.update((shard.table.read("ends") + start).tobytes())
            images.update(b"".join(digest_line(image, start) for image in ImageIndex(shard.table)))
        of_images = [images.hexdigest(), repr(self.image_format)] if self.images else []
        return {"fingerprint": json_digest([tokens.hexdigest(), targets.hexdigest(), ends.hexdigest(), *of_images])}


def open_corpus(
    sources: Sequence[DataSource],
    tokenizer: Tokenizer,
    vocab_size: int,
    cache: Path,
    form: ImageFormat | None = None,
    keeping: Keeping = _KEEPING_ALL,
    was_whole: Callable[[Corpus], bool] = lambda corpus: False,
) -> Corpus:
    """Tokenises the files that the cache lacks. `was_whole` tells of a large corpus if a run has packed it as one."""
    name, groups = listed(sources, cache)
    shards = tuple(shards_of(groups, Tokenising(tokenizer, vocab_size, cache, form, keeping)))
    contents = [[_contents(shard), repr(form)] for shard in shards]
    figures = summed([shard.figures for shard in shards])
    corpus = Corpus(name, cache / "tokens", shards, form, **figures, fingerprint=BY_FILE + json_digest(contents))
    warn_of_empty(corpus)
    if not corpus.targets:
        causes = ["every document is empty, one token long, labelled -100 or left out."]
        raise InputError(f"Nothing to predict in {name}: {' '.join([*causes, *left_out.described(corpus.left_out)])}")
    if (corpus.tokens > MOST_TOKENS or corpus.documents > MOST_DOCUMENTS) and not was_whole(corpus):
        return corpus
    memo = cached_table(corpus.folder, "fingerprint", key_of(shards), lambda writer: corpus._whole_fingerprint())
    return replace(corpus, **memo.figures)


def listed(sources: Sequence[DataSource], cache: Path) -> tuple[str, list[list[DataFile]]]:
    """Their name, and the files of each shard. It also makes the cache's folder."""
    if not (folder := cache / "tokens").exists() and any(cache.glob("corpus-*/corpus.json")):
        note(f"{cache} has an earlier version's tokens, so files are tokenised again. Its corpus-* can be deleted.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the cache folder {cache}: {error.strerror}. Set data.cache.") from None
    return ", ".join(each.name for each in sources), [files for one in sources for files in grouped(one.files(cache))]


def key_of(shards: Sequence[Shard]) -> list[object]:
    """For what is made of them."""
    return [(shard.table.path.name, shard.checksums) for shard in shards]


def warn_of_empty(corpus: Corpus) -> None:
    for shard in corpus.shards:
        for file in shard.table.figures["empty_files"]:
            warn(f"{shard.files[file][0]} has no rows.")
    if corpus.skipped and corpus.documents:
        warn(f"Skipped {corpus.skipped:,} empty document{'s' * (corpus.skipped > 1)} in {corpus.name}.")


def _contents(shard: Shard) -> list[int]:
    """Of all that decides its rows, and nothing that moving its files changes."""
    arrays = shard.table.arrays
    return [arrays[name].checksum for name in ("tokens", "ends", "checksums", "images") if name in arrays]
