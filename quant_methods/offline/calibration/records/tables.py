"""The records of a CSV or Parquet file: one for each row, with a field for each cell that is not empty."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quant_methods.offline.calibration.records.record import CHUNK_CHARACTERS, MAX_RECORD_CHARACTERS, Record, Unreadable

_MAIN_COLUMNS = {"text", "messages", "body"}  # A table needs one of these.
_COLUMN_NAME = re.compile(r"[\w.:-]*( [\w.:-]+){0,2}")  # It has at most three words, unlike most clauses of prose.
_DELIMITERS = ",;\t"  # Spreadsheets write semicolons where the comma is the decimal mark.

_PARQUET_BUFFER_BYTES = 1 << 16
_PARQUET_BATCH_BYTES = 1 << 22
_PARQUET_MAX_BATCH_ROWS = 256


def _column_name(cell: str) -> str:
    return cell.strip().lower()


def _require_main_column(columns: list[str]) -> None:
    if _MAIN_COLUMNS.isdisjoint(columns):
        found = ", ".join(map(repr, columns[:10]))[:200]
        raise Unreadable(
            f'in its header, has no column "text" or "messages", only {found}; name one so, in the first row'
        )


def _first_line(first_chunk: str) -> str:
    line, _, _ = first_chunk.lstrip("\n").partition("\n")
    return line


def _split_header(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [_column_name(cell) for cell in cells]


def _guess_delimiter(line: str) -> str:
    """The delimiter is the one that gives the header the most columns."""
    return max(_DELIMITERS, key=lambda delimiter: len(_split_header(line, delimiter)))


def looks_like_csv(first_chunk: str) -> bool:
    line = _first_line(first_chunk)
    columns = _split_header(line, _guess_delimiter(line))
    if len(columns) < 2 or _MAIN_COLUMNS.isdisjoint(columns):
        return False
    return all(_COLUMN_NAME.fullmatch(column) for column in columns)


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    line_parts: list[str] = []  # The unfinished line has one part from each chunk that it spans.
    for chunk in chunks:
        for part in io.StringIO(chunk):
            line_parts.append(part)
            if part.endswith("\n"):
                yield "".join(line_parts)
                line_parts.clear()
        num_whole_chunks = len(line_parts) - 2  # The first and the last part may be short.
        if num_whole_chunks * CHUNK_CHARACTERS > MAX_RECORD_CHARACTERS:
            raise csv.Error(f"a row has more than {MAX_RECORD_CHARACTERS:,} characters")
    yield "".join(line_parts)


def read_csv(chunks: Iterator[str], first_chunk: str, fields: Collection[str]) -> Iterator[Record]:
    """`chunks` is the whole file, and so begins with `first_chunk`."""
    header_line = _first_line(first_chunk)
    delimiter = _guess_delimiter(header_line)
    # Unless the header has a space after a delimiter, a cell's first space is part of its text.
    is_spaced = f"{delimiter} " in header_line
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    reader = csv.reader(_lines(chunks), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    columns: list[str] = []
    line = 1  # The next row begins here. A row may span several lines.
    try:
        for cells in reader:
            place = f"line {line}"
            line = reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not columns:
                columns = [_column_name(cell) for cell in cells]
                _require_main_column(columns)
                continue
            if any(cells[len(columns) :]):
                raise Unreadable(f"{place}, has more cells than the header; quote each cell that holds {delimiter!r}")
            row = {column: cell for column, cell in zip(columns, cells, strict=False) if cell and column in fields}
            if row:
                yield Record(place, row)
    except csv.Error as error:
        raise Unreadable(f"line {line}, is not CSV ({error}); mend it") from None


def read_parquet(path: Path, fields: Collection[str]) -> Iterator[Record]:
    import pyarrow

    try:
        for number, row in enumerate(_parquet_rows(path, fields), start=1):
            cells = _without_nulls(row)
            if cells:
                yield Record(f"row {number}", cells)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(str(error)) from None  # The reader reports this as a damaged file.


def _parquet_rows(path: Path, fields: Collection[str]) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with path.open("rb") as source:
        # By default, pyarrow reads a whole row group at once, which may be the whole file.
        file = pyarrow.parquet.ParquetFile(source, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        names = file.schema_arrow.names
        _require_main_column([_column_name(name) for name in names])
        wanted = [name for name in names if _column_name(name) in fields]
        for batch in file.iter_batches(_rows_per_batch(file.metadata), columns=wanted, use_threads=False):
            batch = batch.rename_columns([_column_name(name) for name in batch.schema.names])
            yield from batch.to_pylist(maps_as_pydicts="strict")


def _rows_per_batch(metadata: Any) -> int:
    num_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    num_rows = _PARQUET_BATCH_BYTES * metadata.num_rows // max(num_bytes, 1)
    return min(max(num_rows, 1), _PARQUET_MAX_BATCH_ROWS)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any row has, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
