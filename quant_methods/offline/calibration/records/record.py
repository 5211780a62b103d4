"""What the readers of all the formats share."""

from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 32_000_000
CHUNK_CHARACTERS = 1 << 16  # A text file is read in chunks of this size.


class Record(NamedTuple):
    place: str  # Where it is in the file, such as "line 3", for error messages.
    value: Any  # It has the types that JSON would give.


class Unreadable(ValueError):
    """A fault in the file. The message begins with the place, and the reader puts the file's name before it."""
