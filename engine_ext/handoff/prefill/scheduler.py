"""The prefill pool's half of vLLM's NIXL connector in the scheduler. It follows each prompt until it is read."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.utils.math_utils import cdiv
from vllm.utils.network_utils import make_zmq_path, zmq_socket_ctx
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from engine_ext.handoff.checksums import LaneChecksums, PromptBlocks, reported_checksums
from engine_ext.handoff.layers import count_prompt_blocks
from engine_ext.handoff.parameters import EXPIRY_DIGITS, Manifest, pack_lane, sign, take_parameters
from engine_ext.handoff.peer import Introduction, PeerScheduler, Refusal
from engine_ext.handoff.prefill.staging import StagingOrder
from engine_ext.handoff.prompts import first_sample_id, hash_media, hash_prompt, is_later_prompt
from engine_ext.handoff.side_channel import HandshakeReplies

_HANDSHAKE_LEASES = 1 / 3  # The longest that one is taken to last.
_ASKED_TO_DECODE = Refusal(
    "This is a prefill pool, and was asked to decode; give it to the router as --prefill.", is_lasting=True
)


@dataclass
class Shipment:
    """A handoff in the prefill pool, from when its prompt gets staging blocks until they are free again."""

    request: Request
    staging_block_ids: list[int]
    # vLLM asks for a request's parameters before it passes on that step's checksums, so this is filled in place.
    manifest: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] | None = None  # Set when the request has finished.


def _add_up_pipeline_stages(reports: Iterable[LaneChecksums]) -> dict[str, dict[int, np.ndarray]]:
    """One request's checksums by lane and tensor parallel rank. Each stage has summed only its own layers."""
    totals: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for report in reports:
        by_rank = totals[report.lane]
        by_rank[report.tp_rank] = by_rank.get(report.tp_rank, 0) + report.values
    return totals


class PrefillSide(PeerScheduler):
    """vLLM calls the methods of one handoff in the order in which they stand here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.free_block_ids: deque[int] = deque()  # Of the staging buffer.
        self._num_staging_blocks = 0
        self.shipments: dict[str, Shipment] = {}  # By request id.
        # The prompts that wait for staging blocks. They get them in order, so short ones do not starve a long one.
        self._staging_queue: dict[str, Request] = {}
        self._unfinished_ids: set[str] = set()  # Of the requests that are to be handed over.

    def set_xfer_handshake_metadata(self, metadata: Mapping[tuple[int, int], Introduction]) -> None:
        """vLLM calls this once at start-up. Its own method opens the side channel on which decode pools shake hands."""
        workers = list(metadata.values())
        self._learn_terms(workers)
        num_blocks = min(worker.num_blocks for worker in workers)
        self.free_block_ids = deque(range(num_blocks))
        self._num_staging_blocks = num_blocks

        self._require_side_channel()
        first = metadata[0, 0]
        self._handshake_data = HandshakeReplies(first.fit_digest, first.fit_bytes)
        payloads = {}
        for rank, worker in metadata.items():
            payloads[rank] = NixlHandshakePayload(worker.compatibility_hash, worker.agent_metadata_bytes)
        super().set_xfer_handshake_metadata(payloads)

    def _require_side_channel(self) -> None:
        """vLLM would wait for ever on an address that it cannot bind."""
        path = make_zmq_path("tcp", self.side_channel_host, self.side_channel_port)
        try:
            with zmq_socket_ctx(path, zmq.ROUTER):
                pass
        except zmq.ZMQError as error:
            raise ValueError(
                f"The prefill pool cannot listen for handshakes: {error}; set VLLM_NIXL_SIDE_CHANNEL_HOST "
                "to this node's address, and VLLM_NIXL_SIDE_CHANNEL_PORT to a free port."
            ) from None

    def staging_usage(self) -> float:
        return 1 - len(self.free_block_ids) / self._num_staging_blocks

    def screen(self, request: Request) -> Refusal | None:
        given = take_parameters(request)
        if given.get("do_remote_prefill"):
            return _ASKED_TO_DECODE
        if given.get("do_remote_decode") and self._will_be_read(request):
            self._unfinished_ids.add(request.request_id)
            request.kv_transfer_params = {"do_remote_decode": True}
        return None

    def _will_be_read(self, request: Request) -> bool:
        """Blocks that no decode pool reads would fill the staging buffer until their lease ends."""
        if request.resumable or request.skip_reading_external_kv or is_later_prompt(request):
            return False
        if self._state_groups and request.num_prompt_tokens <= self._prefill_backoff():
            return False  # The decode pool must compute the last tokens itself, on the state from before them.
        first_id = first_sample_id(request)
        is_later_sample = first_id in self._unfinished_ids or first_id in self.shipments
        return not is_later_sample

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """A prefill pool loads nothing. It uses this call to hold a prompt back until it has its staging blocks."""
        needs_blocks = bool(request.kv_transfer_params) and request.request_id not in self.shipments
        if needs_blocks and not self._try_to_reserve(request):
            return None, False  # vLLM asks again in a later step.
        return 0, False

    def _try_to_reserve(self, request: Request) -> bool:
        """Queues the request, and deals out staging blocks from the front of the queue until it has its own."""
        self._staging_queue[request.request_id] = request
        while request.request_id not in self.shipments:
            oldest = next(iter(self._staging_queue.values()))
            num_tokens = oldest.num_prompt_tokens
            num_blocks = max(cdiv(num_tokens, self.terms.block_size), *self._count_sent_blocks(num_tokens))
            if num_blocks > len(self.free_block_ids):
                return False
            block_ids = [self.free_block_ids.popleft() for _ in range(num_blocks)]
            self.shipments[oldest.request_id] = Shipment(oldest, block_ids)
            del self._staging_queue[oldest.request_id]
        return True

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        """Adds an order for each prompt that ends in this step. `StagingWorker.execute_model` takes them."""
        metadata = super().build_connector_meta(scheduler_output)
        metadata.is_short_of_staging = bool(self._staging_queue) and not self._may_be_shaking_hands()
        metadata.staging_orders = []
        for request_id, num_scheduled in scheduler_output.num_scheduled_tokens.items():
            shipment = self.shipments.get(request_id)
            if shipment is None:
                continue
            num_prompt_tokens_left = shipment.request.num_prompt_tokens - shipment.request.num_computed_tokens
            if 0 < num_prompt_tokens_left <= num_scheduled:
                metadata.staging_orders.append(self._order_for(shipment))
        return metadata

    def _may_be_shaking_hands(self) -> bool:
        """Until its first handshake has ended, a decode pool cannot claim its handoffs."""
        return monotonic() - self._handshake_data.last_asked < _HANDSHAKE_LEASES * self._kv_lease_duration

    def _order_for(self, shipment: Shipment) -> StagingOrder:
        request_id = shipment.request.request_id
        num_tokens = shipment.request.num_prompt_tokens
        staged_blocks = []
        sent_ids = self.get_exchange_clipped_blocks(self._as_tables(shipment.staging_block_ids, num_tokens))
        for block_ids, num_blocks in zip(sent_ids, count_prompt_blocks(self.kv_cache_config, num_tokens), strict=True):
            staged_blocks.append(PromptBlocks(block_ids, range(num_blocks - len(block_ids), num_blocks)))

        cache_block_ids = []
        for group, table in enumerate(self._kv_cache_manager.get_block_ids(request_id)):
            if group in self._state_groups:
                block_size = self.kv_cache_config.kv_cache_groups[group].block_size
                cache_block_ids.append([table[(num_tokens - 1) // block_size]])
            else:
                cache_block_ids.append([table[index] for index in staged_blocks[group].block_indices])
        return StagingOrder(request_id, num_tokens, cache_block_ids, staged_blocks)

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Returns whether vLLM is to keep the request's blocks for now, and the `kv_transfer_params` of its reply."""
        self._staging_queue.pop(request.request_id, None)
        self._unfinished_ids.discard(request.request_id)
        shipment = self.shipments.get(request.request_id)
        if shipment is None:
            return False, self._parameters_of_first_sample(request)

        # vLLM leases these blocks and lists them in the parameters, so it gets the staging buffer's for each group.
        staging_block_ids = self._as_tables(shipment.staging_block_ids, request.num_prompt_tokens)
        is_leased, parameters = super().request_finished(request, staging_block_ids)
        if parameters is None:  # The request was aborted.
            self._free_shipment(request.request_id)
            return False, None
        shipment.parameters = parameters | {"remote_num_tokens": request.num_prompt_tokens, "snug": shipment.manifest}
        shipment.parameters["remote_blocks_expiry_time"] = round(parameters["remote_blocks_expiry_time"], EXPIRY_DIGITS)
        self._sign_if_complete(shipment)
        return is_leased, shipment.parameters

    def _sign_if_complete(self, shipment: Shipment) -> None:
        if shipment.parameters is not None and shipment.manifest:
            shipment.manifest["signature"] = sign(shipment.parameters, self._secret)

    def _parameters_of_first_sample(self, request: Request) -> dict[str, Any] | None:
        """vLLM replies with the parameters of the sample that ends last, so each returns those of the staged one."""
        shipment = self.shipments.get(first_sample_id(request))
        return None if shipment is None else copy(shipment.parameters)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Completes the parameters of the prompts that this step has staged, and frees the blocks that were read."""
        super().update_connector_output(connector_output)
        reports_by_request = defaultdict(list)
        for report in reported_checksums(connector_output):
            reports_by_request[report.request_id].append(report)
        for request_id, reports in reports_by_request.items():
            if request_id in self.shipments:  # Otherwise it was aborted meanwhile.
                self._fill_manifest(self.shipments[request_id], reports)
        for request_id in connector_output.finished_sending or ():  # These were read, or their lease has run out.
            self._free_shipment(request_id)

    def _fill_manifest(self, shipment: Shipment, reports: list[LaneChecksums]) -> None:
        request = shipment.request
        prompt_hash = hash_prompt(request, request.num_prompt_tokens)
        checksums = {}
        for lane, by_rank in _add_up_pipeline_stages(reports).items():
            checksums[lane] = pack_lane(by_rank.values(), prompt_hash, lane)
        manifest = Manifest(self.terms, prompt_hash, hash_media(request, self.vllm_config), checksums)
        shipment.manifest.update(msgspec.to_builtins(manifest))
        self._sign_if_complete(shipment)

    def _free_shipment(self, request_id: str) -> None:
        shipment = self.shipments.pop(request_id)
        self.free_block_ids.extend(shipment.staging_block_ids)
