"""The samples that `--data` gives.

One pass over the file draws a bounded set of its documents, each as likely as any other. Only those are tokenized and
cut into pieces, and the samples are drawn from the pieces in the same way.
"""

import hashlib
import heapq
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from quant_methods.offline.calibration.documents import Document, read_documents
from quant_methods.offline.nesting import TOO_DEEP, is_too_deep

CACHE_TOKENS = 16_384  # Enough for the cache's statistics.
MAX_REQUEST = 2_000_000  # Characters. A request is tokenized whole, at about 300 bytes for each.

# Several times what a token takes, so that the samples come from many documents.
_CHARACTERS_PER_TOKEN = 32
_SHORTEST_PASSAGE = 16_384
_FEWEST_DOCUMENTS = 32  # Or a few long chats would be all that is drawn.

_Item = TypeVar("_Item")


class Sampling(NamedTuple):
    path: Path
    tokens: int  # Rounded up to a whole sequence.
    length: int  # Of a sequence, at most.
    trust_remote_code: bool


def _draw(items: Iterable[_Item], size_of: Callable[[_Item], int], total: int, fewest: int = 1) -> list[_Item]:
    """The start of a seeded shuffle, as far as it takes for the sizes to reach `total`. No more is ever held."""
    generator = random.Random(0)
    heap: list[tuple[float, int, int, _Item]] = []  # Its top is the last in the shuffle.
    held = 0
    for index, item in enumerate(items):
        priority = generator.random()
        if held >= total and len(heap) >= fewest and priority < heap[0][0]:
            continue
        size = size_of(item)
        heapq.heappush(heap, (priority, index, size, item))
        held += size
        while len(heap) > fewest and held - heap[0][2] >= total:
            held -= heapq.heappop(heap)[2]
    return [item for *_, item in sorted(heap, reverse=True)]


def _characters(value: Any) -> int:
    """Of the strings alone, which no file format changes."""
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


class Drawn:
    """The documents that the samples will come from."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        passage_length = max(_CHARACTERS_PER_TOKEN * sampling.length, _SHORTEST_PASSAGE)
        documents = read_documents(sampling.path, passage_length)
        self.documents = _draw(documents, self._size, _CHARACTERS_PER_TOKEN * sampling.tokens, _FEWEST_DOCUMENTS)
        if not self.documents:
            raise ValueError(f"{sampling.path} holds no text; give --data a file like your traffic.")

    def _size(self, document: Document) -> int:
        if is_too_deep(document.content):
            raise self._refusal(document, f"{TOO_DEEP}; remove the record")
        size = _characters(document.content)
        if isinstance(document.content, dict) and size > MAX_REQUEST:
            raise self._refusal(document, f"the request has more than {MAX_REQUEST:,} characters; shorten it")
        return max(size, _CHARACTERS_PER_TOKEN // 2)  # The shortest still gives a token.

    def _refusal(self, document: Document, cause: object) -> ValueError:
        return ValueError(f"{self.sampling.path}, {document.place}: {cause}.")

    def digest(self) -> str:
        """Of all that the data and the arguments add to the samples."""
        digest = hashlib.sha256(f"{self.sampling.tokens} {self.sampling.length}".encode())
        for document in self.documents:
            digest.update(json.dumps(document.content).encode())
        return digest.hexdigest()

    def _all_pieces(self, model: str, revision: str | None) -> Iterator[list[int]]:
        from quant_methods.offline.calibration.prompts import Prompter, Refused

        prompter = Prompter(model, revision, self.sampling.trust_remote_code)
        length, opening = self.sampling.length, prompter.opening
        step = length - len(opening)
        for document in self.documents:
            try:
                prompts = prompter.prompts(document.content)
            except Refused as error:
                raise self._refusal(document, error) from None
            for tokens in prompts:
                yield tokens[:length]
                for start in range(length, len(tokens), step):
                    yield opening + tokens[start : start + step]

    def pieces(self, model: str, revision: str | None = None) -> list[list[int]]:
        """In a seeded order, and more than enough if the file has them. Each begins as a prompt would."""
        # Filling a row may waste most of a piece.
        enough = 2 * (self.sampling.tokens + self.sampling.length)
        return _draw(self._all_pieces(model, revision), len, enough)

    def rows(self, model: str, revision: str | None = None) -> list[list[int]]:
        """Sequences of one length. A short piece is followed by the next."""
        path, length = self.sampling.path, self.sampling.length
        rows: list[list[int]] = []
        row: list[int] = []
        for piece in self.pieces(model, revision):
            row += piece[: length - len(row)]
            if len(row) == length:
                rows.append(row)
                row = []
        if not rows:
            raise ValueError(f"{path} holds only {len(row)} tokens; give more, or lower --sample-length.")
        return rows[: math.ceil(self.sampling.tokens / length)]


def read_pieces(model: str, sampling: Sampling, revision: str | None = None) -> list[list[int]]:
    return Drawn(sampling).pieces(model, revision)


def read_rows(model: str, sampling: Sampling, revision: str | None = None) -> list[list[int]]:
    return Drawn(sampling).rows(model, revision)
