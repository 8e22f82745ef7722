"""The records of a data file, each with its line, whatever the file's format, encoding and compression."""

import codecs
import csv
import gzip
import io
import itertools
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from truemesh.data.json_text import MAX_ROW, BadText, json_values, parse_json, too_long
from truemesh.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A line's number, or in a table a row's, and its value.
Records = Iterator[tuple[int, Any]]
KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
# Tokenising takes about a hundred times a text's size in memory, so a longer text file becomes several documents.
MAX_TEXT_DOCUMENT = 1 << 20
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Bad bytes pass as this lone surrogate, so that the error can name their line.
_BAD_BYTES = "\udcff"
codecs.register_error("truemesh.mark", lambda error: (_BAD_BYTES, error.end))


class _StrayQuote(BadText):
    """Text follows a closing quote."""


def kind_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    suffix = (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix
    return suffix if suffix in KINDS else None


def read_records(path: Path, name: str, wanted: Collection[str], on_share: Callable[[float], None]) -> Records:
    """`wanted` has the columns that matter, in lower case. `on_share` is told how far the reading has come."""
    kind, number, size = kind_of(path), 0, path.stat().st_size or 1
    with ExitStack() as stack:
        raw = stack.enter_context(path.open("rb"))
        try:
            content = stack.enter_context(_decompressed(raw))
            if kind in (".parquet", ".arrow"):
                if content is not raw:  # a table is read from its end
                    content, packed = stack.enter_context(tempfile.TemporaryFile()), content
                    shutil.copyfileobj(packed, content)
                records = _table(content, kind, wanted)
            else:
                records = _from_text(_decoded(content), kind, wanted)
            for number, value in records:
                on_share(raw.tell() / size)
                yield number, value
        except BadText as error:
            raise InputError(f"{name}:{error.line}: {error.cause}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise InputError(
                f"{name}:{number + 1}: the compressed file is cut short or damaged, here or further on "
                f"({first_line(error)}). Copy or download it again."
            ) from None


def _decompressed(raw: io.BufferedReader) -> Any:
    """By its first bytes and not by its name: browsers unpack files, and pandas calls its own Parquet `.gzip`."""
    start = raw.peek(4)[:4]
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":
        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return raw


def _decoded(content: Any) -> IO[str]:
    start = content.peek(4)
    encoding = next((name for name, marks in _MARKS.items() if start.startswith(marks)), "utf-8-sig")
    return io.TextIOWrapper(content, encoding, "truemesh.mark")


def _from_text(file: IO[str], kind: str | None, wanted: Collection[str]) -> Records:
    if kind == ".txt":
        return _text(file)
    if kind in (".csv", ".tsv"):
        return _delimited(file, wanted)
    return _json(file, may_span_lines=kind == ".json")


def _lines(file: IO[str], first: int = 1) -> Iterator[str]:
    for number in itertools.count(first):
        if not (line := file.readline(MAX_ROW + 1)):
            return
        if len(line) > MAX_ROW:
            raise too_long(number)
        yield _checked(line, number)


def _checked(line: str, number: int) -> str:
    if "\0" in line:
        raise BadText(number, "a NUL character, so this is not UTF-8 text. Save the file as UTF-8.")
    if _BAD_BYTES in line:
        raise BadText(number, "the text is not valid Unicode. Save the file as UTF-8.")
    return line


def _text(file: IO[str]) -> Records:
    lines: list[str] = []
    size, number, first = 0, 1, 1
    while line := _checked(file.readline(MAX_TEXT_DOCUMENT), number):
        if size + len(line) > MAX_TEXT_DOCUMENT:
            yield first, {"text": "".join(lines)}
            lines, size, first = [], 0, number
        lines.append(line)
        size += len(line)
        number += line.endswith("\n")
    yield first, {"text": "".join(lines)}


def _json(file: IO[str], may_span_lines: bool) -> Records:
    start = file.read(4096)
    _checked(start.partition("\n")[0], 1)
    file.seek(0)
    if may_span_lines or start.lstrip().startswith("["):
        yield from json_values(file)
        return
    for number, line in enumerate(_lines(file), start=1):
        # Files joined with `cat` keep their byte-order marks.
        if line := line.removeprefix("\ufeff").rstrip():
            yield number, parse_json(line, number)


def _delimited(file: IO[str], wanted: Collection[str]) -> Records:
    # Excel may name the delimiter on a line of its own.
    lines = enumerate(_lines(file), start=1)
    number, line = next((each for each in lines if each[1].strip() and not each[1].startswith("sep=")), (0, ""))
    if not line:
        return
    csv.field_size_limit(MAX_ROW)
    headers = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in ",;\t"}
    delimiter = max(headers, key=lambda each: (len(_chosen(headers[each], wanted)), len(headers[each])))
    header = headers[delimiter]
    if not _chosen(header, wanted):
        raise BadText(number, _no_columns(header))
    if len({*(named := [name for name in header if name.strip().lower() in wanted])}) < len(named):
        raise BadText(number, "two columns have the same name. Remove or rename one.")
    # With one column there is no telling which delimiter the writer had in mind, and so which it left unquoted.
    dialect: dict[str, Any] = {"delimiter": delimiter if len(header) > 1 else "\uffff", "strict": True}
    # A header typed with a space after each comma tells that those in the rows are not text either.
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])

    def from_start(**more: Any) -> Records:
        file.seek(0)
        return _cells(itertools.islice(_lines(file), number, None), number, header, dialect | more)

    is_unquoted = delimiter == "\t" and len(header) > 1 and _is_unquoted(from_start)
    yield from from_start(quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL)


def _is_unquoted(from_start: Callable[..., Records]) -> bool:
    """Tab-separated files are written both with quoting and without. Raises if it matters and cannot be told."""
    count, escapes = 0, False
    try:
        for _, row in from_start(quoting=csv.QUOTE_NONE):
            count += 1
            escapes = escapes or any(cell and cell[0] == '"' and '""' in cell for cell in row.values())
    except BadText:
        return False
    try:
        if escapes or sum(1 for _ in from_start()) == count:
            return False
    except _StrayQuote:
        return True
    line = next((number for number, row in from_start() if any("\n" in (cell or "") for cell in row.values())), 1)
    raise BadText(line, "the quote here may start a cell of several lines, or be part of the text. Save it as CSV.")


def _cells(lines: Iterator[str], before: int, header: list[str], dialect: dict[str, Any]) -> Records:
    reader, number = csv.reader(lines, **dialect), before + 1
    try:
        for cells in reader:
            if len(header) > 1 and [cell.removeprefix("\ufeff") for cell in cells] == header:
                pass  # files joined with `cat` keep their headers
            elif len(cells) >= len(header) and not any(cells[len(header) :]):
                yield number, {name: cell or None for name, cell in zip(header, cells, strict=False)}
            elif "".join(cells).strip():
                raise BadText(
                    number,
                    f"the row has {len(cells)} cells, and the header has {len(header)}. "
                    "Put quotes around a cell that holds the delimiter or a line break.",
                )
            number = before + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(number) from None
        kind = _StrayQuote if "expected after" in str(error) else BadText
        raise kind(number, 'a quoted cell does not end where it should. Write a " inside one as "".') from None


def _table(file: IO[bytes], kind: str | None, wanted: Collection[str]) -> Records:
    import pyarrow as pa
    import pyarrow.parquet

    number = 0
    try:
        if kind == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(256, columns=_chosen(names, wanted), use_threads=False)
        else:
            batches = _arrow_batches(file)
            names = batches.schema.names
        if not (chosen := _chosen(names, wanted)):
            raise BadText(1, _no_columns(names))
        for batch in batches:
            is_large = batch.nbytes > MAX_ROW
            for row in batch.select(chosen).to_pylist():
                number += 1
                if is_large and _size(row) > MAX_ROW:
                    raise too_long(number)
                yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise BadText(number + 1, f"the table cannot be read ({first_line(error)}). Save or copy it again.") from None


def _arrow_batches(file: IO[bytes]) -> Any:
    import pyarrow as pa

    file.seek(0)
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if not has_footer:
        return pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return pa.RecordBatchReader.from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))


def _without_nulls(value: Any) -> Any:
    """A table gives each object every key that any object in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) and value and type(value[0]) is dict else value


def _size(value: Any) -> int:
    """In characters and numbers. An image's bytes do not count."""
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _chosen(names: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in wanted]


def _no_columns(names: list[str]) -> str:
    return (
        f"the columns are {', '.join(names):.200}, and none is one that truemesh reads. The file needs a header with "
        'text, or with prompt and completion. Name other columns as { path = "...", columns = { text = "body" } }.'
    )
