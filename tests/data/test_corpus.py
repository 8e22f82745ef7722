import json
import os
from functools import partial

import numpy as np
import pytest

from tests.data.reading import BYTES, corpus_of
from truemesh.data import formats, shards, sources
from truemesh.data.corpus import open_corpus
from truemesh.data.sources import DataSource, find_files
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import BYTE_END_OF_TEXT
from truemesh.errors import InputError

TEXTS = ["one\u2028line", "zwölf\nlines"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def read(tmp_path):
    return partial(corpus_of, tmp_path)


def documents(corpus, array="tokens"):
    return [part.tolist() for part in np.split(corpus.array(array), corpus.array("ends")[:-1])]


def test_text_gets_an_end_token_and_every_later_token_is_a_target(read):
    corpus = read(CLEAN)
    for text, tokens, targets in zip(TEXTS, documents(corpus), documents(corpus, "targets"), strict=True):
        assert len(tokens) == len(text.encode()) + 1
        assert tokens[-1] == BYTE_END_OF_TEXT
        assert targets == [*tokens[1:], -100]


def test_ids_are_taken_as_they_are_without_a_tokenizer(read):
    corpus = read('{"input_ids": [5, 6, 7]}\n{"input_ids": [1, 2, 3], "labels": [1, -100, 9]}', tokenizer=Tokenizer({}))
    assert documents(corpus) == [[5, 6, 7], [1, 2, 3]]
    assert documents(corpus, "targets") == [[6, 7, -100], [-100, 9, -100]]


def test_empty_rows_are_skipped_and_counted(read, capfd):
    assert read('{"text": ""}\n{"text": null}\n{"input_ids": []}\n' + CLEAN).fingerprint == read(CLEAN).fingerprint
    assert "Skipped 3 empty" in capfd.readouterr().err


def test_a_text_file_is_one_document_and_a_huge_one_is_cut_between_lines(read, monkeypatch):
    assert documents(read("ab\r\n\r\ncd", "a.txt")) == BYTES.encode(["ab\n\ncd"])
    monkeypatch.setattr(formats, "MAX_TEXT_DOCUMENT", 6)
    assert documents(read("ab\ncd\nef\n0123456789", "b.txt")) == BYTES.encode(["ab\ncd\n", "ef\n", "012345", "6789"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "not valid JSON"),
        (b"[" * 100_000, "limit of 64 levels"),
        (b'["text"]', "not a JSON object"),
        (b'{"body": "x"}', "keys are body"),
        (b'{"text": 5}', "must be a string"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "x", "images": ["a.png"]}', "images"),
        (b'{"input_ids": [1, 257]}', "token 257 is outside"),
        (b'{"input_ids": [1, -1]}', "token -1 is outside"),
        (b'{"input_ids": [1, 99999999999999999999]}', "is outside"),
        (b'{"input_ids": [1, 2], "labels": [1, 300]}', "label 300 is outside"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "1 labels"),
        (b'{"input_ids": [1, 2], "completion_mask": [0, 1]}', "completion_mask"),
        (b'{"input_ids": [1, 2.5]}', "whole numbers"),
        (b'{"input_ids": [1, 0], "attention_mask": [1, 0]}', "padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(read, tmp_path, line, cause):
    with pytest.raises(InputError, match=rf"data\.jsonl:3: .*{cause}"):
        read(CLEAN.encode() + line)
    assert not [path for path in (tmp_path / "cache/tokens").iterdir() if path.suffix != ".lock"]


def test_data_that_cannot_be_trained_on_is_refused(read):
    with pytest.raises(InputError, match="Nothing to predict"):
        read('{"input_ids": [1, 2], "labels": [1, -100]}')
    with pytest.raises(InputError, match="no tokenizer"):
        read(CLEAN, tokenizer=Tokenizer({}))


def test_data_is_read_once_and_again_when_it_changes(read, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SETTLED_SECONDS", 0)
    first = read('{"text": "aaa"}')
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_digest", None)
        patch.setattr(Tokenizer, "encode", None)
        assert open_corpus([DataSource(str(tmp_path / "data.jsonl"))], BYTES, 257, tmp_path / "cache") == first
    assert read('{"text": "bbb"}').fingerprint != first.fingerprint


def test_a_change_that_keeps_the_size_and_the_time_is_seen(read, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SETTLED_SECONDS", 0)
    first, path = read('{"text": "aaa"}'), tmp_path / "data.jsonl"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # within one tick of the clock, the waiting time guards it
        path.write_text('{"text": "aba"}')
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache").fingerprint != first.fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(read, tmp_path, monkeypatch):
    def encode(self, texts):
        (tmp_path / "data.jsonl").write_text('{"text": "new"}')
        return [[1, 2]]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with pytest.raises(InputError, match="changed while"):
        read('{"text": "old"}')
    assert not list((tmp_path / "cache").glob("tokens/shard*"))


def test_files_folders_and_globs(tmp_path):
    for name in ("b.txt", "a.jsonl", "sub/c.txt", ".hidden/d.txt", "notes.md", "odd[1].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        return [file.path.name for file in find_files(str(tmp_path / pattern))]

    assert found(".") == found("**") == ["a.jsonl", "b.txt", "odd[1].txt", "c.txt"]
    assert found("*.jsonl") == ["a.jsonl"]
    assert found("odd[1].txt") == ["odd[1].txt"]
    with pytest.raises(InputError, match=r"Did you mean .*a\.jsonl"):
        found("a.json")
    with pytest.raises(InputError, match=r"Those are \.jsonl"):
        found("notes.md")


def test_files_that_are_not_read_are_reported(read, tmp_path, capfd):
    (tmp_path / "more.jsonl.xz").touch()
    (tmp_path / "empty.jsonl").touch()
    read(CLEAN)
    open_corpus([DataSource(str(tmp_path / "*.jsonl*"))], BYTES, 257, tmp_path / "cache")
    warnings = capfd.readouterr().err
    assert "left out: more.jsonl.xz" in warnings
    assert "empty.jsonl has no rows" in warnings


def test_a_damaged_cache_is_built_again(read):
    corpus = read(CLEAN)
    expected = documents(corpus, "targets")
    corpus.shards[0].table.path.unlink()
    assert documents(read(CLEAN), "targets") == expected
    assert corpus.shards[0].table.path.exists()
