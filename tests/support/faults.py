"""Faults in vLLM's own state. None of this knows of the guard.

A scenario runs a victim beside a neighbour, whose pages a fault may involve, and a bystander. It is a generator that
yields just before its fault, so that closing it there gives the clean run.
"""

from functools import partial

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from checkpoints import random_tokens
from engines import BLOCK_SIZE, greedy

NAMES = ("victim", "neighbour", "bystander", "newcomer")
PROMPTS = {name: random_tokens(seed, 2 * BLOCK_SIZE + 5) for seed, name in enumerate(NAMES)}
NEW_TOKENS = 8


def answer_of(name):
    """Tokens are forced, because a near tie may fall either way in another batch. Their logprobs are the model's."""
    return greedy(NEW_TOKENS, allowed_token_ids=PROMPTS[name][:1])


def add(traffic, *names):
    first, *_ = (traffic.add(name, PROMPTS[name], answer_of(name)) for name in names)
    return first


def set_table_entry(worker, request_id, index, page, rank=None):
    if rank in (None, worker.rank):
        table = worker.model_runner.block_tables.block_tables[0]
        getattr(table, "gpu", table)[worker.model_runner.req_states.req_id_to_index[request_id], index] = page


def redirect_next_write(worker, source_page, slot):
    tables = worker.model_runner.block_tables

    def once(*args, **kwargs):
        del tables.compute_slot_mappings
        slots = tables.compute_slot_mappings(*args, **kwargs)
        return slots.masked_fill_(slots // BLOCK_SIZE == source_page, slot)

    tables.compute_slot_mappings = once


def _decoding(traffic):
    add(traffic, "victim", "neighbour", "bystander")
    traffic.step(3)


def table_names(whose, traffic, rank=None):
    _decoding(traffic)
    yield
    page = {"neighbour": traffic.blocks("neighbour")[1], "own": traffic.blocks("victim")[0]}.get(whose)
    traffic.llm.collective_rpc(set_table_entry, args=(traffic.ids["victim"], 1, page.block_id if page else 0, rank))


def page_freed_early(traffic):
    _decoding(traffic)
    add(traffic, "newcomer")
    yield
    traffic.pool.free_blocks(traffic.blocks("victim")[1:2], evict_first=True)


def write_lands_in_victims_page(traffic):
    _decoding(traffic)
    yield
    source, target = traffic.blocks("neighbour")[-1], traffic.blocks("victim")[1]
    traffic.llm.collective_rpc(redirect_next_write, args=(source.block_id, target.block_id * BLOCK_SIZE + 3))


def hash_maps_to(whose, traffic):
    traffic.add("earlier", PROMPTS["victim"], greedy(1))
    add(traffic, "neighbour", "bystander")
    traffic.step()
    right = traffic.pool.get_cached_block(add(traffic, "victim").block_hashes[1], [0])[0]
    yield
    wrong = traffic.blocks("neighbour")[1] if whose == "neighbour" else traffic.pool.blocks[-1]
    traffic.pool.cached_block_hash_to_block.pop(right.block_hash, right.block_id)
    traffic.pool.cached_block_hash_to_block.insert(right.block_hash, wrong)


def hash_published_but_never_written(traffic):
    victim = add(traffic, "victim", "bystander")
    yield
    traffic.scheduler.kv_cache_manager.allocate_slots(victim, victim.num_tokens)
    traffic.scheduler.kv_cache_manager.free(victim)


def tokens_count_as_computed(traffic):
    victim = add(traffic, "victim", "bystander")
    yield
    victim.num_computed_tokens = 2 * BLOCK_SIZE


# Each scenario, the rule that stops its victim, and who else must be stopped.
SCENARIOS = {
    "table_names_another_requests_page": (partial(table_names, "neighbour"), "owner", ()),
    "table_names_own_page_out_of_place": (partial(table_names, "own"), "owner", ()),
    "table_names_the_null_page": (partial(table_names, "null"), "owner", ()),
    "page_freed_early": (page_freed_early, "owner", ()),
    "hash_maps_to_another_requests_page": (partial(hash_maps_to, "neighbour"), "prefix", ()),
    "hash_maps_to_an_unused_page": (partial(hash_maps_to, "nobody"), "prefix", ()),
    "hash_published_but_never_written": (hash_published_but_never_written, "stamp", ()),
    "tokens_count_as_computed": (tokens_count_as_computed, "stamp", ()),
    "write_lands_in_victims_page": (write_lands_in_victims_page, "poison", ("neighbour",)),
}

FAULTY_SEED = 666
_STOCK_WORKER = (
    "engine_ext.cpu.worker.SnugCpuWorker" if current_platform.is_cpu() else "vllm.v1.worker.gpu_worker.Worker"
)
StockWorker = resolve_obj_by_qualname(_STOCK_WORKER)


class FaultyWorker(StockWorker):
    """For a server: a request with the faulty seed has its first page replaced by the null page after three tokens."""

    doomed = frozenset()

    def execute_model(self, scheduler_output):
        new, cached = scheduler_output.scheduled_new_reqs, scheduler_output.scheduled_cached_reqs
        self.doomed |= {r.req_id for r in new if r.sampling_params and r.sampling_params.seed == FAULTY_SEED}
        for request_id, produced in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            if request_id in self.doomed and produced == 3:
                set_table_entry(self, request_id, 0, 0)
        return super().execute_model(scheduler_output)
