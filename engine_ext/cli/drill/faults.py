"""Faults in vLLM's own state. None of them touches the guard.

A scenario runs a victim beside a neighbour, whose blocks a fault may involve, and a bystander. It is a generator that
yields just before its fault, so that closing it there gives the clean run.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.request import Request

from engine_ext.cli.drill.damage import Change, change_bytes, redirect_next_write, set_table_entry
from engine_ext.cli.traffic import Traffic

NAMES = ("victim", "neighbour", "bystander", "newcomer")
NEW_TOKENS = 8

_NULL_BLOCK_ID = 0
_TARGET = 1  # The block index at which most faults strike: a prompt's second block, which is full.

Scenario = Callable[[Traffic], Iterator[None]]


class NotStaged(Exception):
    """The engine's settings leave no room for this fault."""


class Fault(NamedTuple):
    scenario: Scenario
    rule: str  # The rule that should stop the victim.
    also_stopped: tuple[str, ...] = ()  # The other requests that the guard should stop.
    needs_audit: bool = False  # Whether only the audit at its end finds it. Otherwise no token may follow the fault.


def _prompt_length(block_size: int) -> int:
    """Two full blocks and a little more."""
    return 2 * block_size + 5


def prompt_of(name: str, block_size: int) -> list[int]:
    """The named request's own prompt, in token ids that any vocabulary has."""
    generator = torch.Generator().manual_seed(NAMES.index(name))
    return torch.randint(3, 256, (_prompt_length(block_size),), generator=generator).tolist()


def answer_of(prompt: list[int], tokens: int = NEW_TOKENS) -> SamplingParams:
    """Tokens are forced, because a near tie may fall either way in another batch. Their logprobs are the model's."""
    return SamplingParams(
        max_tokens=tokens,
        temperature=0,
        allowed_token_ids=prompt[:1],
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
    )


def add(traffic: Traffic, *names: str, steps: int = NEW_TOKENS) -> Request:
    """Adds the named requests, and returns the first. Each runs for at least `steps` steps of decode."""
    num_new_tokens = steps * (1 + traffic.scheduler.num_spec_tokens)
    length = _prompt_length(traffic.block_size) + num_new_tokens
    if length > traffic.scheduler.max_model_len:
        raise ValueError(f"The drill needs requests of {length} tokens or more; raise --max-model-len.")
    requests = []
    for name in names:
        prompt = prompt_of(name, traffic.block_size)
        requests.append(traffic.add(name, prompt, answer_of(prompt, num_new_tokens)))
    return requests[0]


def _start_decoding(traffic: Traffic, steps: int = NEW_TOKENS) -> None:
    """Brings the victim, the neighbour and the bystander into decode."""
    names = ("victim", "neighbour", "bystander")
    # A small budget of tokens spreads the prefills over several steps, and the first request must outlast them.
    prefill_steps = len(names) * _prompt_length(traffic.block_size) // traffic.scheduler.max_num_scheduled_tokens
    add(traffic, *names, steps=steps + 2 * prefill_steps)
    while len(traffic.outputs) < len(names):
        traffic.step()
    traffic.step(2)
    if traffic.outputs["victim"].finished():  # A hybrid's prefill waits for a step with room for a whole block.
        raise ValueError("The drill needs three requests to run at once; raise --max-num-batched-tokens.")


def about_to_hit(traffic: Traffic) -> tuple[Request, list[int]]:
    """Returns the waiting victim, and the ids of the blocks that an earlier request has left it in the prefix cache."""
    prompt = prompt_of("victim", traffic.block_size)
    traffic.add("earlier", prompt, answer_of(prompt, 1))
    add(traffic, "neighbour", "bystander")
    while not {"earlier", "neighbour"} <= traffic.outputs.keys():
        traffic.step()
    victim = add(traffic, "victim")
    hit, *_ = traffic.manager.get_computed_blocks(victim)
    blocks = hit.blocks[traffic.group]
    if len(blocks) <= _TARGET or blocks[_TARGET].is_null:
        raise NotStaged("it needs a prefix hit")
    return victim, [block.block_id for block in blocks]


def _target_block_id(traffic: Traffic, name: str) -> int:
    return traffic.blocks(name)[_TARGET].block_id


def table_names(
    whose: Literal["neighbour", "own", "null"], traffic: Traffic, rank: int | None = None
) -> Iterator[None]:
    """An entry of the victim's block table, on one rank or else on all, names the wrong block."""
    _start_decoding(traffic)
    yield
    wrong_block_ids = {
        "neighbour": _target_block_id(traffic, "neighbour"),
        "own": traffic.blocks("victim")[0].block_id,
        "null": _NULL_BLOCK_ID,
    }
    entry = (traffic.ids["victim"], traffic.group, _TARGET, wrong_block_ids[whose], rank)
    traffic.engine.collective_rpc(set_table_entry, args=entry)


def block_freed_early(traffic: Traffic) -> Iterator[None]:
    """A block that the victim still reads is freed, and the newcomer is granted it."""
    _start_decoding(traffic)
    add(traffic, "newcomer")
    yield
    traffic.block_pool.free_blocks([traffic.blocks("victim")[_TARGET]], evict_first=True)


def write_lands_in_victims_block(traffic: Traffic) -> Iterator[None]:
    """The neighbour's next token is written into a block of the victim."""
    _start_decoding(traffic)
    yield
    source_block_id = traffic.blocks("neighbour")[-1].block_id
    target_block_id = _target_block_id(traffic, "victim")
    traffic.engine.collective_rpc(redirect_next_write, args=(traffic.group, source_block_id, target_block_id))


def _unused_block(traffic: Traffic) -> Any:
    """Of the free blocks that are not in the prefix cache, the one that will be granted last."""
    free_blocks = traffic.block_pool.free_block_queue.get_all_free_blocks()
    unused = [block for block in free_blocks if block.block_hash is None]
    if not unused:
        raise NotStaged("it needs a free block")
    return unused[-1]


def hash_maps_to(whose: Literal["neighbour", "nobody"], traffic: Traffic) -> Iterator[None]:
    """The prefix cache answers one of the victim's block hashes with the wrong block."""
    _, hit_block_ids = about_to_hit(traffic)
    right = traffic.block_pool.blocks[hit_block_ids[_TARGET]]
    yield
    wrong = traffic.blocks("neighbour")[_TARGET] if whose == "neighbour" else _unused_block(traffic)
    prefix_cache = traffic.block_pool.cached_block_hash_to_block
    prefix_cache.pop(right.block_hash, right.block_id)
    prefix_cache.insert(right.block_hash, wrong)


def hash_published_but_never_written(traffic: Traffic) -> Iterator[None]:
    """The victim's blocks enter the prefix cache, though no step has filled them."""
    victim = add(traffic, "victim", "bystander")
    yield
    if traffic.manager.enable_caching:
        traffic.manager.allocate_slots(victim, victim.num_tokens)
        traffic.manager.free(victim)
    _, num_hit_tokens, *_ = traffic.manager.get_computed_blocks(victim)
    if not num_hit_tokens:
        raise NotStaged("it needs a prefix hit")


def tokens_count_as_computed(traffic: Traffic) -> Iterator[None]:
    """The scheduler skips the victim's first two blocks, as if a step had filled them."""
    victim = add(traffic, "victim", "bystander")
    yield
    victim.num_computed_tokens = 2 * traffic.block_size


def _change_bytes(traffic: Traffic, change: Change, block_id: int, other_block_id: int) -> None:
    changed_by_rank = traffic.engine.collective_rpc(
        change_bytes, args=(change, traffic.group, block_id, other_block_id)
    )
    if not any(changed_by_rank):
        raise NotStaged("no layer with checksums allows it")


def cached_bytes(change: Change, traffic: Traffic) -> Iterator[None]:
    """A block changes while it lies in the prefix cache, just before the victim hits it."""
    _, hit_block_ids = about_to_hit(traffic)
    neighbours_block_id = _target_block_id(traffic, "neighbour")
    yield
    _change_bytes(traffic, change, hit_block_ids[_TARGET], neighbours_block_id)


def running_bytes(change: Change, traffic: Traffic) -> Iterator[None]:
    """A full block changes while the victim decodes from it."""
    _start_decoding(traffic)
    yield
    _change_bytes(traffic, change, _target_block_id(traffic, "victim"), _target_block_id(traffic, "neighbour"))


def unfilled_bytes(change: Change, traffic: Traffic) -> Iterator[None]:
    """The block that the victim is still filling changes."""
    _start_decoding(traffic)
    victim = traffic.scheduler.requests[traffic.ids["victim"]]
    span = traffic.groups[traffic.group].span
    # A step in flight may yet take back its drafts. The block must have two slots without them, and room for more.
    while not 2 <= (num_settled := victim.num_tokens - 1) % span < span - 1:
        if victim.is_finished():
            raise NotStaged("its blocks are too short")
        traffic.step()
    yield
    _change_bytes(
        traffic, change, traffic.blocks("victim")[num_settled // span].block_id, _target_block_id(traffic, "neighbour")
    )


def _in_cached_block(change: Change) -> Fault:
    return Fault(partial(cached_bytes, change), "checksum")


def _in_use(scenario: Callable[[Change, Traffic], Iterator[None]], change: Change) -> Fault:
    if change in ("flipped", "row_replaced"):  # These leave the sentinel as it was.
        return Fault(partial(scenario, change), "checksum", needs_audit=True)
    return Fault(partial(scenario, change), "overwrite")


# These names are public, and they call a block a page.
FAULTS = {
    "table_names_another_requests_page": Fault(partial(table_names, "neighbour"), "owner"),
    "table_names_own_page_out_of_place": Fault(partial(table_names, "own"), "owner"),
    "table_names_the_null_page": Fault(partial(table_names, "null"), "owner"),
    "hash_maps_to_another_requests_page": Fault(partial(hash_maps_to, "neighbour"), "prefix"),
    "hash_maps_to_an_unused_page": Fault(partial(hash_maps_to, "nobody"), "prefix"),
    "hash_published_but_never_written": Fault(hash_published_but_never_written, "stamp"),
    "tokens_count_as_computed": Fault(tokens_count_as_computed, "stamp"),
    "write_lands_in_victims_page": Fault(write_lands_in_victims_block, "poison", also_stopped=("neighbour",)),
    "cached_page_has_anothers_bytes": _in_cached_block("replaced"),
    "cached_page_has_a_flipped_bit": _in_cached_block("flipped"),
    "cached_page_has_its_bytes_moved": _in_cached_block("moved"),
    "cached_page_is_zeroed": _in_cached_block("zeroed"),
    "cached_page_has_two_layers_swapped": _in_cached_block("swapped"),
    "cached_page_has_anothers_row": _in_cached_block("row_replaced"),
    "running_page_has_anothers_bytes": _in_use(running_bytes, "replaced"),
    "running_page_has_anothers_layer": _in_use(running_bytes, "layer_replaced"),
    "running_page_has_anothers_row": _in_use(running_bytes, "row_replaced"),
    "running_page_has_a_flipped_bit": _in_use(running_bytes, "flipped"),
    "running_page_has_its_bytes_moved": _in_use(running_bytes, "moved"),
    "running_page_is_zeroed": _in_use(running_bytes, "zeroed"),
    "running_page_has_a_layer_zeroed": _in_use(running_bytes, "layer_zeroed"),
    "running_page_has_two_layers_swapped": _in_use(running_bytes, "swapped"),
    "unfilled_page_has_anothers_bytes": _in_use(unfilled_bytes, "replaced"),
    "unfilled_page_has_anothers_layer": _in_use(unfilled_bytes, "layer_replaced"),
    "unfilled_page_has_anothers_row": _in_use(unfilled_bytes, "row_replaced"),
    "unfilled_page_has_a_flipped_bit": _in_use(unfilled_bytes, "flipped"),
    "unfilled_page_is_zeroed": _in_use(unfilled_bytes, "zeroed"),
    "unfilled_page_has_a_layer_zeroed": _in_use(unfilled_bytes, "layer_zeroed"),
    "unfilled_page_has_two_layers_swapped": _in_use(unfilled_bytes, "swapped"),
    # This one comes last, because without the guard it leaves vLLM's BlockPool beyond repair.
    "page_freed_early": Fault(block_freed_early, "owner"),
}
