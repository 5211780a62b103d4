"""A folder that takes each file whole or not at all, and in which the same job can resume after a stop.

While a job is unfinished, the folder has a hidden one inside. That holds the file that is being written, and a marker
that is named by the job's id.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

UNFINISHED = ".snug-unfinished"


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder / UNFINISHED

    def write(self, name: str | Path, save: Callable[[Path], object]) -> None:
        """Has `save` write a scratch file, and then moves that into place. It does nothing if the file is there."""
        path = self.folder / name
        if path.exists():
            return
        unfinished = self.scratch / "partial"
        save(unfinished)
        # safetensors would let only the owner read the file. The folder's mode reflects the umask.
        unfinished.chmod(self.scratch.stat().st_mode & 0o666)
        flush(unfinished)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.replace(path)
        flush(path.parent)

    def saved_state(self, job_id: str) -> bytes:
        """The state that the first run of this job gave to `running`. It is empty if there was no such run."""
        marker = self.scratch / job_id
        return marker.read_bytes() if marker.exists() else b""

    @contextlib.contextmanager
    def running(self, job_id: str, state: bytes = b"") -> Iterator[None]:
        """Begins or resumes a job, which is finished if the body ends without an error.

        Together, `job_id` and `state` must cover all that decides the files' bytes.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            marker = self.scratch / job_id
            if not marker.exists():
                self._require_empty()
            self.scratch.mkdir(exist_ok=True)
            for leftover in set(self.scratch.iterdir()) - {marker}:
                leftover.unlink()
            self.write(Path(UNFINISHED, job_id), lambda path: path.write_bytes(state))
            yield
            shutil.rmtree(self.scratch)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another run is writing to {self.folder}; wait for it.") from None
            yield
        finally:
            os.close(descriptor)

    def _require_empty(self) -> None:
        names = {path.name for path in self.folder.iterdir()}
        if names - {UNFINISHED, "lost+found"}:
            what = "an unfinished run of another source or settings" if self.scratch.exists() else "other files"
            raise ValueError(f"{self.folder} holds {what}; give an empty or new folder.")
