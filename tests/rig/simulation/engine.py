"""The engine core over the simulated worker, with clients that know the right answers."""

import contextlib
import copy
import functools
import itertools
import pickle
import tempfile
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import FinishReason, core
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.request import Request

from engine_ext.extend.subclasses import subclass_of
from engine_ext.guard.messages import CLEARANCE_ID
from engine_ext.guard.scheduler import audits
from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.hashing import stores

from rig.models.checkpoints import tiny_config
from rig.simulation.scalar_triton import scalar_block_tables
from rig.simulation.worker import SimulatedWorker, continuation, hashes

LAYOUTS = ("full", "window", "chunk", "full+window", "full+state", "full+window+state", "full+ring", "full+recent")
OFFLOADS = ("simple", "native", "chunked")  # The last two are `--kv-offloading-size`'s connector.
_OFFLOADED_BLOCKS = 96


class Setting(NamedTuple):
    layout: str = "full"
    asynchronous: bool = False
    drafts: int = 0
    caching: bool = True
    offload: str = ""  # One of OFFLOADS.
    guard: str = "abort"
    checksums: bool = True
    scrub_steps: int = 10**6  # The simulation's clock ticks once in a step.
    policy: str = "fcfs"
    memory: str = "LBHNC"
    block_size: int = 4
    blocks: int = 32  # For each kind of layer.
    longest: int = 80
    requests: int = 4
    step_tokens: int = 24
    checkpoints: bool = False  # A step of prefill also leaves a state from its middle, as under gated delta layers.


def _layers(setting, config):
    """Two of each kind. Beside states, a block is two hashes long, so that a hit can end inside one."""
    size, caching = config.cache_config.block_size, setting.caching
    spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=4, dtype=torch.bfloat16)
    state = MambaSpec(block_size=size if caching else setting.longest, shapes=((8 * size,),), dtypes=(torch.bfloat16,))
    kinds = {
        "full": managers.FullAttentionManager.layer_config(spec),
        "window": managers.SlidingWindowManager.layer_config(spec, sliding_window=10),
        # As the 4-bit cache's: a window whose blocks are shorter than the others, and as large.
        "recent": managers.SlidingWindowManager.layer_config(
            replace(spec, block_size=size // 2, head_size=8, head_size_v=8), sliding_window=size
        ),
        "chunk": managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=12),
        "ring": managers.CircularBufferManager.layer_config(spec),
        "state": managers.MambaManager.layer_config(
            state,
            enable_prefix_caching=caching,
            num_speculative_blocks=setting.drafts,
            num_prefill_checkpoint_blocks=int(setting.checkpoints),
            prefill_checkpoint_alignment=1 if setting.checkpoints else None,
        ),
    }
    return {f"layers.{i}.{kind}": kinds[kind] for i, kind in enumerate(setting.layout.split("+") * 2)}


@functools.cache
def _model():
    folder = tempfile.TemporaryDirectory()
    tiny_config("moe", max_position_embeddings=1 << 18).save_pretrained(folder.name)
    return folder


@functools.cache
def _config(setting):
    arguments, model = {}, _model().name
    if setting.drafts:
        arguments["speculative_config"] = {
            "method": "draft_model",
            "model": model,
            "num_speculative_tokens": setting.drafts,
        }
    if setting.offload:
        connector, extra = "SimpleCPUOffloadConnector", {"num_cpu_blocks": _OFFLOADED_BLOCKS}
        if setting.offload != "simple":
            connector = "OffloadingConnector"
            extra = {"cpu_bytes_to_use": _OFFLOADED_BLOCKS * 4096, "offload_prompt_only": False}
            extra["blocks_per_chunk"] = 2 if setting.offload == "chunked" else 1
        arguments["kv_transfer_config"] = KVTransferConfig(
            kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=extra
        )
    copies = setting.layout == "full+state" and setting.caching
    options = {"guard": setting.guard}
    if setting.guard != "off":
        options |= {"scrub_seconds": setting.scrub_steps} if setting.checksums else {"checksums": False}
    with mock.patch.object(type(current_platform), "uses_standalone_cpu_model_runner", return_value=False):
        return EngineArgs(
            model,
            skip_tokenizer_init=True,
            quantization="snug",
            additional_config={"snug": options},
            async_scheduling=setting.asynchronous,
            enable_prefix_caching=setting.caching,
            scheduling_policy=setting.policy,
            block_size=setting.block_size * (2 if copies else 1),
            prefix_match_unit=setting.block_size if copies else None,
            max_model_len=setting.longest,
            max_num_seqs=setting.requests,
            max_num_batched_tokens=setting.step_tokens,
            **arguments,
        ).create_engine_config()


class _Queued(Future):
    def __init__(self, device, work):
        super().__init__()
        self.device, self.work = device, work
        device.append(self)

    def result(self, timeout=None):
        while not self.done():
            earliest = self.device.popleft()
            output = earliest.work()
            earliest.set_result(output.get_output() if isinstance(output, AsyncModelRunnerOutput) else output)
        return super().result()


class _Executor(Executor):
    """A step runs only when its result is needed, so it is really in flight while the next is scheduled."""

    def __init__(self, setting, worker, config):
        self.setting, self.worker, self.device, self.sent = setting, worker(config), deque(), 0
        super().__init__(config)

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if method in ("initialize_from_config", "take_draft_token_ids"):
            return [getattr(self.worker, method)(*(argument[0] for argument in args))]
        answers = {
            "get_kv_cache_layer_configs": lambda: [_layers(self.setting, self.vllm_config)],
            "get_supported_kv_cache_layouts": lambda: [[self.setting.memory]],
            stores.store_salt: lambda: [""],
            "determine_available_memory": lambda: [1 << 40],
        }
        return answers.get(method, list)()

    def execute_model(self, scheduler_output, non_block=False):
        if scheduler_output.kv_connector_metadata is not None:
            self.worker.load(scheduler_output.kv_connector_metadata)
        self.sent += 1  # Some go as to another process. All would slow a soak by a tenth.
        sent = pickle.loads(pickle.dumps(scheduler_output)) if self.sent % 16 == 1 else scheduler_output
        return _Queued(self.device, lambda: self.worker.execute_model(sent))

    def sample_tokens(self, grammar_output, non_block=False):
        queued = _Queued(self.device, lambda: self.worker.sample_tokens(grammar_output))
        return queued if non_block else queued.result()


class Client:
    def __init__(self, prompt, salt, count):
        self.prompt, self.salt, self.answer = prompt, salt, continuation(hashes(prompt, salt), count)
        self.received, self.ending = [], None
        self.held = None  # Its last output, until that is cleared.

    @property
    def is_going_wrong(self):
        return self.ending is None and self.received != self.answer[: len(self.received)]


class Engine:
    def __init__(self, setting, worker=SimulatedWorker):
        self.setting, self.steps, self.clients, self.salts = setting, 0, {}, {}
        self.may_stream_wrongly = False  # After a fault that only an audit finds. No such answer may end well.
        self._names = map(str, itertools.count())
        with contextlib.ExitStack() as patches:
            patches.enter_context(scalar_block_tables())
            patches.enter_context(mock.patch.multiple(audits, monotonic=lambda: self.steps))
            self._start(setting, worker)
            self._patches = patches.pop_all()

    def _start(self, setting, worker):
        config = copy.copy(_config(setting._replace(blocks=0, memory="")))  # Making one takes as long as a run.
        config.cache_config, config.scheduler_config = map(copy.copy, (config.cache_config, config.scheduler_config))
        config.cache_config.num_gpu_blocks_override = setting.blocks * len(setting.layout.split("+"))
        worker = functools.partial(
            worker if setting.guard == "off" else subclass_of(GuardedWorker, worker), salts=self.salts
        )
        with mock.patch.multiple(core, freeze_gc_heap=list, enable_envs_cache=list):  # They outlast an engine.
            self.core = core.EngineCore(config, functools.partial(_Executor, setting, worker), collect_stats=False)
        self.scheduler, self.worker = self.core.scheduler, self.core.model_executor.worker
        self.manager, self.block_pool = self.scheduler.kv_cache_manager, self.scheduler.kv_cache_manager.block_pool

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._patches.close()

    @property
    def violations(self):
        counts = self.scheduler.guard_counts
        return {key.partition(":")[2]: count for key, count in counts.items() if ":" in key}

    def add(self, prompt, count, salt=0, priority=0):
        name = next(self._names)
        self.clients[name], self.salts[name] = Client(prompt, salt, count), salt
        request = Request(
            name,
            list(prompt),
            SamplingParams(max_tokens=count, ignore_eos=True),
            None,
            arrival_time=int(name),
            cache_salt=str(salt) if salt else None,
            priority=priority,
            block_hasher=self.core.request_block_hasher,
        )
        self.scheduler.add_request(request)
        return request

    def abort(self, name):
        self.clients[name].ending = FinishReason.ABORT
        self.core.abort_requests([name])

    @property
    def is_busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def step(self, count=1):
        """A client gets the right tokens, each once and in order, and nothing after its ending."""
        for _ in range(count):
            if not self.is_busy:
                return
            self.steps += 1
            outputs, executed = self.core.step_fn()
            self.core.post_step(executed)
            clients = [self._receive(output) for output in (outputs[0].outputs if outputs else ())]
            for client in clients:
                if client.ending == FinishReason.LENGTH or not self.may_stream_wrongly:
                    assert client.received == client.answer[: len(client.received)], "a wrong token got out"
                assert client.ending != FinishReason.LENGTH or client.received == client.answer

    def _receive(self, output):
        """As the front end does, this holds a success back until its clearance. Returns the output's client."""
        is_clearance = output.request_id == CLEARANCE_ID
        client = self.clients[output.stop_reason if is_clearance else output.request_id]
        if client.ending == FinishReason.ABORT and (is_clearance or output.finish_reason == FinishReason.ERROR):
            return client  # An aborted request is audited too.
        assert client.ending is None
        if output.finish_reason == FinishReason.LENGTH and self.setting.guard != "off" and self.setting.checksums:
            client.held = output
            return client
        output = client.held if is_clearance else output
        client.received += output.new_token_ids
        client.ending = output.finish_reason
        return client

    def step_unchecked(self, count):
        for _ in range(count):
            self.steps += 1
            self.core.step_fn()

    def drain(self):
        """Then nothing hangs, and no block or record is still held."""
        self.step(2000)
        assert not self.is_busy
        assert all(client.ending is not None for client in self.clients.values())
        assert self.block_pool.get_num_free_blocks() == len(self.block_pool.blocks) - 1
        assert not any(block.ref_cnt for block in self.block_pool.blocks[1:])
        assert (
            len({block.block_id for block in self.block_pool.free_block_queue.get_all_free_blocks()})
            == len(self.block_pool.blocks) - 1
        )
        if self.setting.guard != "off":
            assert not list(self.scheduler.ledger.holdings())
            scheduler = self.scheduler
            left = (scheduler._endings, scheduler._brief_ids, scheduler.audits._next_scrubs, scheduler._loads._pending)
            assert not any(left)
