"""The records of a `--data` file, in each format that it may have. Only a bounded part is in memory at a time."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from quant_methods.offline.nesting import TOO_DEEP

FORMATS = "plain text, JSON, JSON Lines, CSV or Parquet"
MAX_RECORD = 32_000_000  # Characters.

_TOO_LONG = f"the record has more than {MAX_RECORD:,} characters; split it"
_BLOCK = 1 << 16  # Characters that are read at a time.
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # Of JSON, apart from strings and numbers.
_PARQUET_BATCH_BYTES, _PARQUET_BATCH_ROWS = 1 << 22, 256
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT = f"if the file is text, save it as UTF-8. Any other must be {', '.join(_OPENERS)} or .parquet, and named so"
_JSON_NAMES, _CSV_NAMES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_MAIN_COLUMNS = {"text", "messages", "body"}
# Prose may begin with a bracket too, as "[1]" and "{{Infobox" do.
_JSON_START = re.compile(r'[\s\[]*\{\s*"|\s*\[[\s\[]*"|\s*(\[\s*){3}')
_COLUMN_NAME = re.compile(r"[\w.:-]*( [\w.:-]+){0,2}")
_NOT_SPACE = re.compile(r"\S")


class Record(NamedTuple):
    place: str  # Such as "line 3", for messages.
    value: Any  # As JSON would give it.


class _Unreadable(ValueError):
    """The message begins with the place, and leaves out the file."""


def read_records(path: Path, fields: Collection[str]) -> Iterator[Record | str]:
    """Plain text has no records, and comes in blocks. Of a table, only the columns among `fields` are read."""
    try:
        if path.suffix.lower() == ".parquet":
            yield from _parquet(path, fields)
        else:
            yield from _text_file(path, fields)
    except _Unreadable as error:
        raise ValueError(f"{path}, {error}.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise ValueError(f"Cannot read {path} ({error.strerror}); give --data a file of {FORMATS}.") from None
        raise ValueError(f"{path} is damaged, or not what its name says ({error}); save it again.") from None


def _text_file(path: Path, fields: Collection[str]) -> Iterator[Record | str]:
    opener = _OPENERS.get(path.suffix.lower())
    suffix = Path(path.stem if opener else path.name).suffix.lower()
    # A byte that is not UTF-8 is let through, so that `_blocks` can name its line.
    with (opener or open)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        rest = _blocks(file)
        start = next(rest, "")
        blocks = itertools.chain([start], rest)
        if suffix in _JSON_NAMES or _JSON_START.match(start):
            yield from _JsonStream(blocks).records()
        elif suffix in _CSV_NAMES or _begins_a_table(start):
            yield from _csv(blocks, start, fields)
        else:
            yield from blocks


def _blocks(file: TextIO) -> Iterator[str]:
    line = 1
    for block in iter(partial(file.read, _BLOCK), ""):
        try:
            block.encode()
        except UnicodeEncodeError as error:
            line += block.count("\n", 0, error.start)
            raise _Unreadable(f"line {line}, is not UTF-8; {_NOT_TEXT}") from None
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise _Unreadable(f"line {line}, has a NUL byte; {_NOT_TEXT}")
        line += block.count("\n")
        yield block


class _JsonStream:
    """Values one after another, as in JSON Lines, or the items of an array.

    ijson could stream these too, but it names no line, and its memory grows with the square of the nesting.
    """

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks = blocks
        self.decoder = json.JSONDecoder()
        self.text = ""
        self.position = 0
        self.line = 1  # Of `position`.

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if character == "[":
                yield from self._items()
            else:
                yield self._value()

    def _items(self) -> Iterator[Record]:
        self.position += 1
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self.position += 1
            elif self._peek() != "]":
                raise _Unreadable(f"line {self.line}, is not JSON (the array lacks a comma or its end); mend it")
        self.position += 1

    def _value(self) -> Record:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError:
                raise _Unreadable(f"line {self.line}: {TOO_DEEP}; remove the record") from None
            except json.JSONDecodeError as error:
                # More text can mend only a string that is still open, or a short token at the very end.
                may_be_cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos <= _LONGEST_TOKEN
                if may_be_cut and self._read_more():
                    continue
                raise _Unreadable(f"line {self.line}: the record is not JSON ({error.msg}); mend it") from None
            record = Record(f"line {self.line}", value)
            self._move_to(end)
            return record

    def _peek(self) -> str:
        """The next character that is not white space. Empty at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self._move_to(len(self.text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = self.text[self.position :]
        if len(held) > MAX_RECORD:
            raise _Unreadable(f"line {self.line}: {_TOO_LONG}")
        count = min(len(held), MAX_RECORD - len(held)) // _BLOCK + 1
        more = "".join(itertools.islice(self.blocks, count))
        self.text, self.position = held + more, 0
        return bool(more)


def _column(name: str) -> str:
    return name.strip().lower()


def _first_line(start: str) -> str:
    return start.lstrip("\n").partition("\n")[0]


def _header(start: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([_first_line(start)], delimiter=delimiter, skipinitialspace=True))
    return [_column(name) for name in cells]


def _delimiter(start: str) -> str:
    """Spreadsheets write semicolons where the comma is the decimal mark."""
    return max(",;\t", key=lambda delimiter: len(_header(start, delimiter)))


def _begins_a_table(start: str) -> bool:
    header = _header(start, _delimiter(start))
    return len(header) > 1 and not _MAIN_COLUMNS.isdisjoint(header) and all(map(_COLUMN_NAME.fullmatch, header))


def _require_main_column(columns: list[str]) -> None:
    if _MAIN_COLUMNS.isdisjoint(columns):
        found = ", ".join(map(repr, columns[:10]))[:200]
        raise _Unreadable(
            f'in its header, has no column "text" or "messages", only {found}; name one so, in the first row'
        )


def _lines(blocks: Iterator[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        for part in io.StringIO(block):
            unfinished.append(part)
            if part.endswith("\n"):
                yield "".join(unfinished)
                unfinished.clear()
        if len(unfinished) * _BLOCK > MAX_RECORD + 2 * _BLOCK:
            raise csv.Error(f"a row has more than {MAX_RECORD:,} characters")
    yield "".join(unfinished)


def _csv(blocks: Iterator[str], start: str, fields: Collection[str]) -> Iterator[Record]:
    delimiter = _delimiter(start)
    is_spaced = f"{delimiter} " in _first_line(start)  # In any other file, a cell's first space is part of its text.
    csv.field_size_limit(MAX_RECORD)
    reader = csv.reader(_lines(blocks), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    columns: list[str] = []
    line = 1
    try:
        for cells in reader:
            place = f"line {line}"
            line = reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not columns:
                columns = [_column(name) for name in cells]
                _require_main_column(columns)
                continue
            if any(cells[len(columns) :]):
                raise _Unreadable(f"{place}, has more cells than the header; quote each cell that holds {delimiter!r}")
            row = {column: cell for column, cell in zip(columns, cells, strict=False) if cell and column in fields}
            if row:
                yield Record(place, row)
    except csv.Error as error:
        raise _Unreadable(f"line {line}, is not CSV ({error}); mend it") from None


def _parquet(path: Path, fields: Collection[str]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 1
    try:
        with path.open("rb") as source:
            # By default, pyarrow reads a whole row group at once, which may be the whole file.
            file = pyarrow.parquet.ParquetFile(source, buffer_size=_BLOCK, pre_buffer=False)
            names = file.schema_arrow.names
            _require_main_column([_column(name) for name in names])
            wanted = [name for name in names if _column(name) in fields]
            for batch in file.iter_batches(_batch_rows(file.metadata), columns=wanted, use_threads=False):
                batch = batch.rename_columns([_column(name) for name in batch.schema.names])
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    if cells := _without_nulls(row):
                        yield Record(f"row {number}", cells)
                    number += 1
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(str(error)) from None


def _batch_rows(metadata: Any) -> int:
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    rows = _PARQUET_BATCH_BYTES * metadata.num_rows // max(size, 1)
    return min(max(rows, 1), _PARQUET_BATCH_ROWS)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any row has, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
