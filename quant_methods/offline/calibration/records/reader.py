"""Reads a `--data` file in whichever format it has. Only a bounded part of it is in memory at a time."""

import bz2
import gzip
import itertools
import lzma
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from quant_methods.offline.calibration.records.json_stream import JsonStream, looks_like_json
from quant_methods.offline.calibration.records.record import CHUNK_CHARACTERS, Record, Unreadable
from quant_methods.offline.calibration.records.tables import looks_like_csv, read_csv, read_parquet

_FORMATS = "plain text, JSON, JSON Lines, CSV or Parquet"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT_ADVICE = (
    f"if the file is text, save it as UTF-8. Any other must be {', '.join(_DECOMPRESSORS)} or .parquet, and named so"
)


def read_records(path: Path, fields: Collection[str]) -> Iterator[Record | str]:
    """Plain text has no records, and comes in chunks. Of a table, only the columns among `fields` are read."""
    try:
        if path.suffix.lower() == ".parquet":
            yield from read_parquet(path, fields)
        else:
            yield from _read_text_file(path, fields)
    except Unreadable as error:
        raise ValueError(f"{path}, {error}.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # Only the system's errors have a number. A decompressor raises OSError without one.
        if isinstance(error, OSError) and error.errno:
            raise ValueError(f"Cannot read {path} ({error.strerror}); give --data a file of {_FORMATS}.") from None
        raise ValueError(f"{path} is damaged, or not what its name says ({error}); save it again.") from None


def _read_text_file(path: Path, fields: Collection[str]) -> Iterator[Record | str]:
    open_file: Callable[..., Any] = open
    suffix = path.suffix.lower()
    if suffix in _DECOMPRESSORS:
        open_file = _DECOMPRESSORS[suffix]
        suffix = Path(path.stem).suffix.lower()
    # A byte that is not UTF-8 is let through, so that `_checked_chunks` can name its line.
    with open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        later_chunks = _checked_chunks(file)
        first_chunk = next(later_chunks, "")
        chunks = itertools.chain([first_chunk], later_chunks)
        if suffix in _JSON_SUFFIXES or looks_like_json(first_chunk):
            yield from JsonStream(chunks).records()
        elif suffix in _CSV_SUFFIXES or looks_like_csv(first_chunk):
            yield from read_csv(chunks, first_chunk, fields)
        else:
            yield from chunks


def _checked_chunks(file: TextIO) -> Iterator[str]:
    line = 1
    while chunk := file.read(CHUNK_CHARACTERS):
        try:
            chunk.encode()
        except UnicodeEncodeError as error:
            line += chunk.count("\n", 0, error.start)
            raise Unreadable(f"line {line}, is not UTF-8; {_NOT_TEXT_ADVICE}") from None
        if "\0" in chunk:
            line += chunk.count("\n", 0, chunk.index("\0"))
            raise Unreadable(f"line {line}, has a NUL byte; {_NOT_TEXT_ADVICE}")
        line += chunk.count("\n")
        yield chunk
