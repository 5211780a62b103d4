"""A decode pool in the test's own process and a prefill pool in another, over real NIXL. Each moves when told to.

A test holds the decode pool as a `Traffic`, and the prefill pool as a `Prefiller`. `Prefiller.call` runs a function in
the other process, with that pool's `Traffic` as its first argument.
"""

import contextlib
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import psutil
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.sampling_params import RequestOutputKind

from engine_ext.handoff.prefill import packing

from rig.engines import Traffic, greedy, start
from rig.servers import free_port

# The prefill pool's engine, in its own process.
_prefill_engine = contextlib.ExitStack()
_prefill_traffic = None


@contextlib.contextmanager
def start_pool(role, checkpoint, options=None, port=None, **arguments):
    """Starts a pool of one engine in this process."""
    variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": port or free_port()}
    options = {"role": role} | (options or {})
    with mock.patch.dict(os.environ, variables), start(checkpoint, options, **arguments) as llm:
        yield Traffic(llm)


@contextlib.contextmanager
def pair(prefiller, checkpoint, options=None, prefill=None, **arguments):
    """Starts both pools at once, and yields the decode pool. `prefill` has the other's keywords for `start_pool`."""
    prefill_keywords = {"checkpoint": checkpoint} | (prefill or {})
    prefiller.start(**prefill_keywords)
    with start_pool("decode", checkpoint, options, **arguments) as traffic:
        yield traffic


class Prefiller:
    """The prefill pool's process, which can hold one engine after another."""

    def __init__(self):
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._executor.submit(os.getpid)
        self._started = self._pid

    def start(self, *arguments, **keywords):
        """Returns at once, so that a decode pool can start meanwhile."""
        self._started = self._executor.submit(_start_prefill_engine, *arguments, **keywords)

    def call(self, function, *arguments):
        self._started.result()
        return self._executor.submit(_call_with_traffic, function, *arguments).result()

    def prefill(self, prompt, tokens=1, name="prompt", **options):
        """Returns the handoff's parameters, as JSON would carry them. `options` are sampling parameters."""
        return self.call(_prefill, prompt, tokens, name, options)

    @contextlib.contextmanager
    def frozen(self):
        """Stops the process, so that no read over TCP can end."""
        process = psutil.Process(self._pid.result())
        process.suspend()
        try:
            while any(psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in process.threads()):
                time.sleep(0.01)
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def close(self):
        with contextlib.suppress(RuntimeError):  # A test may have killed the process.
            self._executor.submit(_close_prefill_engine).result()
        self._executor.shutdown()


# These run in the decode pool.


def decode(traffic, name, prompt, parameters, tokens=8):
    """Adds a request with a handoff's parameters, and takes no step."""
    return traffic.add(name, prompt, greedy(tokens, extra_args={"kv_transfer_params": parameters}))


def answer(traffic, prompt, parameters, tokens=8):
    name = str(time.monotonic())
    decode(traffic, name, prompt, parameters, tokens)
    return traffic.finish()[name]


def received_blocks(traffic, name):
    """Steps until the request's blocks have arrived, and returns each rank's before the request has run."""
    request_id = traffic.ids[name]
    while request_id not in traffic.scheduler.finished_recving_kv_req_ids:
        assert request_id in traffic.scheduler.requests
        traffic.step()
    return _blocks_on_each_rank(traffic, request_id)


# These run in either pool.


def _blocks_on_each_rank(traffic, request_id):
    return traffic.engine.collective_rpc(_blocks_by_layer, args=(traffic.manager.get_block_ids(request_id),))


def _blocks_by_layer(worker, block_ids_by_group):
    """Reads them from the tensors that the layers themselves read."""
    modules = worker.vllm_config.compilation_config.static_forward_context
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    blocks = {}
    for group, block_ids in zip(groups, block_ids_by_group, strict=True):
        for name in group.layer_names:
            blocks[name] = modules[name].kv_cache[list(block_ids)].cpu()
    return blocks


# These run in the prefill pool's process.


def _start_prefill_engine(*arguments, **keywords):
    global _prefill_traffic
    _prefill_engine.close()
    _prefill_traffic = _prefill_engine.enter_context(start_pool("prefill", *arguments, **keywords))


def _close_prefill_engine():
    _prefill_engine.close()


def _call_with_traffic(function, *arguments):
    return function(_prefill_traffic, *arguments)


def _asking_for_a_handoff():
    """The `extra_args` that a router's request to a prefill pool comes to."""
    return {"kv_transfer_params": {"do_remote_decode": True}}


def _next_parameters(traffic):
    """Steps until a request has finished."""
    while True:
        for output in traffic.engine.step():
            if output.finished:
                return output.kv_transfer_params


def _prefill(traffic, prompt, tokens, name, options):
    params = SamplingParams(
        max_tokens=tokens,
        ignore_eos=True,
        detokenize=False,
        extra_args=_asking_for_a_handoff(),
        output_kind=RequestOutputKind.FINAL_ONLY,
        **options,
    )
    traffic.add(name, prompt, params)
    return json.loads(json.dumps(_next_parameters(traffic)))


def prefill_with_adapter(traffic, prompt, adapter):
    params = greedy(1, extra_args=_asking_for_a_handoff())
    traffic.engine.add_request(adapter.lora_path, {"prompt_token_ids": prompt}, params, lora_request=adapter)
    return _next_parameters(traffic)


def queue_prompts(traffic, prompts):
    """Names each by its index, takes one step, and returns what `take_steps` does."""
    for index, prompt in enumerate(prompts):
        traffic.add(str(index), prompt, greedy(1, extra_args=_asking_for_a_handoff()))
    return take_steps(traffic, 1)


def take_steps(traffic, num_steps):
    """Returns the parameters of the requests that have finished, by name and in order."""
    finished = {}
    for _ in range(num_steps):
        for output in traffic.engine.step():
            if output.finished:
                finished[output.request_id] = output.kv_transfer_params
    return finished


def take_steps_after(traffic, seconds, num_steps):
    """As if so much more time had passed for the heartbeats, and the last handshake were old. Leases are unchanged."""
    traffic.step(2)
    deadlines = get_kv_transfer_group().connector_worker._heartbeat_deadlines
    for request_id in deadlines:
        deadlines[request_id] -= seconds
    traffic.scheduler.connector.connector_scheduler._handshake_data.last_asked -= 3 * seconds
    return take_steps(traffic, num_steps)


def staging_usage(traffic):
    return traffic.scheduler.staging_usage()


def abort_prompts(traffic, names):
    traffic.engine.abort_request(names)


def pack_in_short_runs(traffic):
    packing._TOKENS_AT_ONCE = 128


def cached_blocks(traffic, parameters):
    """Each rank's own blocks, which the prefill pool holds until the handoff ends."""
    return _blocks_on_each_rank(traffic, parameters["remote_request_id"])


def staging_buffer():
    """That of the prefill pool in this process, which must have one rank."""
    return get_kv_transfer_group().connector_worker.staging


def staged_blocks(traffic, parameters):
    block_ids = parameters["remote_block_ids"][0]
    return {name: view.view(torch.uint8)[block_ids].cpu() for name, view in staging_buffer().views.items()}


def change_a_byte(traffic, parameters, block_index, layer_index=-1):
    """Flips a bit in the last head of a staged block."""
    view = list(staging_buffer().views.values())[layer_index]
    block_id = parameters["remote_block_ids"][-1][block_index]
    view.view(torch.uint8)[block_id, -1, 0, 0] ^= 1


def change_a_state(traffic, parameters, byte):
    """Flips a bit in the staged state of the last recurrent layer."""
    staging = staging_buffer()
    name = [name for name, layer in staging.layers.items() if layer.state_form][-1]
    block_id = parameters["remote_block_ids"][0][-1]  # Every group ends in the same staging block.
    staging.views[name][block_id, 0, 0, byte] ^= 1


def expire_leases(traffic):
    traffic.step(2)  # The worker hears of a lease in a later step than the one that ends the prompt.
    deadlines = get_kv_transfer_group().connector_worker._reqs_to_send
    for request_id in list(deadlines):
        deadlines[request_id] = 0


def free_early(traffic, parameters):
    """As if the handoff's lease had ended. Its staging blocks are the next to be dealt out."""
    expire_leases(traffic)
    assert is_empty(traffic)
    side = traffic.scheduler.connector.connector_scheduler
    side.free_block_ids.rotate(len(parameters["remote_block_ids"][0]))


def is_empty(traffic):
    """Whether every block, of the cache and of the staging buffer, comes back well before a lease would end."""
    deadline = time.monotonic() + 10
    while traffic.is_busy and time.monotonic() < deadline:
        traffic.step()
    side = traffic.scheduler.connector.connector_scheduler
    if traffic.has_leaked() or side.shipments:
        return False
    return sorted(side.free_block_ids) == list(range(len(side.free_block_ids)))
