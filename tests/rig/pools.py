"""A decode pool in the test's own process and a prefill pool in another, over real NIXL. Each moves when told to."""

import contextlib
import itertools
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

from rig.engines import Traffic, greedy, start
from rig.servers import free_port

_engine = contextlib.ExitStack()  # In the prefill pool's process.
_traffic = None


@contextlib.contextmanager
def start_pool(role, checkpoint, options=None, port=None, **arguments):
    variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": port or free_port()}
    with (
        mock.patch.dict(os.environ, variables),
        start(checkpoint, {"role": role, **(options or {})}, **arguments) as llm,
    ):
        yield Traffic(llm)


def blocks_of(worker, blocks):
    """Through the tensors that the layers themselves read. `blocks` has a list for each cache group."""
    modules, groups = worker.vllm_config.compilation_config.static_forward_context, worker.model_runner.kv_cache_config
    return {
        name: modules[name].kv_cache[list(ids)].cpu()
        for group, ids in zip(groups.kv_cache_groups, blocks, strict=True)
        for name in group.layer_names
    }


def _start(*arguments, **keywords):
    global _traffic
    _engine.close()
    _traffic = _engine.enter_context(start_pool("prefill", *arguments, **keywords))


def _call(function, *arguments):
    return function(_traffic, *arguments)


def _prefill(traffic, prompt, tokens, name, options):
    ask = {
        "extra_args": {"kv_transfer_params": {"do_remote_decode": True}},
        "output_kind": RequestOutputKind.FINAL_ONLY,
    }
    traffic.add(name, prompt, SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **ask, **options))
    while not (ended := [output for output in traffic.engine.step() if output.finished]):
        pass
    return json.loads(json.dumps(ended[0].kv_transfer_params))


def prefill_with_adapter(traffic, prompt, adapter):
    params = greedy(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    traffic.engine.add_request(adapter.lora_path, {"prompt_token_ids": prompt}, params, lora_request=adapter)
    while not (ended := [output for output in traffic.engine.step() if output.finished]):
        pass
    return ended[0].kv_transfer_params


def queue_prompts(traffic, prompts, aborted):
    """Names each by its index. Without any, it takes some steps and returns the parameters of those that ended."""
    for index, prompt in enumerate(prompts):
        traffic.add(str(index), prompt, greedy(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}}))
    steps = [traffic.engine.step() for _ in range(1 if prompts else 10)]
    traffic.engine.abort_request(aborted)
    return {output.request_id: output.kv_transfer_params for output in itertools.chain(*steps) if output.finished}


def cached_blocks(traffic, parameters):
    """The prefill pool's own blocks, which it holds until the handoff ends."""
    return traffic.engine.collective_rpc(
        blocks_of, args=(traffic.manager.get_block_ids(parameters["remote_request_id"]),)
    )


def staged_blocks(traffic, parameters):
    views = get_kv_transfer_group().connector_worker.staging.views
    return {name: view.view(torch.uint8)[parameters["remote_block_ids"][0]].cpu() for name, view in views.items()}


def change_a_byte(traffic, parameters, block, layer=-1):
    view = [*get_kv_transfer_group().connector_worker.staging.views.values()][layer]
    view.view(torch.uint8)[parameters["remote_block_ids"][-1][block], -1, 0, 0] ^= 1


def free_early(traffic, parameters):
    """As if the lease had ended. Its staging blocks are the next to be dealt out."""
    expire_leases(traffic)
    assert is_empty(traffic)
    traffic.scheduler.connector.connector_scheduler.free.rotate(len(parameters["remote_block_ids"][0]))


def expire_leases(traffic):
    worker = get_kv_transfer_group().connector_worker
    traffic.step(2)
    worker._reqs_to_send.update(dict.fromkeys(worker._reqs_to_send, 0))


def is_empty(traffic):
    """Whether every block, of the cache and of the staging buffer, comes back well before a lease would end."""
    deadline, side = time.monotonic() + 10, traffic.scheduler.connector.connector_scheduler
    while traffic.is_busy and time.monotonic() < deadline:
        traffic.step()
    return not (traffic.has_leaked() or side.shipments) and sorted(side.free) == [*range(len(side.free))]


class Prefiller:
    """One process, which can hold one engine after another."""

    def __init__(self):
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.pid = self.process.submit(os.getpid)

    def start(self, *arguments, **keywords):
        """Returns at once, so that a decode pool can start meanwhile."""
        self.started = self.process.submit(_start, *arguments, **keywords)

    def call(self, function, *arguments):
        self.started.result()
        return self.process.submit(_call, function, *arguments).result()

    def prefill(self, prompt, tokens=1, name="prompt", **options):
        """Returns the parameters, as JSON would carry them."""
        return self.call(_prefill, prompt, tokens, name, options)

    @contextlib.contextmanager
    def frozen(self):
        """A read over TCP cannot end while the process that serves it is stopped."""
        process = psutil.Process(self.pid.result())
        process.suspend()
        try:
            while any(psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in process.threads()):
                time.sleep(0.01)
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def close(self):
        with contextlib.suppress(RuntimeError):  # A test may have killed it.
            self.process.submit(_close).result()
        self.process.shutdown()


def _close():
    _engine.close()


@contextlib.contextmanager
def pair(prefiller, checkpoint, options=None, prefill=None, **arguments):
    """Starts both pools at once, and yields the decode pool. `prefill` has the other's keywords."""
    prefiller.start(**{"checkpoint": checkpoint} | (prefill or {}))
    with start_pool("decode", checkpoint, options, **arguments) as traffic:
        yield traffic


def decode(traffic, name, prompt, parameters, tokens=8):
    return traffic.add(name, prompt, greedy(tokens, extra_args={"kv_transfer_params": parameters}))


def answer(traffic, prompt, parameters, tokens=8):
    decode(traffic, name := str(time.monotonic()), prompt, parameters, tokens)
    return traffic.finish()[name]


def received_blocks(traffic, name):
    """Steps until the request's blocks have arrived, and returns each rank's before the request has run."""
    while traffic.ids[name] not in traffic.scheduler.finished_recving_kv_req_ids:
        assert traffic.ids[name] in traffic.scheduler.requests
        traffic.step()
    return traffic.engine.collective_rpc(blocks_of, args=(traffic.manager.get_block_ids(traffic.ids[name]),))
