"""What tells one model's weights from another's, and what a compressed checkpoint records of its source's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.offline.checkpoint.digest import weights_digest
from quant_methods.offline.checkpoint.fingerprint import fingerprint

Files = Sequence[str | Path]


class Identity(NamedTuple):
    fingerprint: str  # Of a sample of the tensors. Every stored file has it.
    digest: str = ""  # Of all their bytes. Files that snug 0.1 wrote lack it.

    def matches(self, other: "Identity") -> bool:
        if self.digest and other.digest:
            return self.digest == other.digest
        return self.fingerprint == other.fingerprint

    def __str__(self) -> str:
        return (self.digest or self.fingerprint)[:8]


def recorded_source(record: Mapping[str, Any]) -> Identity:
    """`record` is what a compressed checkpoint's config.json holds under "snug"."""
    return Identity(record["source"], record.get("source_digest", ""))


def source_identity(files: Files, record: Mapping[str, Any] | None) -> Identity:
    """A compressed checkpoint goes by its source's, unless its tensors have changed since."""
    if record and ("digest" not in record or record["digest"] == weights_digest(files)):
        return recorded_source(record)
    return Identity(fingerprint(files), weights_digest(files))
