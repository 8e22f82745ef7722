"""However a file was saved, it gives the same tokens. What is broken is refused with its line."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.reading import BYTES, corpus_of
from truemesh.data import formats
from truemesh.data.corpus import open_corpus
from truemesh.data.formats import zstd
from truemesh.data.sources import DataSource
from truemesh.errors import InputError

TEXTS = ["one\u2028line\x85", 'zwölf, "quoted";\n\n\ttwo lines 😀', "007", " NaN "]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def delimited(rows, delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows({key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in rows)
    return text.getvalue()


def table(rows, write=pyarrow.parquet.write_table):
    write(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def arrow(new_writer):
    def write(rows, file):
        with new_writer(file, rows.schema) as writer:
            writer.write_table(rows, max_chunksize=1)

    return lambda rows: table(rows, write)


TEXT_FORMS = {
    "lines.jsonl": jsonl,
    "lines.ndjson": jsonl,
    "lines.json": jsonl,
    "indented.json": lambda rows: jsonl(rows, indent=2),
    "array.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False) + "\n",
    "array.jsonl": json.dumps,
    "comma.csv": delimited,
    "semicolon.csv": lambda rows: delimited(rows, ";"),
    "named.csv": lambda rows: "sep=;\n" + delimited(rows, ";"),
    "tab.csv": lambda rows: delimited(rows, "\t"),
    "all-quoted.csv": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "tab.tsv": lambda rows: delimited(rows, "\t"),
}
TABLES = {"a.parquet": table, "stream.arrow": arrow(pa.ipc.new_stream), "file.arrow": arrow(pa.ipc.new_file)}
SAVINGS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
}
PACKINGS = {
    "": lambda content: content,
    ".gz": gzip.compress,
    # Two frames, as parallel compressors write.
    ".ZST": lambda content: zstd.compress(content[:9]) + zstd.compress(content[9:]),
    ".gzip": lambda content: content,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    corpus = corpus_of(tmp_path_factory.mktemp("clean"), jsonl(ROWS))
    assert [corpus.document(index)[0] for index in range(len(TEXTS))] == BYTES.encode(TEXTS)
    return corpus.fingerprint


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_every_way_to_save_a_text_format_gives_the_same_tokens(tmp_path, clean, name):
    for saving, encode in SAVINGS.items():
        for suffix, pack in PACKINGS.items() if saving in ("plain", "utf-16") else [("", bytes)]:
            content = pack(encode(TEXT_FORMS[name](ROWS)))
            assert corpus_of(tmp_path, content, name.upper() + suffix).fingerprint == clean, (saving, suffix)


@pytest.mark.parametrize("name", TABLES)
def test_tables_give_the_same_tokens(tmp_path, clean, name):
    for suffix, pack in PACKINGS.items():
        assert corpus_of(tmp_path, pack(TABLES[name](ROWS)), name + suffix).fingerprint == clean


@pytest.mark.parametrize("name", [*TEXT_FORMS, *TABLES])
def test_keys_in_any_case_and_empty_texts(tmp_path, clean, name):
    rows = [{" Text": text} for text in ["", *TEXTS[:2], None, *TEXTS[2:]]]
    corpus = corpus_of(tmp_path, (TEXT_FORMS | TABLES)[name](rows), name)
    assert (corpus.fingerprint, corpus.skipped) == (clean, 2)


@pytest.mark.parametrize("name", ["array.json", "comma.csv", "a.parquet"])
def test_lists_survive_a_table(tmp_path, name):
    def call(**arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    asked = {"role": "user", "content": "?"}
    for rows in (
        [{"messages": [asked, call(a=1)]}, {"messages": [asked, call(b="x"), {"role": "assistant", "content": "!"}]}],
        [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, {"input_ids": [4, 5], "labels": None}],
    ):
        saved = corpus_of(tmp_path, (TEXT_FORMS | TABLES)[name](rows), name)
        assert saved.fingerprint == corpus_of(tmp_path, jsonl(rows)).fingerprint


def test_what_pandas_and_plain_joins_write(tmp_path):
    def same(content, name, rows):
        return corpus_of(tmp_path, content, name).fingerprint == corpus_of(tmp_path, jsonl(rows)).fingerprint

    chat = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "so"}]
    assert same(delimited([{"": 0, "messages": str(chat)}]), "a.csv", [{"messages": chat}])
    assert same(delimited(ROWS[2:]) * 2, "a.csv", ROWS[2:] * 2)
    pair = {"prompt": chat[:1], "completion": chat[1:]}
    assert same(delimited([{key: str(value) for key, value in pair.items()}]), "a.csv", [pair])
    assert same('id, text\n1, "a, b"\n2, c', "a.csv", [{"text": "a, b"}, {"text": "c"}])
    assert same('{"text": NaN}\n{"text": "a"}', "a.jsonl", [{"text": "a"}])
    assert same('id\ttext\n1\t"Hi," she said\n2\tb"\n', "a.tsv", [{"text": '"Hi," she said'}, {"text": 'b"'}])


def test_zstandard_as_pzstd_and_long_mode_write_it(tmp_path, clean):
    skippable = bytes.fromhex("502a4d18 04000000 00000000")
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = skippable + packer.compress(jsonl(ROWS).encode()) + packer.flush()
    assert corpus_of(tmp_path, content, "a.jsonl.zst").fingerprint == clean


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_joined_arrays_with_nan_and_half_an_emoji_in_another_column(tmp_path, clean, name):
    rows = [row | {"score": float("nan"), "title": "\ud83d"} for row in ROWS]
    content = b"".join(json.dumps(part).encode("utf-8-sig") for part in (rows[:2], rows[2:]))
    assert corpus_of(tmp_path, content, name).fingerprint == clean


def test_a_cell_of_megabytes_leaves_the_process_its_own_limit(tmp_path):
    limit, text = csv.field_size_limit(), "x" * (1 << 21)
    (path := tmp_path / "a.csv").write_text(f"text\n{text}\n")
    records = formats.read_records(path, "a.csv", {"text"}, lambda share: None)
    assert next(records) == (2, {"text": text})
    assert csv.field_size_limit() == limit < len(text)


def test_compressed_text(tmp_path):
    packed = corpus_of(tmp_path, gzip.compress("a\r\nü".encode("utf-16")), "a.TXT.gz")
    assert packed.fingerprint == corpus_of(tmp_path, '{"text": "a\\nü"}').fingerprint


def test_a_folder_that_the_datasets_library_saved(tmp_path, clean):
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(folder := str(tmp_path / "saved"), num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(folder).map(lambda row: {"more": 1}).shuffle()
    assert list(tmp_path.rglob("cache-*"))
    train, held = (
        open_corpus([DataSource(folder, splits=names)], BYTES, 257, tmp_path / "cache")
        for names in (("train",), ("dev", "test"))
    )
    assert (train.fingerprint, held.documents) == (clean, 1)


@given(st.lists(st.text(), max_size=6), st.integers(1, 40), st.sampled_from([None, 0, 2]))
def test_an_array_reads_alike_wherever_it_is_cut(texts, chunk, indent):
    rows = [{"text": text, "more": [False, None, 1.5e10]} for text in texts]
    text = json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_CHUNK", chunk)
        found = list(formats._json(io.StringIO(text)))
    assert [value for _, value in found] == rows
    assert all("{" in text.split("\n")[line - 1] for line, _ in found)


@given(
    st.sampled_from([*TEXT_FORMS, *TABLES]), st.sampled_from(list(PACKINGS)), st.integers(0, 99), st.binary(max_size=2)
)
def test_damage_anywhere_gives_no_traceback(name, suffix, share, noise):
    content = (TEXT_FORMS | TABLES)[name](ROWS)
    content = PACKINGS[suffix](content if isinstance(content, bytes) else content.encode())
    at = share * len(content) // 100
    with tempfile.TemporaryDirectory() as folder:
        try:
            corpus = corpus_of(Path(folder), content[:at] + (noise and noise + content[at + 1 :]), name + suffix)
        except InputError as error:
            assert name in str(error)
        else:
            assert corpus.documents


GOOD = '{"text": "a"}'
DEEP = '{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[\n{GOOD},\n[{GOOD}]]", "3: .*not a JSON object"),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "3: .*ends inside the array"),
        ("a.json", f'[\n{GOOD},\n{{"text":\n oops}}]', "3: not valid JSON .*character 11 "),
        ("a.json", f"[\n{GOOD},\n5]", "3: .*not a JSON object"),
        ("a.json", f"[\n{GOOD},\n{DEEP}]", "3: .*limit of 64 levels"),
        ("a.json", "\n" + "[" * 100_000, "2: .*limit of 64 levels"),
        ("a.json", f"[\n{GOOD},\n".encode() + b'{"text": "\xe9"}]', "3: .*UTF-8"),
        ("a.json", f'{{"data": [{GOOD}]}}', "1: .*keys are data"),
        ("a.jsonl", f"{GOOD}\n{DEEP}", "2: .*limit of 64 levels"),
        ("a.jsonl", f'{GOOD}\n{{"text": "a", "text": "b"}}', '2: .*two values for "text"'),
        ("a.jsonl", f'{GOOD}\n{{"text": "a", "TEXT": "b"}}', '2: two keys spell "text"'),
        ("a.jsonl", f'{GOOD}\n{{"text": "\\ud83d"}}', "2: .*not valid Unicode"),
        ("a.jsonl", f"{GOOD}\n{GOOD[:-1]}\n{GOOD}", "2: not valid JSON"),
        ("a.jsonl", f"{GOOD}\n\0\0\0\0", "2: a NUL"),
        ("a.jsonl", f"{GOOD}\n{GOOD}".encode("utf-16")[:-1], "1: here or further on, .*not valid Unicode"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "1: .*cut short"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-8] + bytes(8), "1: .*damaged"),
        ("a.jsonl.zst", zstd.compress(GOOD.encode() * 9)[:-3], "1: .*cut short"),
        ("a.csv", "first row,of data\nb,c", "1: the columns are first row, of data"),
        ("a.csv", "text,text\na,b", "1: two columns"),
        ("a.csv", "text,Text\na,b", "2: two keys"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,b,c', "4: the row has 3 cells"),
        ("a.csv", "id,text\n1,a\n2", "3: the row has 1 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c', "3: a quoted cell does not end"),
        ("a.csv", b"id;text\n1;a\n2;caf\xe9", "3: .*UTF-8"),
        ("a.csv", "messages\n[oops", '2: "messages" must be a list'),
        ("a.tsv", 'id\ttext\n1\t"Stay\n2\tb\n3\t5"', "2: the quote here may start"),
        ("a.tsv", 'id\ttext\n1\t"a"\n2\t"cut sho', "3: a quoted cell does not end"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"c" d', "3: a quoted cell does not end"),
        ("a.txt", "一个".encode("utf-16-le"), "1: .*UTF-8"),
        ("a.txt", b"a\nb\n\xff", "3: .*UTF-8"),
        ("a.parquet", table(ROWS)[:-9], "1: the table cannot be read"),
        ("a.parquet", table([{"body": "a"}]), "1: the columns are body"),
        ("a.parquet", table([{"text": None}, {"text": 5}]), "2: .*must be a string"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}:{message}"):
        corpus_of(tmp_path, content, name)


@pytest.mark.parametrize("start", ['a.jsonl:\n{"text": "', 'a.json:[\n{"text": "', "a.csv:text\n", 'b.csv:text\n"'])
def test_an_endless_row_is_refused_before_all_of_it_is_read(tmp_path, start):
    name, _, start = start.partition(":")
    filler = gzip.compress((b"x" * 1023 + (b"\n" if name == "b.csv" else b"x")) * 1024)
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode()) + filler * 100 + b"never reached")
    with pytest.raises(InputError, match=":2: the row is longer than the limit of 16,777,216"):
        list(formats.read_records(path, name, {"text"}, lambda share: None))


def test_a_table_has_the_same_limit(tmp_path):
    with pytest.raises(InputError, match=":2: the row is longer than the limit"):
        corpus_of(tmp_path, table([{"text": "a"}, {"text": "x" * (formats.MAX_ROW + 1)}]), "a.parquet")
