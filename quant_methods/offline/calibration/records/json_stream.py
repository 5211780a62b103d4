"""The records of a JSON or JSON Lines file, one at a time."""

import itertools
import json
import re
from collections.abc import Iterator

from quant_methods.offline.calibration.records.record import CHUNK_CHARACTERS, MAX_RECORD_CHARACTERS, Record, Unreadable
from quant_methods.offline.nesting import TOO_DEEP

# Prose may begin with a bracket too, as "[1]" and "{{Infobox" do, so a bracket alone is not enough.
_JSON_START = re.compile(
    r"""
    [\s\[]* \{ \s* "       # An object's first key, perhaps within arrays.
    | \s* \[ [\s\[]* "     # An array's first string.
    | \s* (\[\s*){3}       # Three arrays within each other.
    """,
    re.VERBOSE,
)
_NOT_SPACE = re.compile(r"\S")
# Apart from whole strings and numbers, an escaped surrogate pair is the longest thing that a chunk's end can cut.
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def looks_like_json(first_chunk: str) -> bool:
    return _JSON_START.match(first_chunk) is not None


class JsonStream:
    """Reads values that follow one another, as in JSON Lines, or the items of an array.

    ijson could stream these too, but it names no line, and its memory grows with the square of the nesting.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks = chunks
        self.decoder = json.JSONDecoder()
        self.text = ""  # The part of the file that is in memory.
        self.position = 0  # The first character of `text` that is not yet parsed.
        self.line = 1  # The line of the file that `position` is on.

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if character == "[":
                yield from self._read_array()
            else:
                yield self._read_value()

    def _read_array(self) -> Iterator[Record]:
        self.position += len("[")
        while self._peek() != "]":
            yield self._read_value()
            if self._peek() == ",":
                self.position += len(",")
            elif self._peek() != "]":
                raise Unreadable(f"line {self.line}, is not JSON (the array lacks a comma or its end); mend it")
        self.position += len("]")

    def _read_value(self) -> Record:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError:
                raise Unreadable(f"line {self.line}: {TOO_DEEP}; remove the record") from None
            except json.JSONDecodeError as error:
                if self._may_be_cut_short(error) and self._read_more():
                    continue
                raise Unreadable(f"line {self.line}: the record is not JSON ({error.msg}); mend it") from None
            record = Record(f"line {self.line}", value)
            self._move_to(end)
            return record

    def _may_be_cut_short(self, error: json.JSONDecodeError) -> bool:
        """More text can mend only a string that is still open, or a short token at the very end."""
        return error.msg.startswith("Unterminated") or len(self.text) - error.pos <= _LONGEST_TOKEN

    def _peek(self) -> str:
        """Moves to the next character that is not white space, and returns it. At the file's end it returns ""."""
        while True:
            match = _NOT_SPACE.search(self.text, self.position)
            if match:
                self._move_to(match.start())
                return match.group()
            self._move_to(len(self.text))
            if not self._read_more():
                return ""

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles the unparsed text, so that a long record is parsed only a few times. False at the file's end."""
        unparsed = self.text[self.position :]
        room = MAX_RECORD_CHARACTERS - len(unparsed)
        if room < 0:
            raise Unreadable(
                f"line {self.line}: the record has more than {MAX_RECORD_CHARACTERS:,} characters; split it"
            )
        num_chunks = min(len(unparsed), room) // CHUNK_CHARACTERS + 1
        more = "".join(itertools.islice(self.chunks, num_chunks))
        self.text = unparsed + more
        self.position = 0
        return bool(more)
