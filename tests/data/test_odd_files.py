"""Files that are not what their names say, files that expand without end, and paths typed on Windows."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
import subprocess
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest

from truemesh.data import formats
from truemesh.data.formats import zstd
from truemesh.data.sources import find_files
from truemesh.errors import InputError
from truemesh.models.source import _find_files
from truemesh.models.weight_files import list_tensors
from truemesh.run.recipe_file import read_recipe

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
ROW = b'{"text": "aaaa"}\n'


def read(path, content):
    path.write_bytes(content)
    return [row for _, row in formats.read_records(path, path.name, {"text"}, lambda share: None)]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", "text\na")


def tarred(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json.gz", "a.txt", "a.parquet", "a.arrow"])
def test_a_file_of_another_kind_is_named_for_what_it_is(tmp_path, name):
    others = {
        "Git LFS pointer": POINTER,
        "zip archive": written(zipped),
        "a tar": written(tarred),
        "Parquet file": written(lambda file: pa.parquet.write_table(pa.table({"text": ["a"]}), file)),
        "HTML": b"\n<!DOCTYPE html>\n<html>Sign in</html>",
    }
    for cause, content in others.items():
        if (name, cause) in [("a.txt", "HTML"), ("a.parquet", "Parquet file")]:
            assert len(read(tmp_path / name, content)) == 1
        else:
            with pytest.raises(InputError, match=f"{name}:1: .*{cause}"):
                read(tmp_path / name, content)


@pytest.mark.parametrize("text", ["BZh", "BZh9 is how it starts", "PAR1", "PK", "version https://"])
def test_a_text_may_start_as_other_kinds_do(tmp_path, text):
    for pack in (bytes, bz2.compress, gzip.compress, lzma.compress):
        assert read(tmp_path / "a.txt", pack(text.encode())) == [{"text": text}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-32-be"])
def test_corrupt_bytes_in_wide_unicode_are_refused(tmp_path, encoding):
    for broken in ("\udc80", "\ud8d8\udcdc"[::-1], "\ud800"):
        content = f'{{"text": "a"}}\n{{"text": "b{broken}c"}}\n'.encode(encoding, "surrogatepass")
        with pytest.raises(InputError, match="not valid Unicode"):
            read(tmp_path / "a.jsonl", content)


@pytest.mark.parametrize(
    ("name", "open_it"),
    [
        *((name, lambda folder: list_tensors(folder)) for name in ("model.safetensors", "pytorch_model.bin")),
        *(
            (name, lambda folder: _find_files(str(folder)))
            for name in ("tokenizer.json", "tokenizer.model", "config.json")
        ),
        *((name, lambda folder: find_files(str(folder / "t*"))) for name in ("t.npy", "t.bin", "t.idx")),
    ],
)
def test_a_git_lfs_pointer_for_a_model_or_tokens(tmp_path, name, open_it):
    for other in ("config.json", "t.bin", "t.idx"):
        (tmp_path / other).write_text("{}")
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        open_it(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'data.train = "C:\Users\me\a.jsonl"', "a backslash between double quotes"),
        (r'data.train = "data\a.jsonl"', "a backslash between double quotes"),
        ("out\xa0= 1", r"There it has '\xa0= "),
        (r'out = "C:\temp\new"', r"out is 'C:\temp\new', with a control character"),
        (r'data.validation = [{ path = "data\test.jsonl" }]', "with a control character"),
        (r"model.name = 'C:\models\llama'", r"the Windows path C:\models\llama"),
        (r'data.train = ["data\\a.jsonl"]', r"the Windows path data\a.jsonl"),
    ],
)
def test_a_recipe_typed_on_windows(tmp_path, line, cause):
    (tmp_path / "recipe.toml").write_text(line, "utf-8")
    with pytest.raises(InputError, match=re.escape(cause)):
        read_recipe(tmp_path / "recipe.toml", {})


def test_expansion_is_limited_by_a_size_and_by_a_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FREE_EXPANSION", 100_000)
    assert len(read(tmp_path / "a.jsonl.zst", zstd.compress(ROW * 5000))) == 5000
    assert (
        len(read(tmp_path / "a.jsonl.zst", zstd.compress(b"".join(b'{"text": "%d"}' % n for n in range(9000))))) == 9000
    )
    with pytest.raises(InputError, match="expand beyond the limit"):
        read(tmp_path / "a.jsonl.zst", zstd.compress(ROW * 9000))


def read_under_caps(path):
    """In a process with 1 GiB to write to and 60 seconds of CPU time. Gives the count of rows, or the refusal."""
    code = f"""
import pathlib, resource
from truemesh.data import formats
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print(sum(1 for _ in formats.read_records(pathlib.Path({str(path)!r}), "a", {{"text"}}, lambda share: None)))
except formats.InputError as error:
    print(error)
"""
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "filler", "pack"),
    [
        ("a.jsonl.zst", b'{"text": "', b"a", zstd.compress),
        ("a.jsonl.zst", b"", ROW, zstd.compress),
        ("a.json.zst", b"[", ROW + b",", lzma.compress),
        ("a.jsonl.gz", ROW, b"\n", gzip.compress),
        ("a.jsonl.gz", b"", ROW, gzip.compress),
        ("a.csv.gz", b"text\n", b"\n", bz2.compress),
        ("a.txt.zst", b"", b"a b\n", zstd.compress),
        ("a.parquet.zst", b"PAR1", b"\0", zstd.compress),
    ],
    ids=lambda value: getattr(value, "__module__", None),
)
def test_a_small_file_that_expands_to_gigabytes_is_refused(tmp_path, name, start, filler, pack):
    (tmp_path / name).write_bytes(pack(start) + pack(filler * ((1 << 23) // len(filler))) * 1024)
    assert "expand beyond the limit, which is 128 MiB or 300 times" in read_under_caps(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "rows"), [(1, 50_000_000), (100_000, 100_000), (16_000_000, 1000), (200_000_000, 1)]
)
def test_so_is_a_table(tmp_path, length, rows):
    column = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), rows), ["a" * length])
    pa.parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert "expand beyond the limit" in read_under_caps(tmp_path / "a.parquet")


@pytest.mark.slow
def test_a_shard_larger_than_the_memory_is_read(tmp_path):
    rows = "".join(json.dumps({"text": random.Random(at).randbytes(4096).hex() * 16}) + "\n" for at in range(64))
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(rows.encode()) * 256)
    assert len(rows) * 256 > 2 << 30
    assert read_under_caps(tmp_path / "a.jsonl.zst") == str(64 * 256)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(("length", "outcome"), [(16_000_000, "^1$"), (17_000_000, "limit of 16,777,216 characters")])
def test_a_row_of_millions_of_cjk_characters(tmp_path, name, length, outcome):
    text = "漢字" * (length // 2)
    (tmp_path / name).write_text(f'{{"text": "{text}"}}' if name == "a.jsonl" else f"text\n{text}")
    if name == "a.parquet":
        pa.parquet.write_table(pa.table({"text": [text]}), tmp_path / name)
    rows_or_refusal = read_under_caps(tmp_path / name)
    assert re.search(outcome, rows_or_refusal)
