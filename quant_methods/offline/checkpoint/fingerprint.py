"""A hash of a sample of a checkpoint's tensors. Stored files record it, so it must never change."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open

_SAMPLE_ELEMENTS = 4096

_Location = tuple[str, str | Path]  # A tensor's name, and its file.


def _sampled_tensors(files: Iterable[str | Path]) -> list[_Location]:
    """The first, middle and last tensor of each kind. The names of one kind differ only in their digits."""
    tensors_by_kind: dict[str, list[_Location]] = defaultdict(list)
    for file in files:
        with safe_open(file, "pt") as shard:
            for name in shard.offset_keys():
                kind = re.sub(r"\d+", "", name)
                tensors_by_kind[kind].append((name, file))
    sampled: set[_Location] = set()
    for tensors in tensors_by_kind.values():
        tensors.sort()
        sampled |= {tensors[0], tensors[len(tensors) // 2], tensors[-1]}
    return sorted(sampled)


def _start_of_first_row(name: str, file: str | Path) -> bytes:
    with safe_open(file, "pt") as shard:
        lazy_tensor = shard.get_slice(name)
        is_scalar = not lazy_tensor.get_shape()
        first_row = shard.get_tensor(name) if is_scalar else lazy_tensor[:1]
        return first_row.flatten()[:_SAMPLE_ELEMENTS].view(torch.uint8).numpy().tobytes()


def fingerprint(files: Iterable[str | Path]) -> str:
    """Hashes the start of a few tensors of each kind. It is the same however the checkpoint is sharded."""
    hasher = hashlib.sha256()
    for name, file in _sampled_tensors(files):
        hasher.update(name.encode())
        hasher.update(_start_of_first_row(name, file))
    return hasher.hexdigest()[:32]
