"""The decode pool's half of vLLM's NIXL connector in the scheduler. It validates parameters, and awaits the blocks."""

from collections import OrderedDict
from collections.abc import Mapping
from time import monotonic
from typing import Any

import msgspec
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from engine_ext.handoff.checksums import lanes_of, reported_checksums
from engine_ext.handoff.decode.arrival import Arrival
from engine_ext.handoff.layers import count_prompt_blocks
from engine_ext.handoff.parameters import Parameters, is_signed, read_version, take_parameters, unpack_lane
from engine_ext.handoff.peer import Introduction, PeerScheduler, Refusal
from engine_ext.handoff.prompts import hash_media, hash_prompt, is_later_prompt, may_be_the_same_media
from engine_ext.handoff.secret import SECRET_VARIABLE, is_loopback
from engine_ext.handoff.terms import secret_difference, terms_difference, version_difference

_MAX_REMEMBERED_HANDOFFS = 4096
_LEASES_TO_STALL = 10  # Five minutes by default. A busy link is slow, and must not be taken for a dead one.
_HEARTBEATS_IN_A_LEASE = 30  # vLLM sends 6. A prefill pool may take back a handoff that is not claimed soon.
_ASKED_TO_PREFILL = Refusal(
    "This is a decode pool, and was asked to prefill; give it to the router as --decode.", is_lasting=True
)
_NOT_SIGNED = Refusal("The kv_transfer_params are not as a prefill pool signed them.")
_NEEDS_SECRET = Refusal(
    f"Without a secret, this pool reads only from the loopback address; give both pools one {SECRET_VARIABLE}.",
    is_lasting=True,
)


class DecodeSide(PeerScheduler):
    """The prefill pool frees a handoff's blocks after one read, but each of a request's `n` samples has its parameters.

    So the first sample is the handoff's reader. The others wait for it, and then find its blocks in the prefix cache.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._heartbeat_interval = self._kv_lease_duration / _HEARTBEATS_IN_A_LEASE
        self.arrivals: dict[str, Arrival] = {}  # By the reader's request id.
        self._group_id_by_lane: dict[str, int] = {}
        # The reader's request id for each recent handoff, which the prefill pool's engine id and request id name.
        self._reader_by_handoff: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._reader_by_follower: dict[str, str] = {}  # The same, for the request id of each sample that waits.

    def set_xfer_handshake_metadata(self, metadata: Mapping[tuple[int, int], Introduction]) -> None:
        """vLLM's own method would open a side channel, but nobody reads from a decode pool."""
        workers = list(metadata.values())
        self._learn_terms(workers)
        for worker in workers:
            for name, layer in worker.layers.items():
                group_id = worker.group_ids[name]
                for lane in lanes_of(group_id, layer):
                    self._group_id_by_lane[lane] = group_id

    def screen(self, request: Request) -> Refusal | None:
        given = take_parameters(request)
        if not given.get("do_remote_prefill"):
            return _ASKED_TO_PREFILL if given.get("do_remote_decode") else None
        if is_later_prompt(request):
            return None
        try:
            # The version comes first, because another protocol's parameters need not have the fields of ours.
            if difference := version_difference(read_version(given), self.terms.version):
                return Refusal(difference, is_lasting=True)
            parameters = msgspec.convert(given, Parameters)
            if refusal := self._authenticate(parameters):
                return refusal
            if difference := terms_difference(parameters.snug.terms, self.terms, self._requires_same_model()):
                return Refusal(difference, is_lasting=True)
            # vLLM sends a prompt of its own in place of one that it has rejected, only to free the remote blocks.
            arrival = None if request.abort_immediately else self._expected_arrival(request, parameters)
        except ValueError as error:
            return Refusal(f"The kv_transfer_params are not those of a snug prefill pool for this prompt: {error}.")
        self._accept(request, parameters, arrival)
        return None

    def _authenticate(self, parameters: Parameters) -> Refusal | None:
        """vLLM connects to the address in the parameters as soon as it sees them, so this comes first."""
        if difference := secret_difference(parameters.snug.terms, self.terms):
            return Refusal(difference, is_lasting=True)
        if not is_signed(parameters, self._secret):
            return _NOT_SIGNED
        if not self._secret and not is_loopback(parameters.remote_host):  # Anyone can sign with no secret.
            return _NEEDS_SECRET
        return None

    def _requires_same_model(self) -> bool:
        return self.vllm_config.kv_transfer_config.get_from_extra_config("enforce_handshake_compat", True)

    def _expected_arrival(self, request: Request, parameters: Parameters) -> Arrival:
        """Raises ValueError unless the parameters fit this request's prompt."""
        manifest = parameters.snug
        num_tokens = request.num_prompt_tokens - self._num_prefill_backoff_tokens(request.num_prompt_tokens)
        is_same_prompt = (
            parameters.remote_num_tokens == num_tokens
            and manifest.prompt == hash_prompt(request, num_tokens)
            and may_be_the_same_media(hash_media(request, self.vllm_config), manifest.media)
        )
        if not is_same_prompt:
            raise ValueError("they were made for another")

        num_sent_by_group = self._count_sent_blocks(num_tokens)
        if [len(block_ids) for block_ids in parameters.remote_block_ids] != num_sent_by_group:
            raise ValueError("they do not list its blocks")

        expected = {}
        for lane, group_id in self._group_id_by_lane.items():
            expected[lane] = unpack_lane(manifest, lane, num_sent_by_group[group_id])
        return Arrival(count_prompt_blocks(self.kv_cache_config, num_tokens), expected)

    def _accept(self, request: Request, parameters: Parameters, arrival: Arrival | None) -> None:
        """Makes the request the handoff's reader, or a follower if the handoff has a reader already."""
        handoff = (parameters.remote_engine_id, parameters.remote_request_id)
        if handoff in self._reader_by_handoff:
            self._reader_by_follower[request.request_id] = self._reader_by_handoff[handoff]
            return
        self._reader_by_handoff[handoff] = request.request_id
        if len(self._reader_by_handoff) > _MAX_REMEMBERED_HANDOFFS:
            self._reader_by_handoff.popitem(last=False)
        if arrival is not None:
            self.arrivals[request.request_id] = arrival
        request.kv_transfer_params = msgspec.structs.asdict(parameters)

    def _get_remote_prefill_token_count(self, request: Request) -> int:
        return request.kv_transfer_params["remote_num_tokens"]

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        reader_id = self._reader_by_follower.get(request.request_id)
        if reader_id in self.arrivals:
            return None, False  # vLLM asks again in a later step.
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        """Here vLLM orders the read."""
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:  # Nothing will be read, so nothing will arrive.
            self.arrivals.pop(request.request_id, None)
        elif request.request_id in self.arrivals:
            self.arrivals[request.request_id].deadline = monotonic() + _LEASES_TO_STALL * self._kv_lease_duration

    def stalled_request_ids(self) -> list[str]:
        """NIXL would wait for ever on a prefill pool that hangs with its connections open."""
        now = monotonic()
        return [request_id for request_id, arrival in self.arrivals.items() if arrival.deadline < now]

    def take_arrived(self, output: KVConnectorOutput) -> dict[str, Arrival]:
        """Files a step's checksums, and returns the handoffs that every rank has now loaded, by request id.

        It leaves out those that vLLM itself knows to have failed.
        """
        for checksums in reported_checksums(output):
            if checksums.request_id in self.arrivals:
                self.arrivals[checksums.request_id].received.append(checksums)
        arrived = {}
        for request_id in output.finished_recving or ():
            arrival = self.arrivals.pop(request_id, None)
            if arrival is not None and request_id not in output.failed_recving:
                arrived[request_id] = arrival
        return arrived

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self.arrivals.pop(request.request_id, None)
        self._reader_by_follower.pop(request.request_id, None)
        return super().request_finished(request, block_ids)
