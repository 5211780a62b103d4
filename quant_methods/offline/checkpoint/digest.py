"""A hash of every byte of a checkpoint's tensors. Stored files record it, so it must never change."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from blake3 import blake3
from filelock import FileLock
from safetensors import safe_open

_BYTES = 16


def _sum_of_tensors(file: Path) -> int:
    total = 0
    with safe_open(file, "pt") as shard:
        for name in shard.offset_keys():
            tensor = shard.get_tensor(name)
            hasher = blake3(max_threads=blake3.AUTO)
            hasher.update(f"{name} {shard.get_slice(name).get_dtype()} {list(tensor.shape)}\n".encode())
            hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
            total += int.from_bytes(hasher.digest(_BYTES))
    return total


def _remembered_sum(file: Path, memory: Path) -> int:
    """A file is read once, until it changes. The lock makes a node's ranks wait for the one that reads it."""
    status = file.stat()
    state = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    entry = memory / hashlib.sha256(repr(state).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):  # Where nothing can be kept, the file is read each time.
        memory.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not entry.exists():
                partial = entry.with_suffix(".partial")
                partial.write_text(str(_sum_of_tensors(file)))
                partial.replace(entry)
            return int(entry.read_text())
    return _sum_of_tensors(file)


def weights_digest(files: Iterable[str | Path]) -> str:
    """The sum of each tensor's BLAKE3, so it is the same however the checkpoint is sharded."""
    from vllm import envs

    memory = Path(envs.VLLM_CACHE_ROOT) / "snug" / "digests"
    total = sum(_remembered_sum(Path(file), memory) for file in files)
    return (total % 256**_BYTES).to_bytes(_BYTES).hex()
