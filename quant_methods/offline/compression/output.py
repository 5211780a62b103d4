"""A folder that takes each file whole or not at all, and that the same job can take up again after a stop."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

UNFINISHED = ".snug-unfinished"


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch = folder, folder / UNFINISHED

    def write(self, name: str | Path, save: Callable[[Path], object]) -> None:
        """Does nothing if an earlier run wrote this file."""
        if not (path := self.folder / name).exists():
            save(partial := self.scratch / "partial")
            partial.chmod(self.scratch.stat().st_mode & 0o666)  # safetensors would let only its owner read it.
            flush(partial)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
            flush(path.parent)

    def notes_of(self, job: str) -> bytes:
        """What the run that began this job gave `taken`. Empty if none began it."""
        mark = self.scratch / job
        return mark.read_bytes() if mark.exists() else b""

    @contextlib.contextmanager
    def taken(self, job: str, notes: bytes = b"") -> Iterator[None]:
        """`job` and `notes` stand for all that decides the files' bytes."""
        (folder := self.folder).mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another run is writing to {folder}; wait for it.") from None
            mark, others = self.scratch / job, {path.name for path in folder.iterdir()} - {UNFINISHED, "lost+found"}
            if others and not mark.exists():
                what = "an unfinished run of another source or settings" if self.scratch.exists() else "other files"
                raise ValueError(f"{folder} holds {what}; give an empty or new folder.")
            self.scratch.mkdir(exist_ok=True)
            for leftover in set(self.scratch.iterdir()) - {mark}:
                leftover.unlink()
            self.write(Path(UNFINISHED, job), lambda path: path.write_bytes(notes))
            yield
            shutil.rmtree(self.scratch)
        finally:
            os.close(lock)
