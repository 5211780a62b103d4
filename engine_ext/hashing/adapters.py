"""Which version of each LoRA adapter the workers hold. vLLM knows an adapter only by its name and its path."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

logger = init_logger("vllm.snug")

_ADAPTER_FILES = "adapter_*"  # This matches its configuration, and its weights in any format.

# The digest of each request's adapter. The two pools compare it, since they must serve a request with the same one.
ADAPTER_DIGESTS: WeakKeyDictionary[Request, str] = WeakKeyDictionary()


class _FileState(NamedTuple):
    """Enough to see that a file has changed, without reading it."""

    name: str
    size: int
    mtime_ns: int
    ctime_ns: int


@dataclass
class _LoadedAdapter:
    """An adapter as it was when the workers read it."""

    path: str  # As the request gave it.
    folder: Path
    file_states: list[_FileState]
    digest: str  # Empty if the files could not be read.
    version: str


@dataclass
class _History:
    """Of the adapters that have had one name."""

    latest_digest: str
    num_changes: int = 0


class Adapters:
    """Follows, in the engine core, the workers' loading of adapters."""

    def __init__(self) -> None:
        self._loaded_by_id: dict[int, _LoadedAdapter] = {}
        self._history_by_name: dict[str, _History] = {}

    def note_load(self, adapter: LoRARequest) -> _LoadedAdapter:
        """The workers read an adapter's files if they do not hold its id, or are told to load it in place."""
        from vllm.lora.utils import get_adapter_absolute_path  # It imports all of vLLM's LoRA layers.

        known = self._loaded_by_id.get(adapter.lora_int_id)
        if known is not None and known.path == adapter.lora_path and not adapter.load_inplace:
            return known

        folder = Path(get_adapter_absolute_path(adapter.lora_path))
        file_states = _file_states(folder)
        if known is not None and file_states and known.folder == folder and known.file_states == file_states:
            return known  # The workers read the same files again.

        digest = _digest_files(folder, file_states)
        version = self._next_version(adapter.lora_name, digest or _unique_version())
        loaded = _LoadedAdapter(adapter.lora_path, folder, file_states, digest, version)
        self._loaded_by_id[adapter.lora_int_id] = loaded
        return loaded

    def note_removal(self, adapter_id: int) -> None:
        self._loaded_by_id.pop(adapter_id, None)

    def digest_of(self, adapter: LoRARequest) -> str:
        """The digest of the adapter's files, as they were loaded."""
        return self.note_load(adapter).digest

    def version_for(self, adapter: LoRARequest) -> str:
        """The salt for a request. If either of two versions may serve it, it shares blocks with no other request."""
        loaded = self.note_load(adapter)
        file_states = _file_states(loaded.folder)
        has_changed = bool(file_states) and file_states != loaded.file_states
        if not has_changed:
            return loaded.version
        # The workers hold the old files, until they evict the adapter and read the new ones.
        logger.warning_once(
            "The LoRA adapter %r has changed on disk since it was loaded, so its requests get no prefix hits; "
            "load it again.",
            adapter.lora_name,
        )
        return _unique_version()

    def _next_version(self, name: str, digest: str) -> str:
        """A version is the digest and a count of changes. Replicas agree on it, and so share a store's blocks.

        A request that runs through a change writes blocks of the new weights under the old version. So an adapter
        that is changed back must not get its old version again, and the count sees to that.
        """
        history = self._history_by_name.setdefault(name, _History(digest))
        if digest != history.latest_digest:
            history.latest_digest = digest
            history.num_changes += 1
        return f"{digest}.{history.num_changes}"


def _unique_version() -> str:
    return uuid.uuid4().hex


def _file_states(folder: Path) -> list[_FileState]:
    """Empty if the folder is gone, or is on another node."""
    file_states = []
    try:
        for file in sorted(folder.glob(_ADAPTER_FILES)):
            status = file.stat()
            file_states.append(_FileState(file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return []
    return file_states


def _digest_files(folder: Path, file_states: list[_FileState]) -> str:
    """Empty if the files cannot be read. The workers then report the error."""
    digests = []
    try:
        for state in file_states:
            with (folder / state.name).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    except OSError:
        return ""
    return "".join(digests)
