"""A decode rank's half of vLLM's NIXL connector. It reports a load as finished only together with its checksums."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import ReqMeta
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.calibrated import is_calibrated
from attention_backends.int4.specs import RECENT_SUFFIX
from engine_ext.extend.releases import NIXL_MOVES_PADDING
from engine_ext.handoff.checksums import ChecksumReport, LaneChecksums, PendingChecksums, PromptBlocks
from engine_ext.handoff.decode.rebasing import Rebasing, rebase, rebasings
from engine_ext.handoff.layers import count_prompt_blocks, describe_layers, own_cache_format, typed_views
from engine_ext.handoff.peer import PeerWorker
from engine_ext.handoff.side_channel import ask_for_fit
from quant_methods.offline.calibration.file import LayerCalibration

logger = init_logger("vllm.snug")


def loaded_block_indices(num_loaded: int, num_prompt_blocks: int, dcp_size: int, dcp_rank: int) -> range:
    """The places in the prompt of the blocks that a rank has loaded, which are the last `num_loaded` of its table.

    Context parallel ranks take the prompt's blocks in turn. Their tables are equally long, so a rank's last block may
    lie beyond the prompt, and then has no place.
    """
    table_length = cdiv(num_prompt_blocks, dcp_size)
    num_skipped = table_length - num_loaded  # These were prefix hits, or lie before a window.
    return range(num_skipped * dcp_size + dcp_rank, num_prompt_blocks, dcp_size)


class _UnverifiedLoad(NamedTuple):
    load: ReqMeta
    checksums: PendingChecksums


class Receiver(PeerWorker):
    def __init__(self, config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig) -> None:
        cache_format = own_cache_format(config)
        layers = describe_layers(config, kv_cache_config, cache_format)
        super().__init__(config, engine_id, kv_cache_config, layers, cache_format)
        if NIXL_MOVES_PADDING:  # The staging buffer has none.
            for name, spec in self._layer_specs.items():
                if name.endswith(RECENT_SUFFIX):
                    self._layer_specs[name] = replace(spec, page_size_padded=None)
        self._unverified: dict[str, _UnverifiedLoad] = {}  # By request id.
        self._unreported_checksums: list[LaneChecksums] = []
        # Each value has a rebasing for each layer, or is empty if that prefill engine caches as this pool does.
        self._rebasings_by_engine: dict[str, dict[str, Rebasing]] = {}
        self._rebasings_by_fit: dict[str, dict[str, Rebasing]] = {}

    def describe(self) -> str:
        return f"takes {self.terms.cache} blocks, and verifies each"

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._cache_views = typed_views(self.vllm_config, kv_caches, self.layers, self.terms.block_size)
        super().register_kv_caches(self._cache_views)
        self._device_module = torch.get_device_module(self.checksummer.device)
        # No step uses a block before it is verified, so the sums need not wait for the main stream.
        self._checksum_stream = self._device_module.Stream()

    def _nixl_handshake(self, host: str, port: int, remote_tp_size: int, expected_engine_id: str, *args: Any) -> Any:
        """vLLM runs it on a thread of its own, before the first read from each prefill engine."""
        their_fit = ask_for_fit(host, port, self.fit_digest) if self.fit else None
        rebasing_by_layer = {} if their_fit is None else self._rebasings_from(their_fit)
        agents = super()._nixl_handshake(host, port, remote_tp_size, expected_engine_id, *args)
        self._rebasings_by_engine[expected_engine_id] = rebasing_by_layer  # Only now is it known to be that engine.
        return agents

    def _rebasings_from(self, their_fit: dict[int, LayerCalibration]) -> dict[str, Rebasing]:
        """Prefill engines come and go, but they have few different fits, so those with the same share the tensors."""
        assert self.fit is not None
        digest = self.fit._replace(layers=their_fit).digest()
        if digest not in self._rebasings_by_fit:
            logger.warning(
                "A prefill pool has another fit (%s) than this pool (%s), so the keys that it sends are rounded twice. "
                'To round them once, give both pools one file from snug calibrate as the snug option "calibration".',
                digest[:8],
                self.fit_digest[:8],
            )
            modules = self.vllm_config.compilation_config.static_forward_context
            layers = {
                name: layer
                for name, layer in self.layers.items()
                if is_calibrated(modules[name.removesuffix(RECENT_SUFFIX)])
            }
            dtype = self.vllm_config.model_config.dtype
            device = self.checksummer.device
            self._rebasings_by_fit[digest] = rebasings(their_fit, self.fit.layers, layers, dtype, device)
        return self._rebasings_by_fit[digest]

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """vLLM calls this in every step, for the loads that have ended."""
        loads = dict(self._recving_metadata)  # vLLM drops the entry of a load that has ended.
        results = super().get_transfer_results()

        for request_id in results.finished_recving - results.failed_recving:
            load = loads[request_id]
            results.finished_recving.remove(request_id)
            with self._device_module.stream(self._checksum_stream):
                checksums = self.checksummer.start(request_id, self._loaded_blocks(load))
            self._unverified[request_id] = _UnverifiedLoad(load, checksums)

        for request_id, (load, checksums) in list(self._unverified.items()):
            if checksums.is_ready():
                del self._unverified[request_id]
                self._unreported_checksums += checksums.read()
                self._rebase(load)  # The checksums are of the blocks as they were sent, so this comes after them.
                results.finished_recving.add(request_id)
        return results

    def _rebase(self, load: ReqMeta) -> None:
        """It runs on the main stream, and so before any step that reads the blocks."""
        rebasing_by_layer = self._rebasings_by_engine[load.remote.engine_id]
        if not rebasing_by_layer:
            return
        for group, blocks in zip(self.kv_cache_config.kv_cache_groups, self._loaded_blocks(load), strict=False):
            block_ids = async_tensor_h2d(list(blocks.block_ids), self.checksummer.device, torch.int64)
            for name in rebasing_by_layer.keys() & group.layer_names:
                rebase(self._cache_views[name], block_ids, rebasing_by_layer[name], 0 in blocks.block_indices)

    def _loaded_blocks(self, load: ReqMeta) -> list[PromptBlocks]:
        counts = count_prompt_blocks(self.kv_cache_config, load.remote.num_tokens)
        blocks_by_group = []
        for block_ids, num_prompt_blocks in zip(load.local_block_ids, counts, strict=False):
            block_indices = loaded_block_indices(len(block_ids), num_prompt_blocks, self.dcp_size, self.dcp_rank)
            blocks_by_group.append(PromptBlocks(block_ids[: len(block_indices)], block_indices))
        return blocks_by_group

    def take_report(self) -> ChecksumReport | None:
        """The checksums of the loads that have been reported as finished since the last call."""
        if not self._unreported_checksums:
            return None
        report = ChecksumReport(self._unreported_checksums)
        self._unreported_checksums = []
        return report
