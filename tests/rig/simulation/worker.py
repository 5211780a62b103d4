"""A worker whose model is a hash of the prompt, and which knows, apart from the guard, when it has read a wrong slot.

A slot is two words whose XOR is the hash of the salt and the tokens up to it. They differ at each write, as rounding
does. A request that reads any other slot writes rubbish and samples `WRONG`, so its client sees every miss.
"""

import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata, SimpleCPUOffloadWorkerMetadata
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import allocate_kv_cache, copy_kv_cache_blocks_inplace
from vllm.v1.worker.worker_base import WorkerBase

VOCABULARY, WRONG = 5, 99
HAS_DETACHED_CHECKPOINTS = hasattr(MambaManager, "prepare_prefill_checkpoint")  # From vLLM 0.36 on.
WITHOUT_SLOTS = (MambaManager, CircularBufferManager)
_CPU = torch.device("cpu")
_KEYS = np.random.default_rng(0).integers(1, 2**40, 1 << 18)


def _tensor(values, dtype=np.int32):
    return torch.from_numpy(np.array(values, dtype))


def hashes(tokens, salt):
    return ((np.asarray(tokens) + 1) * _KEYS[: len(tokens)]).cumsum() + salt


def continuation(hashes, count):
    """What a sound engine generates."""
    state, following = int(hashes[-1]), []
    for position in range(len(hashes), len(hashes) + count):
        following.append((state >> 8) % VOCABULARY)
        state += (following[-1] + 1) * int(_KEYS[position])
    return following


class Runner:
    def __init__(self, config, cache):
        self.kv_cache_config, self.compilation_config = cache, config.compilation_config
        self.max_num_reqs, length = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
        self.by_layer = allocate_kv_cache(cache, _CPU, config.cache_config.get_resolved_kv_cache_layout())
        self.kv_caches = list(self.by_layer.values())
        tokens = torch.zeros(self.max_num_reqs, length, dtype=torch.int32)
        self.req_states = SimpleNamespace(req_id_to_index={}, all_token_ids=tokens)
        groups = cache.kv_cache_groups
        self.block_tables = BlockTables(
            block_sizes=[group.block_size for group in groups],
            max_num_reqs=self.max_num_reqs,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            max_num_blocks_per_group=[group.block_table_width(config, length) for group in groups],
            device=_CPU,
            slot_mapping_enabled=[group.uses_slot_mapping for group in groups],
            sliding_window_reach=[group.sliding_window_reach for group in groups],
        )
        self.computed = torch.zeros(self.max_num_reqs, dtype=torch.int32)

    def prepare_attn(self, batch):
        padded = min(len(batch.req_ids) + 1, self.max_num_reqs)  # As for a CUDA graph.
        tables = self.block_tables.gather_block_tables(batch.idx_mapping, padded, num_computed_tokens=self.computed)
        slots = (batch.idx_mapping, batch.query_start_loc, batch.positions, len(batch.positions))
        return tables, self.block_tables.compute_slot_mappings(*slots)


class SimulatedWorker(WorkerBase):
    def __init__(self, vllm_config, salts):
        self.vllm_config, self.salts, self.rank, self.device = vllm_config, salts, 0, _CPU
        self.rng, self.requests, self.wrong_reads, self.output = random.Random(0), {}, 0, None
        self.drafts_accepted = self.drafts_rejected = self.copies = self.loads = self.hits = self.checkpoints = 0
        self.copied_a_copy = False  # A fault of vLLM 0.35 itself: the second copy reads bytes that are not there yet.

    def initialize_from_config(self, kv_cache_config):
        self.model_runner = runner = Runner(self.vllm_config, kv_cache_config)
        self.free_rows = list(range(runner.max_num_reqs))
        self.blocks = [  # For each group and layer: int64 [blocks, slots, 2].
            [runner.by_layer[name].view(torch.int64)[:, 0].numpy() for name in group.layer_names]
            for group in kv_cache_config.kv_cache_groups
        ]
        self.offloaded = {}

    def _job_moves(self, in_cache, in_store):
        """(block, place in the store) for a job of the native connector. A place is a chunk and a block in it."""
        size = self.vllm_config.kv_transfer_config.get_from_extra_config("blocks_per_chunk", 1)
        blocks, chunks = list(in_cache.block_ids), list(in_store.block_ids)
        for count, first in zip(in_cache.group_sizes, in_cache.block_indices, strict=True):
            for index in range(first, first + count):
                if index == first or index % size == 0:
                    chunk = chunks.pop(0)
                yield blocks.pop(0), (chunk, index % size)
        assert not chunks

    def _load(self, moves):
        for block, place in moves:
            self.loads += 1
            for cache, stored in zip(self.model_runner.kv_caches, self.offloaded[place], strict=True):
                cache[block] = stored

    def _store(self, moves):
        for block, place in moves:
            self.offloaded[place] = [cache[block].clone() for cache in self.model_runner.kv_caches]

    def _load_jobs(self, orders, sync):
        for job in orders.load_jobs.values():
            if job.sync == sync:
                self._load(self._job_moves(job.dst_spec, job.src_spec))

    def _store_jobs(self, orders, flushed):
        for number, job in orders.store_jobs.items():
            if (number in (orders.jobs_to_flush or ())) == flushed:
                self._store(self._job_moves(job.src_spec, job.dst_spec))

    def load(self, orders):
        """On a stream of its own, so it does not wait for the steps in flight."""
        if isinstance(orders, SimpleCPUOffloadMetadata):
            self._load(zip(orders.load_gpu_blocks, orders.load_cpu_blocks, strict=True))

    def execute_model(self, scheduled):
        orders = scheduled.kv_connector_metadata
        has_jobs = orders is not None and not isinstance(orders, SimpleCPUOffloadMetadata)
        if has_jobs:
            self._store_jobs(orders, flushed=True)
        self._update(scheduled)
        if has_jobs:
            self._load_jobs(orders, sync=True)
        names = list(scheduled.num_scheduled_tokens)
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=self._run(scheduled, names) if names else [])
        if has_jobs:
            self._store_jobs(orders, flushed=False)
            self._load_jobs(orders, sync=False)
            self.output.kv_connector_output = KVConnectorOutput(
                finished_recving={job.req_id for job in orders.load_jobs.values() if not job.sync},
                kv_connector_worker_meta=OffloadingWorkerMetadata(
                    dict.fromkeys(orders.load_jobs | orders.store_jobs, 1)
                ),
            )
        elif orders is not None:
            self._store(zip(orders.store_gpu_blocks, orders.store_cpu_blocks, strict=True))
            self.output.kv_connector_output = KVConnectorOutput(
                finished_recving=set(orders.load_event_to_reqs.get(orders.load_event, ())),
                kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata({orders.store_event: 1})
                if orders.store_event >= 0
                else None,
            )
        return None if names else self.output

    def sample_tokens(self, grammar_output):
        return self.output

    def take_draft_token_ids(self):
        return DraftTokenIds(self.output.req_ids, [self.requests[name].drafts for name in self.output.req_ids])

    def _update(self, scheduled):
        runner, rows = self.model_runner, self.model_runner.req_states.req_id_to_index
        new = scheduled.scheduled_new_reqs
        for name in sorted({*scheduled.finished_req_ids, *scheduled.preempted_req_ids, *(r.req_id for r in new)}):
            if self.requests.pop(name, None):
                self.free_rows.append(rows.pop(name))
        for request in new:
            rows[request.req_id] = row = self.free_rows.pop()
            tokens, drafts = runner.req_states.all_token_ids[row].numpy(), [0] * self.vllm_config.num_speculative_tokens
            tokens[: len(request.prefill_token_ids)] = request.prefill_token_ids
            self.requests[request.req_id] = SimpleNamespace(
                row=row,
                tokens=tokens,
                known=len(request.prefill_token_ids),
                drafts=drafts,
                wrong=False,
                has_read_wrongly=False,
            )
            runner.computed[row] = request.num_computed_tokens
            self.hits += request.num_computed_tokens > 0
            runner.block_tables.append_block_ids(row, request.block_ids, overwrite=True)
        cached = scheduled.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if blocks is not None:
                runner.block_tables.append_block_ids(rows[name], blocks, overwrite=False)
        runner.block_tables.apply_staged_writes()
        for cache in runner.kv_caches if scheduled.new_block_ids_to_zero else ():
            cache[scheduled.new_block_ids_to_zero] = 0
        copies = scheduled.kv_cache_block_copies or ()
        self.copies += len(copies)
        self.copied_a_copy |= bool({source for source, _ in copies} & {target for _, target in copies})
        copy_kv_cache_blocks_inplace(runner.kv_caches, runner.kv_cache_config.num_blocks, copies)

    def _run(self, scheduled, names):
        requests, computed, bounds = [self.requests[name] for name in names], self.model_runner.computed.numpy(), [0]
        for name, request in zip(names, requests, strict=True):
            request.start, request.salt = int(computed[request.row]), self.salts[name]
            request.end = request.start + scheduled.num_scheduled_tokens[name]
            request.fed_drafts = request.drafts[: len(scheduled.scheduled_spec_decode_tokens.get(name, ()))]
            request.fed = (
                request.tokens[request.start : request.end - len(request.fed_drafts)].tolist() + request.fed_drafts
            )
            bounds.append(bounds[-1] + len(request.fed))
        batch = SimpleNamespace(
            req_ids=names,
            idx_mapping=_tensor([request.row for request in requests], np.int64),
            query_start_loc=_tensor(bounds),
            seq_lens=_tensor([request.end for request in requests]),
            input_ids=_tensor([token for request in requests for token in request.fed]),
            positions=_tensor([at for request in requests for at in range(request.start, request.end)], np.int64),
        )
        batch.mamba_prefill_checkpoints = self.align_checkpoints(scheduled, names)
        tables, slots = self.model_runner.prepare_attn(batch)
        slots = slots.numpy()
        self.forward(requests, [table.numpy() for table in tables], [slots[:, a:b] for a, b in pairwise(bounds)])
        return [self._sample(request, computed) for request in requests]

    def align_checkpoints(self, scheduled, names):
        if not HAS_DETACHED_CHECKPOINTS:
            return None
        from vllm.model_executor.layers.mamba.checkpoint import align_mamba_prefill_checkpoints

        self.checkpoints += bool(scheduled.mamba_prefill_checkpoints)
        return align_mamba_prefill_checkpoints(scheduled.mamba_prefill_checkpoints, names)

    def forward(self, requests, tables, slots):
        """All write before any reads. One that read wrongly then spoils what it wrote, for all who hit it."""
        groups = list(enumerate(self.model_runner.kv_cache_config.kv_cache_groups))
        attending = [(index, group) for index, group in groups if group.manager_cls not in WITHOUT_SLOTS]

        def write(request, slots, values):
            noise = self.rng.getrandbits(62)
            for index, group in attending:
                at = np.divmod(slots[index], group.block_size)
                for layer, blocks in enumerate(self.blocks[index]):
                    blocks[*at, 0], blocks[*at, 1] = (values + layer + 2 * index) ^ noise, noise

        def reads_rightly(request, nth):
            for index, group in attending:
                params, start = group.manager_config.params, request.start
                window, chunk = (
                    getattr(params, "sliding_window", 1 << 30),
                    getattr(params, "attention_chunk_size", 1 << 30),
                )
                first = max(start + 1 - window, start - start % chunk)
                logical, offsets = np.divmod(np.arange(first, request.end), group.block_size)
                for layer, blocks in enumerate(self.blocks[index]):
                    found = blocks[tables[index][nth, logical], offsets]
                    if (found[:, 0] ^ found[:, 1] != request.hashes[first:] + layer + 2 * index).any():
                        return False
            return not request.wrong

        for request, own in zip(requests, slots, strict=True):
            request.hashes = hashes(np.concatenate([request.tokens[: request.start], request.fed]), request.salt)
            write(request, own, request.hashes[request.start :])
        sound = dict(enumerate(requests))
        while spoilt := [nth for nth, request in sound.items() if not reads_rightly(request, nth)]:
            for nth in spoilt:
                request = sound.pop(nth)
                self.wrong_reads += not request.has_read_wrongly
                request.wrong = request.has_read_wrongly = True
                write(request, slots[nth], -request.hashes[request.start :])

    def _sample(self, request, computed):
        real = request.end - len(request.fed_drafts)
        computed[request.row] = real
        if real < request.known:
            return []
        following = continuation(request.hashes[:real], len(request.fed_drafts) + 1 + len(request.drafts))
        pairs = zip(request.fed_drafts, following, strict=False)
        accepted = next((i for i, (draft, right) in enumerate(pairs) if draft != right), len(request.fed_drafts))
        self.drafts_accepted += accepted
        self.drafts_rejected += len(request.fed_drafts) - accepted
        sampled = following[: accepted + 1]
        request.tokens[real : real + len(sampled)], request.known = sampled, real + len(sampled)
        computed[request.row] = real + accepted
        guesses = following[accepted + 1 :][: len(request.drafts)]
        request.drafts = [token if self.rng.random() < 0.6 else self.rng.randrange(VOCABULARY) for token in guesses]
        return [WRONG] * len(sampled) if request.wrong else sampled
