"""The prefill pool's side of a handoff, in the scheduler: it deals out staging blocks, and writes the parameters."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.utils.network_utils import make_zmq_path, zmq_socket_ctx
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from engine_ext.handoff.parameters import Manifest, is_later_prompt, media_of, packed, prompt_of, take_parameters
from engine_ext.handoff.peer import Introduction, PeerScheduler, Refusal
from engine_ext.handoff.prefill.staging import Order


@dataclass
class Shipment:
    request: Request
    blocks: list[int]
    # vLLM asks for a request's parameters before it passes on that step's checksums, so this is filled in place.
    manifest: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] | None = None


def _first_sample(request: Request) -> str:
    """vLLM names a request's `n` samples by their index. Only the first is staged."""
    return re.sub(r"\A\d+_", "0_", request.request_id)


class _BlankByDefault(dict):
    def __missing__(self, key: object) -> bytes:
        return b""


class PrefillSide(PeerScheduler):
    def set_xfer_handshake_metadata(self, metadata: Mapping[tuple[int, int], Introduction]) -> None:
        self.meet(workers := list(metadata.values()))
        self.free = deque(range(min(worker.blocks for worker in workers)))
        self.shipments: dict[str, Shipment] = {}
        self._queue: dict[str, Request] = {}  # In order, so that short prompts do not starve a long one.
        self._unfinished: set[str] = set()
        self._require_side_channel()
        # A request may name a rank that is not here, which would end the thread that answers handshakes.
        self._handshake_data: dict[tuple[int, int], bytes] = _BlankByDefault()
        plain = {
            rank: NixlHandshakePayload(worker.compatibility_hash, worker.agent_metadata_bytes)
            for rank, worker in metadata.items()
        }
        super().set_xfer_handshake_metadata(plain)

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

    def screen(self, request: Request) -> Refusal | None:
        given = take_parameters(request)
        if given.get("do_remote_prefill"):
            return Refusal("This is a prefill pool, and was asked to decode; give it to the router as --prefill.", True)
        # Blocks that no decode pool will read would fill the staging buffer until their lease ends.
        is_unread = request.resumable or request.skip_reading_external_kv or is_later_prompt(request)
        if given.get("do_remote_decode") and not is_unread:
            first = _first_sample(request)
            if first not in self._unfinished and first not in self.shipments:
                self._unfinished.add(request.request_id)
                request.kv_transfer_params = {"do_remote_decode": True}
        return None

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """A prompt starts only once it has its staging blocks."""
        if not request.kv_transfer_params or request.request_id in self.shipments:
            return 0, False
        self._queue[request.request_id] = request
        while first := next(iter(self._queue.values()), None):
            if (blocks := self.blocks_for(first.num_prompt_tokens)) > len(self.free):
                return None, False
            self.shipments[first.request_id] = Shipment(first, [self.free.popleft() for _ in range(blocks)])
            del self._queue[first.request_id]
            if first is request:
                break
        return 0, False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        meta = super().build_connector_meta(scheduler_output)
        meta.orders = []
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            if (shipment := self.shipments.get(request_id)) is None:
                continue
            if 0 < shipment.request.num_prompt_tokens - shipment.request.num_computed_tokens <= scheduled:
                blocks = [ids[: len(shipment.blocks)] for ids in self._kv_cache_manager.get_block_ids(request_id)]
                meta.orders.append(Order(request_id, self.get_exchange_clipped_blocks(tuple(blocks)), shipment.blocks))
        return meta

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._queue.pop(request.request_id, None)
        self._unfinished.discard(request.request_id)
        if (shipment := self.shipments.get(request.request_id)) is None:
            first = self.shipments.get(_first_sample(request))  # vLLM returns those of the sample that ends last.
            return False, None if first is None else copy(first.parameters)
        is_leased, parameters = super().request_finished(request, (shipment.blocks,) * len(block_ids))
        if parameters is None:
            self._release(request.request_id)
            return False, None
        shipment.parameters = parameters | {"remote_num_tokens": request.num_prompt_tokens, "snug": shipment.manifest}
        return is_leased, shipment.parameters

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        super().update_connector_output(connector_output)
        # By request, lane and rank. The stages of a pipeline add up.
        sums: dict[str, dict[str, dict[int, np.ndarray]]] = defaultdict(lambda: defaultdict(dict))
        for found in getattr(connector_output.kv_connector_worker_meta, "checksums", ()):
            ranks = sums[found.request_id][found.lane]
            ranks[found.rank] = ranks.get(found.rank, 0) + found.values
        for request_id in sums.keys() & self.shipments.keys():
            request = self.shipments[request_id].request
            prompt = prompt_of(request, request.num_prompt_tokens)
            checksums = {lane: packed(ranks.values(), prompt, lane) for lane, ranks in sums[request_id].items()}
            manifest = Manifest(self.terms, prompt, media_of(request, self.vllm_config), checksums)
            self.shipments[request_id].manifest.update(msgspec.to_builtins(manifest))
        for request_id in connector_output.finished_sending or ():
            self._release(request_id)

    def _release(self, request_id: str) -> None:
        self.free += self.shipments.pop(request_id).blocks
