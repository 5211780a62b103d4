"""A hash of a sample of a checkpoint's tensors. Stored files record it, so it must never change."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open

_SAMPLE = 4096  # Elements of a tensor.


def fingerprint(files: Iterable[str | Path]) -> str:
    """Hashes the start of the first, middle and last tensor of each kind, however the checkpoint is sharded."""
    kinds, digest = defaultdict(list), hashlib.sha256()
    for file in files:
        with safe_open(file, "pt") as shard:
            for name in shard.offset_keys():
                kinds[re.sub(r"\d+", "", name)].append((name, file))
    chosen = {found[at] for found in map(sorted, kinds.values()) for at in (0, len(found) // 2, -1)}
    for name, file in sorted(chosen):
        with safe_open(file, "pt") as shard:
            tensor = shard.get_slice(name)[:1] if shard.get_slice(name).get_shape() else shard.get_tensor(name)
            digest.update(name.encode() + tensor.flatten()[:_SAMPLE].view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]
