"""A rank's checksums, from its device to the scheduler. A lane is one head, in all of a cache group's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.kernels import head_checksums
from attention_backends.kernels.devices import kernels_of
from attention_backends.kernels.head_checksums.runs import runs_of
from engine_ext.handoff.layers import Layer


class Checksums(NamedTuple):
    request_id: str
    rank: int  # Among the tensor parallel ranks.
    group: int
    lane: str
    indices: range  # Of the blocks, in the prompt.
    values: np.ndarray


@dataclass
class Reports(KVConnectorWorkerMetadata):
    checksums: list[Checksums]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.checksums + other.checksums)


def lanes_of(group: int, layer: Layer) -> list[str]:
    return [f"{group}/{head}/{layer.all_heads}" for head in layer.heads]


class Pending:
    """Checksums that the device is still working on."""

    def __init__(self, device: torch.device, parts: list[tuple[Checksums, list[str], torch.Tensor]]) -> None:
        self._parts = [(blank, lanes, sums.to("cpu", non_blocking=True)) for blank, lanes, sums in parts]
        self.copied = torch.get_device_module(device).Event()
        self.copied.record()

    def read(self) -> list[Checksums]:
        self.copied.synchronize()
        return [
            blank._replace(lane=lane, values=values.copy())
            for blank, lanes, sums in self._parts
            for lane, values in zip(lanes, sums.numpy().T, strict=True)
        ]


class HeadSummer:
    def __init__(
        self, cache: KVCacheConfig, layers: Mapping[str, Layer], views: Mapping[str, torch.Tensor], rank: int
    ) -> None:
        self.device, self._rank = next(iter(views.values())).device, rank
        self._kernels, self._groups = kernels_of(head_checksums, self.device), {}
        for index, group in enumerate(cache.kv_cache_groups):
            own = {name: lanes_of(index, layers[name]) for name in group.layer_names}
            if lanes := sorted({lane for found in own.values() for lane in found}):  # A pipeline stage may have none.
                runs = runs_of({name: (views[name], [*map(lanes.index, found)]) for name, found in own.items()})
                self._groups[index] = lanes, runs.to(self.device)
        self.start("", [([0], range(1))] * len(cache.kv_cache_groups)).read()  # Compiles the kernel.

    def start(self, request_id: str, groups: Sequence[tuple[Sequence[int], range]]) -> Pending:
        """Given each cache group's blocks, and their places in the prompt."""
        parts = []
        for group, (lanes, runs) in self._groups.items():
            blocks, indices = groups[group]
            sums = torch.zeros(len(blocks), len(lanes), dtype=torch.int64, device=self.device)
            if blocks:
                self._kernels.sum_heads(runs, async_tensor_h2d(blocks, self.device, torch.int64), sums)
            parts.append((Checksums(request_id, self._rank, group, "", indices, np.empty(0)), lanes, sums))
        return Pending(self.device, parts)
