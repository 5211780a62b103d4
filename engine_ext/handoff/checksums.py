"""The checksums of a handoff's blocks, from a rank's device to its scheduler.

There is one for each block and lane. A lane is one KV head, summed over all the layers of a cache group. It has the
same name in both pools, whichever ranks hold that head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

from attention_backends.kernels import head_checksums
from attention_backends.kernels.devices import kernels_of
from attention_backends.kernels.head_checksums.runs import runs_of
from engine_ext.handoff.layers import TransferLayer


def lanes_of(group_id: int, layer: TransferLayer) -> list[str]:
    """The name of the lane of each head that this rank holds."""
    return [f"{group_id}/{head}/{layer.total_num_heads}" for head in layer.heads]


class PromptBlocks(NamedTuple):
    """Some of a prompt's blocks, in one cache group."""

    block_ids: Sequence[int]
    block_indices: range  # Their places in the prompt.


class LaneChecksums(NamedTuple):
    """What one rank has summed of one lane, for one request."""

    request_id: str
    tp_rank: int
    group_id: int
    lane: str
    block_indices: range
    values: np.ndarray  # int64, one for each block.


@dataclass
class ChecksumReport(KVConnectorWorkerMetadata):
    """Rides on a step's output to the scheduler. vLLM joins the ranks' reports with `aggregate`."""

    checksums: list[LaneChecksums]

    def aggregate(self, other: "ChecksumReport") -> "ChecksumReport":
        return ChecksumReport(self.checksums + other.checksums)


def reported_checksums(output: KVConnectorOutput) -> list[LaneChecksums]:
    report = output.kv_connector_worker_meta
    return [] if report is None else report.checksums


class _GroupSums(NamedTuple):
    group_id: int
    lanes: list[str]
    block_indices: range
    sums: torch.Tensor  # int64 [blocks, lanes].


class PendingChecksums:
    """One request's checksums, which the device may still be summing or copying to the host."""

    def __init__(self, request_id: str, tp_rank: int, groups: list[_GroupSums], device: torch.device) -> None:
        self._request_id = request_id
        self._tp_rank = tp_rank
        self._groups = [group._replace(sums=group.sums.to("cpu", non_blocking=True)) for group in groups]
        self._copied = torch.get_device_module(device).Event()
        self._copied.record()

    def is_ready(self) -> bool:
        return self._copied.query()

    def read(self) -> list[LaneChecksums]:
        """Waits for the device, if it is not ready."""
        self._copied.synchronize()
        checksums = []
        for group in self._groups:
            for lane, values in zip(group.lanes, group.sums.numpy().T, strict=True):
                lane_checksums = LaneChecksums(
                    request_id=self._request_id,
                    tp_rank=self._tp_rank,
                    group_id=group.group_id,
                    lane=lane,
                    block_indices=group.block_indices,
                    values=values.copy(),
                )
                checksums.append(lane_checksums)
        return checksums


class _GroupHeads(NamedTuple):
    """The heads that this rank holds of one cache group."""

    lanes: list[str]
    runs: torch.Tensor  # The kernel's table of where they lie. It numbers the lanes as that list does.


class Checksummer:
    """Sums blocks of the tensors that NIXL knows: a prefill rank's staging buffer, or a decode rank's cache."""

    def __init__(
        self,
        kv_cache_config: KVCacheConfig,
        layers: Mapping[str, TransferLayer],
        views: Mapping[str, torch.Tensor],
        tp_rank: int,
    ) -> None:
        self.device = next(iter(views.values())).device
        self._tp_rank = tp_rank
        self._kernels = kernels_of(head_checksums, self.device)
        self._heads_by_group: dict[int, _GroupHeads] = {}
        for group_id, group in enumerate(kv_cache_config.kv_cache_groups):
            if group.layer_names:  # A pipeline stage may have no layer of a group.
                layer_lanes = {name: lanes_of(group_id, layers[name]) for name in group.layer_names}
                self._heads_by_group[group_id] = self._locate_heads(layer_lanes, views)
        self._warm_up(len(kv_cache_config.kv_cache_groups))

    def _locate_heads(self, layer_lanes: Mapping[str, list[str]], views: Mapping[str, torch.Tensor]) -> _GroupHeads:
        all_lanes = sorted(set().union(*layer_lanes.values()))
        caches = {}
        lane_numbers = {}
        for name, lanes in layer_lanes.items():
            caches[name] = views[name]
            lane_numbers[name] = [all_lanes.index(lane) for lane in lanes]
        return _GroupHeads(all_lanes, runs_of(caches, lane_numbers).to(self.device))

    def _warm_up(self, num_groups: int) -> None:
        """Compiles the kernel, so that the first handoff does not wait for it."""
        first_block = PromptBlocks(block_ids=[0], block_indices=range(1))
        self.start("", [first_block] * num_groups).read()

    def start(self, request_id: str, blocks_by_group: Sequence[PromptBlocks]) -> PendingChecksums:
        """Launches the sums on the current stream, and does not wait for them."""
        groups = []
        for group_id, heads in self._heads_by_group.items():
            blocks = blocks_by_group[group_id]
            sums = torch.zeros(len(blocks.block_ids), len(heads.lanes), dtype=torch.int64, device=self.device)
            if blocks.block_ids:
                block_ids = async_tensor_h2d(blocks.block_ids, self.device, torch.int64)
                self._kernels.sum_heads(heads.runs, block_ids, sums)
            groups.append(_GroupSums(group_id, heads.lanes, blocks.block_indices, sums))
        return PendingChecksums(request_id, self._tp_rank, groups, self.device)
