"""Which version of each LoRA adapter the workers hold. vLLM knows an adapter only by its name and its path."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

logger = init_logger("vllm.snug")

_FILES = "adapter_*"  # Its configuration, and its weights in any format.

FileStates = list[tuple[str, int, int, int]]

# For the pools, which must serve a request with the same adapter.
ADAPTER_DIGESTS: WeakKeyDictionary[Request, str] = WeakKeyDictionary()


def _file_states(folder: Path) -> FileStates:
    """Empty if the folder is gone, or on another node."""
    try:
        statuses = {file.name: file.stat() for file in sorted(folder.glob(_FILES))}
    except OSError:
        return []
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses.items()]


def _digest(folder: Path, states: FileStates) -> str:
    """Empty if the files cannot be read, which the workers then report."""
    digests = []
    try:
        for name, *_ in states:
            with (folder / name).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    except OSError:
        return ""
    return "".join(digests)


@dataclass
class _Loaded:
    path: str
    folder: Path
    states: FileStates
    digest: str
    version: str


class Adapters:
    def __init__(self) -> None:
        self._loaded: dict[int, _Loaded] = {}  # By the adapter's id.
        self._history: dict[str, tuple[str, int]] = {}  # By name: the latest digest, and how often it has changed.

    def note_load(self, adapter: LoRARequest) -> _Loaded:
        """The workers read an adapter's files if they do not hold its id, or are told to load it in place."""
        from vllm.lora.utils import get_adapter_absolute_path  # It imports all of vLLM's LoRA layers.

        known = self._loaded.get(adapter.lora_int_id)
        if known is not None and known.path == adapter.lora_path and not adapter.load_inplace:
            return known
        folder = Path(get_adapter_absolute_path(adapter.lora_path))
        states = _file_states(folder)
        if known is not None and states and (known.folder, known.states) == (folder, states):
            return known
        digest = _digest(folder, states)
        version = self._version(adapter.lora_name, digest or uuid.uuid4().hex)
        loaded = _Loaded(adapter.lora_path, folder, states, digest, version)
        self._loaded[adapter.lora_int_id] = loaded
        return loaded

    def _version(self, name: str, digest: str) -> str:
        """Replicas agree on it, and so share a store's blocks.

        A request that runs through a change writes blocks of the new weights under the old version, so an adapter
        that is changed back does not get its old version again.
        """
        latest, changes = self._history.get(name, (digest, 0))
        changes += digest != latest
        self._history[name] = digest, changes
        return f"{digest}.{changes}"

    def note_removal(self, adapter_id: int) -> None:
        self._loaded.pop(adapter_id, None)

    def digest_of(self, adapter: LoRARequest) -> str:
        """Of the files as they were loaded."""
        return self.note_load(adapter).digest

    def version_for(self, adapter: LoRARequest) -> str:
        """For a request. Where nobody can say which weights will serve it, it shares blocks with no other."""
        loaded = self.note_load(adapter)
        states = _file_states(loaded.folder)
        if states in ([], loaded.states):
            return loaded.version
        # The workers hold the old files, until they evict the adapter and read the new ones.
        logger.warning_once(
            "The LoRA adapter %r has changed on disk since it was loaded, so its requests get no prefix hits; "
            "load it again.",
            adapter.lora_name,
        )
        return uuid.uuid4().hex
