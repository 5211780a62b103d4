"""The samples that `--data` gives.

The data passes through these forms:

- A *record* is a JSON value or a table's row (`records/`).
- A *document* is a passage of text or one request (`documents.py`). One pass over the file draws a bounded set of
  them, each as likely as any other.
- A *piece* is at most `--sample-length` tokens of a drawn document (`prompts.py` tokenizes it). The pieces are drawn in
  the same way, and are the samples of `snug eval`.
- A *row* is exactly `--sample-length` tokens, filled from the pieces. Rows are the samples of a calibration.
"""

import hashlib
import heapq
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from quant_methods.offline.calibration.documents import Document, read_documents
from quant_methods.offline.nesting import TOO_DEEP, is_too_deep

CACHE_TOKENS = 16_384  # These are enough for the cache's statistics.
MAX_REQUEST_CHARACTERS = 2_000_000  # A request is tokenized whole, at about 300 bytes for each character.

# This is several times what a token takes, so that the samples come from many documents.
_CHARACTERS_PER_TOKEN = 32
_MIN_PASSAGE_CHARACTERS = 16_384
_MIN_DOCUMENTS = 32  # Without it, a few long chats could be all that is drawn.

_Item = TypeVar("_Item")


class Sampling(NamedTuple):
    """The arguments that decide the samples."""

    path: Path | None  # Without one, a command makes its own tokens.
    tokens: int  # How many to draw. It is rounded up to a whole sample.
    length: int  # The most tokens in one sample.
    trust_remote_code: bool


class _Candidate(NamedTuple, Generic[_Item]):
    priority: float  # The highest comes first in the shuffle.
    position: int  # It breaks a tie, so that items are never compared.
    size: int
    item: _Item


def _draw(items: Iterable[_Item], size_of: Callable[[_Item], int], total_size: int, min_count: int = 1) -> list[_Item]:
    """The start of a seeded shuffle: as many items as it takes to reach both `total_size` and `min_count`.

    This is reservoir sampling, so it never holds more than that.
    """
    generator = random.Random(0)
    heap: list[_Candidate[_Item]] = []  # Its top is the candidate that comes last in the shuffle.
    held_size = 0
    for position, item in enumerate(items):
        priority = generator.random()
        is_full = held_size >= total_size and len(heap) >= min_count
        if is_full and priority < heap[0].priority:
            continue
        size = size_of(item)
        heapq.heappush(heap, _Candidate(priority, position, size, item))
        held_size += size
        while len(heap) > min_count and held_size - heap[0].size >= total_size:
            held_size -= heapq.heappop(heap).size
    return [candidate.item for candidate in sorted(heap, reverse=True)]


def _count_characters(value: Any) -> int:
    """Counts the strings and the items of lists, but no syntax, so that every file format gives the same count."""
    if isinstance(value, dict):
        return sum(map(_count_characters, value.values()))
    if isinstance(value, list):
        return len(value) + sum(map(_count_characters, value))
    if isinstance(value, str):
        return len(value)
    return 0


class DrawnDocuments:
    """The documents that the samples will come from. Drawing them needs no tokenizer, and so no model."""

    def __init__(self, sampling: Sampling) -> None:
        assert sampling.path is not None
        self.sampling = sampling
        passage_length = max(_CHARACTERS_PER_TOKEN * sampling.length, _MIN_PASSAGE_CHARACTERS)
        self.documents = _draw(
            read_documents(sampling.path, passage_length),
            size_of=self._checked_size,
            total_size=_CHARACTERS_PER_TOKEN * sampling.tokens,
            min_count=_MIN_DOCUMENTS,
        )
        if not self.documents:
            raise ValueError(f"{sampling.path} holds no text; give --data a file like your traffic.")

    def _checked_size(self, document: Document) -> int:
        if is_too_deep(document.content):
            raise self._refusal(document, f"{TOO_DEEP}; remove the record")
        size = _count_characters(document.content)
        is_request = isinstance(document.content, dict)
        if is_request and size > MAX_REQUEST_CHARACTERS:
            cause = f"the request has more than {MAX_REQUEST_CHARACTERS:,} characters; shorten it"
            raise self._refusal(document, cause)
        return max(size, _CHARACTERS_PER_TOKEN // 2)  # Even the shortest document gives a token.

    def _refusal(self, document: Document, cause: object) -> ValueError:
        return ValueError(f"{self.sampling.path}, {document.place}: {cause}.")

    def digest(self) -> str:
        """A hash of all that the data and the arguments contribute to the samples."""
        hasher = hashlib.sha256(f"{self.sampling.tokens} {self.sampling.length}".encode())
        for document in self.documents:
            hasher.update(json.dumps(document.content).encode())
        return hasher.hexdigest()

    def _all_pieces(self, model: str, revision: str | None) -> Iterator[list[int]]:
        from quant_methods.offline.calibration.prompts import DocumentRefused, Prompter

        prompter = Prompter(model, revision, self.sampling.trust_remote_code)
        length = self.sampling.length
        step = length - len(prompter.bos_tokens)
        for document in self.documents:
            try:
                prompts = prompter.prompts(document.content)
            except DocumentRefused as error:
                raise self._refusal(document, error) from None
            for tokens in prompts:
                yield tokens[:length]
                for start in range(length, len(tokens), step):
                    yield prompter.bos_tokens + tokens[start : start + step]

    def pieces(self, model: str, revision: str | None = None) -> list[list[int]]:
        """More than enough pieces, if the file has them, in a seeded order. Each begins as a prompt would."""
        # The factor of two is there because filling a row may waste most of a piece.
        num_tokens = 2 * (self.sampling.tokens + self.sampling.length)
        return _draw(self._all_pieces(model, revision), size_of=len, total_size=num_tokens)

    def rows(self, model: str, revision: str | None = None) -> list[list[int]]:
        """Sequences of one length. A short piece is followed by the next, and what overflows the row is dropped."""
        length = self.sampling.length
        rows: list[list[int]] = []
        row: list[int] = []
        for piece in self.pieces(model, revision):
            row += piece[: length - len(row)]
            if len(row) == length:
                rows.append(row)
                row = []
        if not rows:
            raise ValueError(f"{self.sampling.path} holds only {len(row)} tokens; give more, or lower --sample-length.")
        return rows[: math.ceil(self.sampling.tokens / length)]
