"""What tells one model's weights from another's, and what a compressed checkpoint records of its source's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.offline.checkpoint.digest import weights_digest
from quant_methods.offline.checkpoint.fingerprint import fingerprint

Files = Sequence[str | Path]


class Identity(NamedTuple):
    """Two hashes of a model's weights. They are compared by the digest wherever both sides have one."""

    fingerprint: str  # It covers a sample of the tensors. Every stored file has it.
    digest: str = ""  # It covers all their bytes. Files that snug 0.1 wrote lack it.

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
    """A compressed checkpoint has its source's identity, unless its tensors have changed since it was written."""
    if record:
        # A record from snug 0.1 has no digest of the checkpoint's own, and is taken on trust.
        is_unchanged = "digest" not in record or record["digest"] == weights_digest(files)
        if is_unchanged:
            return recorded_source(record)
    return Identity(fingerprint(files), weights_digest(files))
