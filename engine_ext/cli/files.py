"""The single files that commands write. In each function, `argument` is what the user would have to change."""

import tempfile
from pathlib import Path

from quant_methods.offline.compression.output import flush


def _cannot_write(path: Path, argument: str, error: OSError) -> ValueError:
    return ValueError(f"Cannot write {path} ({error}); give another {argument}.")


def require_writable(path: Path, argument: str) -> None:
    """So that a place that cannot be written shows before a long run, and not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _cannot_write(path, argument, error) from None


def write_whole(path: Path, argument: str, content: bytes) -> None:
    """Whenever the command is stopped, the file is either as it was or complete."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".snug-") as scratch:
            unfinished = Path(scratch) / path.name
            unfinished.write_bytes(content)
            flush(unfinished)
            unfinished.replace(path)
    except OSError as error:
        raise _cannot_write(path, argument, error) from None
