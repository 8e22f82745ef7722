import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.reading import batch_of
from tests.fixtures import write_jsonl
from truemesh.data.corpus import open_corpus
from truemesh.data.packing import Packing, assign_rows
from truemesh.data.rows import Rows
from truemesh.data.sources import DataSource
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.kernels.places import DOCUMENT_STRIDE


def numbered(folder, lengths):
    """A corpus in which every token is another number, from 1."""
    documents = [part.tolist() for part in np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])]
    path = write_jsonl(folder / "rows.jsonl", [{"input_ids": ids} for ids in documents])
    return documents, open_corpus([DataSource(str(path))], Tokenizer({}), 1 << 20, folder / "cache")


def laid_out(*arguments, **options):
    return Rows.of(Packing.of(*arguments, **options))


def first_tokens(rows, indices):
    return batch_of(rows, indices).tokens[:, 0].tolist()


def pieces_in(batch):
    return [
        tokens[places // DOCUMENT_STRIDE == document].tolist()
        for tokens, places in zip(batch.tokens, batch.places, strict=True)
        for document in (places // DOCUMENT_STRIDE).unique()
    ]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=20), st.integers(2, 12), st.none() | st.integers(0, 2**40))
def test_each_epoch_has_every_target_once_and_splits_no_document_that_fits(lengths, seq_len, seed):
    with tempfile.TemporaryDirectory() as folder:
        documents, corpus = numbered(Path(folder), lengths)
        rows = laid_out(corpus, seq_len, pack=True, seed=seed)
        for epoch in (0, 3):
            batch = batch_of(rows, range(epoch * len(rows), (epoch + 1) * len(rows)), tp=4)
            counted = batch.targets != -100
            assert Counter(batch.targets[counted].tolist()) == Counter(token for ids in documents for token in ids[1:])
            assert torch.equal(batch.tokens[counted] + 1, batch.targets[counted])
            assert torch.equal(batch.positions, batch.places % DOCUMENT_STRIDE)
            assert batch.tokens.shape[1] % 4 == 0
            assert all(ids in pieces_in(batch) for ids in documents if len(ids) <= seq_len)


def test_unpacked_and_unshuffled_rows_are_the_documents_in_order(tmp_path):
    _, corpus = numbered(tmp_path, [2, 6, 3])
    batch = batch_of(laid_out(corpus, 4, pack=False, seed=None), [0, 1, 2, 3, None])
    assert batch.tokens.tolist() == [[1, 2, 0, 0], [3, 4, 5, 6], [9, 10, 11, 0], [1, 2, 0, 0], [0, 0, 0, 0]]
    assert (batch.targets != -100).sum(1).tolist() == [1, 4, 2, 1, 0]


def test_the_order_depends_on_the_seed_and_the_epoch(tmp_path):
    _, corpus = numbered(tmp_path, [4] * 30)

    def order(seed, epoch):
        return batch_of(laid_out(corpus, 4, True, seed), range(30 * epoch, 30 * epoch + 30)).tokens[:, 0].tolist()

    assert order(0, 0) == order(0, 0)
    assert len({tuple(order(*case)) for case in [(0, 0), (0, 1), (1, 0), (None, 0)]}) == 4


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 5000).clip(2, 2048).astype(int)
    assert lengths.sum() / ((assign_rows(lengths, 2048).max() + 1) * 2048) > 0.98


def corpus_of(folder, name, documents):
    path = write_jsonl(folder / f"{name}.jsonl", [{"input_ids": ids} for ids in documents])
    return open_corpus([DataSource(str(path))], Tokenizer({}), 1 << 20, folder / "cache")


def test_a_mixture_keeps_its_shares_at_every_length_and_each_part_has_its_own_epochs(tmp_path):
    parts = [
        Packing.of(corpus_of(tmp_path, start, [[start + i, 0] for i in range(count)]), 2, pack=True, seed=1)
        for start, count in ((1000, 7), (2000, 50), (3000, 3))
    ]
    rows = Rows.of(*parts, weights=[5, 2, 1])
    assert len(rows) == 60
    # The second stretch lies across the end of the pattern.
    for start in (0, (1 << 18) - 200):
        tokens = np.array(first_tokens(rows, range(start, start + 400)))
        for part, share in ((1, 5 / 8), (2, 2 / 8), (3, 1 / 8)):
            assert np.abs(np.cumsum(tokens // 1000 == part) - share * np.arange(1, 401)).max() < 2
    own = [token for token in first_tokens(rows, range(400)) if token < 2000]
    assert sorted(own[:7]) == sorted(own[7:14]) == list(range(1000, 1007))
    assert own[:7] != own[7:14]
    assert sorted(first_tokens(Rows.of(*parts), range(60))) == [
        *range(1000, 1007),
        *range(2000, 2050),
        3000,
        3001,
        3002,
    ]


def test_held_out_documents_and_their_copies_are_never_trained_on(tmp_path):
    corpus = corpus_of(tmp_path, "twice", [[i, 0] for i in range(100)] * 2)

    def documents(seed, held):
        rows = laid_out(corpus, 2, True, seed, hold_out=0.1, held=held)
        return first_tokens(rows, range(len(rows)))

    held = documents(None, True)
    assert (len(held), len(set(held))) == (20, 10)
    for seed in (None, 5):
        assert sorted(documents(seed, False) + held) == sorted([*range(100)] * 2)
    with pytest.raises(InputError, match="has only one"):
        laid_out(corpus_of(tmp_path, "one", [[1, 2]] * 3), 2, True, None, hold_out=0.5)
