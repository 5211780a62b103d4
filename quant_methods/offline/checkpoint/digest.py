"""A hash of every byte of a checkpoint's tensors. Stored files record it, so it must never change."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from blake3 import blake3
from filelock import FileLock
from safetensors import safe_open

_DIGEST_BYTES = 16


def _sum_of_tensors(file: Path) -> int:
    """Hashes each tensor with its name, dtype and shape, and adds up the hashes as integers."""
    total = 0
    with safe_open(file, "pt") as shard:
        for name in shard.offset_keys():
            tensor = shard.get_tensor(name)
            dtype = shard.get_slice(name).get_dtype()
            hasher = blake3(max_threads=blake3.AUTO)
            hasher.update(f"{name} {dtype} {list(tensor.shape)}\n".encode())
            hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
            total += int.from_bytes(hasher.digest(_DIGEST_BYTES))
    return total


def file_state(file: Path) -> str:
    """A name for the file as it is now, which any change to it changes. It reads none of the file's bytes."""
    status = file.stat()
    state = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(repr(state).encode()).hexdigest()[:32]


def _saved_sum(file: Path, saved_sums: Path) -> int:
    """Reads a file only once, until it changes. The lock makes a node's ranks wait for the one that reads it."""
    entry = saved_sums / file_state(file)
    with contextlib.suppress(OSError):  # Where nothing can be saved, the file is read each time.
        saved_sums.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not entry.exists():
                unfinished = entry.with_suffix(".partial")
                unfinished.write_text(str(_sum_of_tensors(file)))
                unfinished.replace(entry)
            return int(entry.read_text())
    return _sum_of_tensors(file)


def weights_digest(files: Iterable[str | Path]) -> str:
    """The sum of each tensor's BLAKE3, so it is the same however the checkpoint is sharded."""
    from vllm import envs

    saved_sums = Path(envs.VLLM_CACHE_ROOT) / "snug" / "digests"
    total = sum(_saved_sum(Path(file), saved_sums) for file in files)
    return (total % 256**_DIGEST_BYTES).to_bytes(_DIGEST_BYTES).hex()
