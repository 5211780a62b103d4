"""The decode pool's side of a handoff, in the scheduler: it screens the parameters, and compares the checksums."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec
import numpy as np
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from engine_ext.handoff.checksums import Checksums, lanes_of
from engine_ext.handoff.parameters import (
    Parameters,
    is_later_prompt,
    may_be_the_same_media,
    media_of,
    prompt_of,
    take_parameters,
    unpacked,
)
from engine_ext.handoff.peer import Introduction, PeerScheduler, Refusal
from engine_ext.handoff.terms import difference

_REMEMBERED = 4096  # Handoffs.
_LEASES_TO_STALL = 10  # Five minutes by default: a busy link is slow, and must not be taken for a dead one.


@dataclass
class Arrival:
    blocks: int
    expected: dict[str, np.ndarray]  # For each lane, [copies, the prompt's last blocks].
    found: list[Checksums] = field(default_factory=list)
    deadline: float = math.inf  # Set when the read is ordered.

    def first_fault(self, ranks: int) -> str | None:
        if silent := set(range(ranks)) - {found.rank for found in self.found}:
            return f"Rank {min(silent)} gave no checksums of the blocks that it received."
        for found in self.found:
            matches = (self.expected[found.lane][:, np.array(found.indices, int) - self.blocks] == found.values).any(0)
            if not matches.all():
                block = found.indices[matches.argmin()]
                return f"Block {block} of the prompt arrived changed, on rank {found.rank} in group {found.group}."
        return None


class DecodeSide(PeerScheduler):
    def set_xfer_handshake_metadata(self, metadata: Mapping[tuple[int, int], Introduction]) -> None:
        """Nothing reads from a decode pool, so it opens no side channel."""
        self.meet(workers := list(metadata.values()))
        layers = [(worker.groups[name], layer) for worker in workers for name, layer in worker.layers.items()]
        self._lanes = {lane: group for group, layer in layers for lane in lanes_of(group, layer)}
        self.arrivals: dict[str, Arrival] = {}
        # The prefill pool frees its blocks after one read, but each of a request's `n` samples has the parameters.
        # The others wait for the first, and then find its blocks in the prefix cache.
        self._readers: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._follows: dict[str, str] = {}

    def screen(self, request: Request) -> Refusal | None:
        given = take_parameters(request)
        if given.get("do_remote_decode") and not given.get("do_remote_prefill"):
            return Refusal("This is a decode pool, and was asked to prefill; give it to the router as --decode.", True)
        if not given.get("do_remote_prefill") or is_later_prompt(request):
            return None
        try:
            parameters = msgspec.convert(given, Parameters)
            same_model = self.vllm_config.kv_transfer_config.get_from_extra_config("enforce_handshake_compat", True)
            if reason := difference(parameters.snug.terms, self.terms, same_model):
                return Refusal(reason, True)
            # vLLM sends a prompt of its own in place of one that it has rejected, only to free the remote blocks.
            arrival = None if request.abort_immediately else self._expect(request, parameters)
        except ValueError as error:
            return Refusal(f"The kv_transfer_params are not those of a snug prefill pool for this prompt: {error}.")
        if (handoff := (parameters.remote_engine_id, parameters.remote_request_id)) in self._readers:
            self._follows[request.request_id] = self._readers[handoff]
            return None
        self._readers[handoff] = request.request_id
        if len(self._readers) > _REMEMBERED:
            self._readers.popitem(last=False)
        if arrival is not None:
            self.arrivals[request.request_id] = arrival
        request.kv_transfer_params = msgspec.structs.asdict(parameters)
        return None

    def _expect(self, request: Request, parameters: Parameters) -> Arrival:
        manifest, tokens, media = parameters.snug, request.num_prompt_tokens, media_of(request, self.vllm_config)
        tokens -= self._num_prefill_backoff_tokens(tokens)
        has_other_media = not may_be_the_same_media(media, manifest.media)
        if (parameters.remote_num_tokens, manifest.prompt) != (tokens, prompt_of(request, tokens)) or has_other_media:
            raise ValueError("they were made for another")
        blocks, groups = self.blocks_for(tokens), len(self.kv_cache_config.kv_cache_groups)
        lengths = [*map(len, self.get_exchange_clipped_blocks((range(blocks),) * groups))]
        if [*map(len, parameters.remote_block_ids)] != lengths:
            raise ValueError("they do not list its blocks")
        return Arrival(blocks, unpacked(manifest, {lane: lengths[group] for lane, group in self._lanes.items()}))

    def _get_remote_prefill_token_count(self, request: Request) -> int:
        return request.kv_transfer_params["remote_num_tokens"]

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._follows.get(request.request_id) in self.arrivals:
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:
            self.arrivals.pop(request.request_id, None)
        elif request.request_id in self.arrivals:
            self.arrivals[request.request_id].deadline = monotonic() + _LEASES_TO_STALL * self._kv_lease_duration

    def stalled(self) -> list[str]:
        """NIXL waits for ever on a prefill pool that hangs with its connections open."""
        now = monotonic()
        return [request_id for request_id, arrival in self.arrivals.items() if arrival.deadline < now]

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self.arrivals.pop(request.request_id, None)
        self._follows.pop(request.request_id, None)
        return super().request_finished(request, block_ids)

    def take_arrived(self, output: KVConnectorOutput) -> dict[str, Arrival]:
        """The loads that every rank has finished, but not those that vLLM itself knows to have failed."""
        for found in getattr(output.kv_connector_worker_meta, "checksums", ()):
            if found.request_id in self.arrivals:
                self.arrivals[found.request_id].found.append(found)
        ended = {id_: self.arrivals.pop(id_) for id_ in output.finished_recving or () if id_ in self.arrivals}
        return {id_: arrival for id_, arrival in ended.items() if id_ not in output.failed_recving}
