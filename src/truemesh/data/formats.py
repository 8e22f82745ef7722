"""The records of a data file, each with its line, whatever the file's format, encoding and compression."""

import csv
import io
import itertools
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from isal import isal_zlib
from xopen import xopen

from truemesh.errors import InputError, first_line
from truemesh.files import IS_LFS_POINTER, LFS_POINTER

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A line's number, or in a table a row's, and its value. That is a BadText for a bad row that the reading can pass.
Records = Iterator[tuple[int, Any]]
KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
# Tokenising takes about a hundred times a text's size in memory, so a longer text file becomes several documents.
MAX_TEXT_DOCUMENT = 1 << 20
# Characters in one row, and levels of lists and objects.
MAX_ROW, MAX_DEPTH = 1 << 24, 64
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW:,} characters. Split it into several."
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."
_NOT_UNICODE = "the text is not valid Unicode. Save the file as UTF-8."
_QUOTING = "Put quotes around a cell that holds the delimiter or a line break."
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# What a file may expand to: so many bytes, or so many times its size. Text shrinks to a third, or at best a hundredth.
FREE_EXPANSION, MAX_EXPANSION = 1 << 27, 300
# A text may start with "BZh", and pzstd starts with a skippable frame. xopen's own guess is wrong for both.
_PACKED = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)|(?P<zst>\(\xb5/\xfd|[P-_]\*M\x18)"
)
# How a file starts, the kind that may start so, and what it is.
_OTHER_KINDS = {
    re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0"): ("", "a zip archive or an Excel workbook. Unpack it, or save as CSV."),
    re.compile(rb"(?s).{257}ustar[\0 ][\0 0]{2}|7z\xbc\xaf|Rar!\x1a"): ("", "a tar, 7z or rar archive. Unpack it."),
    re.compile(rb"PAR1\x15"): (".parquet", "a Parquet file. Name it .parquet."),
    re.compile(rb"ARROW1\0|\xff{4}"): (".arrow", "an Arrow file. Name it .arrow."),
    re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)"): (
        ".txt",
        "an HTML or XML page, as a failed download leaves. Download the raw file.",
    ),
}
_FROM_DECOMPRESSORS: tuple[Any, ...] = (EOFError, OSError, isal_zlib.error, zstd.ZstdError, lzma.LZMAError)
_CHUNK = 1 << 16
# What starts a row or an array. Files joined with `cat` keep their byte-order marks.
_NOT_A_GAP = re.compile(r"[^\s,\ufeff]")
_ARRAY_OF_ROWS = re.compile(r"\[\s*([{\]]|\Z)")


class BadText(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class _StrayQuote(BadText):
    """Text follows a closing quote."""


def without_compression(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_COMPRESSED) else name


def kind_of(path: Path) -> str | None:
    suffix = Path(without_compression(path.name).lower()).suffix
    return suffix if suffix in KINDS else None


def read_records(
    path: Path, name: str, wanted: Collection[str], on_share: Callable[[float], None], every_column: bool = False
) -> Records:
    """`wanted` has the columns that matter, in lower case. `on_share` is told how far the reading has come."""
    kind, number, size = kind_of(path), 0, path.stat().st_size or 1
    with ExitStack() as stack:
        # xopen trusts a name if it sees one, but browsers unpack files, and pandas calls its own Parquet `.gzip`.
        raw = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
        try:
            content: Any = raw
            if packed := _PACKED.match(raw.peek(10)):
                unpacked: Any = partial(xopen, raw, "rb", threads=0, format=packed.lastgroup)
                # A fault is left to the reading proper, which knows its line.
                with suppress(*_FROM_DECOMPRESSORS), unpacked() as ahead:
                    _check_expansion(map(len, iter(partial(ahead.read, _CHUNK), b"")), size)
                raw.seek(0)
                content = stack.enter_context(unpacked())
            _check_kind(head := content.peek(300)[:300], kind)
            if kind in (".parquet", ".arrow"):
                if packed:  # a table is read from its end
                    content, stream = stack.enter_context(tempfile.TemporaryFile()), content
                    shutil.copyfileobj(stream, content)
                records = _table(content, kind, wanted, every_column, size)
            else:
                # Bad bytes pass as surrogates, so that the error can name their line. Only UTF-8 can go on after one.
                encoding = json.detect_encoding(head)
                text = io.TextIOWrapper(content, encoding, "surrogateescape" if "utf-8" in encoding else "strict")
                if kind in (".csv", ".tsv"):
                    records = _delimited(text, wanted)
                else:
                    records = _text(text) if kind == ".txt" else _json(text)
            for number, value in records:
                on_share(raw.tell() / size)
                yield number, value
        except BadText as error:
            raise InputError(f"{name}:{error.line}: {error.cause}") from None
        except UnicodeError:
            raise InputError(f"{name}:{number + 1}: here or further on, {_NOT_UNICODE}") from None
        except _FROM_DECOMPRESSORS as error:
            if isinstance(error, OSError) and error.errno:  # the system's, and not a decompressor's
                raise
            raise InputError(
                f"{name}:{number + 1}: the compressed file is cut short or damaged, here or further on "
                f"({first_line(error)}). Copy or download it again."
            ) from None


def _check_expansion(sizes: Iterable[int], packed: int) -> None:
    """Before the first row, since unpacking is hundreds of times as fast as tokenising."""
    if any(total > max(FREE_EXPANSION, MAX_EXPANSION * packed) for total in itertools.accumulate(sizes)):
        raise BadText(
            1,
            f"the file's {packed:,} bytes expand beyond the limit, which is {FREE_EXPANSION >> 20} MiB or "
            f"{MAX_EXPANSION} times a file's size. If it is meant to, save its rows uncompressed.",
        )


def _check_kind(head: bytes, kind: str | None) -> None:
    if head.startswith(LFS_POINTER):
        raise BadText(1, f"this {IS_LFS_POINTER}")
    for start, (right_for, cause) in _OTHER_KINDS.items():
        if kind != right_for and start.match(head):
            raise BadText(1, f"the name says {kind}, but this is {cause}")


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), start=1):
        if len(line) > MAX_ROW:
            raise BadText(number, _TOO_LONG)
        yield _checked(line, number)


def _checked(line: str, number: int) -> str:
    if "\0" in line:
        raise BadText(number, "a NUL character, so this is not UTF-8 text. Save the file as UTF-8.")
    try:
        line.encode()
    except UnicodeError:
        raise BadText(number, _NOT_UNICODE) from None
    return line


def _text(file: io.TextIOWrapper) -> Records:
    # Without a mark the byte order is a guess, and in plain text nothing would show a wrong one.
    if file.encoding.endswith(("-le", "-be")):
        raise BadText(1, _NOT_UNICODE)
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


class _LimitedDecoder(json.JSONDecoder):
    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            value, end = super().raw_decode(s, idx)
            brackets = s.count("[", idx, end) + s.count("{", idx, end)  # far quicker to count than levels
            if brackets > MAX_DEPTH and _depth(value) > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        if end - idx > MAX_ROW:
            raise ValueError(_TOO_LONG)
        return value, end


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and (keys := [key for key, value in pairs if found[key] != value]):
        raise ValueError(f'an object has two values for "{keys[0]:.40}". Remove one.')
    return found


# pandas leaves NaN for a missing text.
JSON = _LimitedDecoder(object_pairs_hook=_object, parse_constant=lambda name: None)


def _json(file: IO[str]) -> Records:
    """The elements of the arrays in the file, and the values outside any, each with the line on which it starts."""
    text, end, line, in_array = "", 0, 1, False
    while True:
        start = found.start() if (found := _NOT_A_GAP.search(text, end)) else len(text)
        line += text.count("\n", end, start)
        if text.startswith("]", start) if in_array else _ARRAY_OF_ROWS.match(text, start):
            end, in_array = start + 1, not in_array
            continue
        try:
            value, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A mistake with a line's end after it is not the buffer's end.
            may_be_cut = len(text) - start <= MAX_ROW and text.find("\n", error.pos) < 0
            if may_be_cut and (more := file.read(max(_CHUNK, len(text) - start))):
                text, end = text[start:] + more, 0
                continue
            if start == len(text) and not in_array:
                return
            value = BadText(line, _not_json(text[start:], error.msg, error.pos - start, line))
        except ValueError as error:
            value = BadText(line, str(error))
        if isinstance(value, BadText):
            if text.find("\n", start) < 0 and len(text) - start <= MAX_ROW:
                text += file.readline(MAX_ROW)
            end = text.find("\n", start) + 1 or len(text)
            # Only between JSON lines is it clear where the next row starts.
            if in_array or end - start > MAX_ROW or text[start:end].strip() in ("{", "["):
                raise value
        yield line, value
        line += text.count("\n", start, end)


def _not_json(row: str, cause: str, position: int, line: int) -> str:
    if not row:
        return "not valid JSON (the file ends inside the array)."
    parsed = row if cause.startswith("Unterminated") else row[: position + 1]
    if len(_checked(parsed, line)) > MAX_ROW:
        return _TOO_LONG
    place = f"character {position + 1} of the row that starts on this line"
    return f"not valid JSON ({cause}: {place}). There it has {row[position : position + 8]!r}."


def _delimited(file: IO[str], wanted: Collection[str]) -> Records:
    # Excel may name the delimiter on a line of its own.
    lines = enumerate(_lines(file), start=1)
    number, line = next((each for each in lines if each[1].strip() and not each[1].startswith("sep=")), (0, ""))
    if not line:
        return
    # The header decides, since sniffers take a text's own commas, apostrophes and backslashes for the dialect's.
    headers = {delimiter: _next_row(csv.reader([line], delimiter=delimiter)) for delimiter in ",;\t"}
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
    count, bad, escapes = 0, 0, False
    for _, row in from_start(quoting=csv.QUOTE_NONE):
        count += 1
        if isinstance(row, BadText):
            bad += 1
        else:
            escapes = escapes or any(cell and cell[0] == '"' and '""' in cell for cell in row.values())
    if escapes:
        return False
    try:
        are_bad = [isinstance(row, BadText) for _, row in from_start()]
    except _StrayQuote:
        if bad:
            raise
        return True
    if len(are_bad) == count or sum(are_bad) < bad:
        return False
    line = next(
        (
            number
            for number, row in from_start()
            if isinstance(row, dict) and "\n" in "".join(filter(None, row.values()))
        ),
        1,
    )
    raise BadText(line, "the quote here may start a cell of several lines, or be part of the text. Save it as CSV.")


def _cells(lines: Iterator[str], before: int, header: list[str], dialect: dict[str, Any]) -> Records:
    reader, number = csv.reader(lines, **dialect), before + 1
    try:
        while (cells := _next_row(reader)) is not None:
            if len(header) > 1 and [cell.removeprefix("\ufeff") for cell in cells] == header:
                pass  # files joined with `cat` keep their headers
            elif len(cells) >= len(header) and not any(cells[len(header) :]):
                yield number, {name: cell or None for name, cell in zip(header, cells, strict=False)}
            elif "".join(cells).strip():
                cause = f"the row has {len(cells)} cells, and the header has {len(header)}. {_QUOTING}"
                yield number, BadText(number, cause)
            number = before + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise BadText(number, _TOO_LONG) from None
        kind = _StrayQuote if "expected after" in str(error) else BadText
        raise kind(number, 'a quoted cell does not end where it should. Write a " inside one as "".') from None


def _next_row(reader: Iterator[list[str]]) -> Any:
    """None at the end. The limit on a cell is the whole process's, so it is raised only for this moment."""
    limit = csv.field_size_limit(MAX_ROW)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _table(file: IO[bytes], kind: str | None, wanted: Collection[str], every_column: bool, size: int) -> Records:
    import pyarrow as pa
    import pyarrow.parquet

    number = 0
    try:
        if kind == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names, groups = table.schema_arrow.names, [*map(table.metadata.row_group, range(table.num_row_groups))]
            _check_expansion((max(group.total_byte_size, 16 * group.num_rows) for group in groups), size)
            # Each row may repeat one value that is as large as its whole group.
            rows = max(4, 256 // (1 + max((group.total_byte_size for group in groups), default=0) // (1 << 20)))
            read = None if every_column else _chosen(names, wanted)
            batches: Any = partial(table.iter_batches, rows, columns=read, use_threads=False)
        else:
            batches = partial(_arrow_batches, file)
            names = batches().schema.names
        if not (chosen := _chosen(names, wanted)):
            raise BadText(1, _no_columns(names))
        _check_expansion((batch.nbytes for batch in batches()), size)
        for batch in batches():
            is_large = batch.nbytes > MAX_ROW
            columns = batch if every_column else batch.select(chosen)
            with_json = {field.name: field.type for field in columns.schema if "arrow.json" in str(field.type)}
            for row in columns.to_pylist():
                number += 1
                if is_large and _size(row) > MAX_ROW:
                    raise BadText(number, _TOO_LONG)
                row = {name: _without_nulls(value) for name, value in row.items()}
                try:
                    row |= {name: _decoded(row[name], kind) for name, kind in with_json.items()}
                except ValueError as error:
                    row = BadText(number, f"a cell of the type JSON is not valid JSON ({error}).")
                yield number, row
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


def _decoded(value: Any, kind: Any) -> Any:
    """The datasets library stores whatever differs in type between rows as JSON text, at any depth."""
    if isinstance(value, dict):
        return {key: _decoded(each, kind.field(key).type) for key, each in value.items()}
    if isinstance(value, list):
        return [_decoded(each, kind.value_type) for each in value]
    return JSON.decode(value) if value is not None and getattr(kind, "extension_name", "") == "arrow.json" else value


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
