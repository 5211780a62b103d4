"""Faults in vLLM's own state. None of them touches the guard.

A scenario runs a victim beside a neighbour, whose blocks a fault may involve, and a bystander. It is a generator that
yields just before its fault, so that closing it there gives the clean run.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.request import Request

from engine_ext.cli.drill.damage import change_bytes, redirect_next_write, set_table_entry
from engine_ext.cli.drill.traffic import Traffic

NAMES = ("victim", "neighbour", "bystander", "newcomer")
NEW_TOKENS = 8

Scenario = Callable[[Traffic], Iterator[None]]


class NotStaged(Exception):
    """The engine's settings leave no room for this fault."""


def prompt_of(name: str, block_size: int) -> list[int]:
    """Two full blocks and a little more, in ids that any vocabulary has."""
    generator = torch.Generator().manual_seed(NAMES.index(name))
    return torch.randint(3, 256, (2 * block_size + 5,), generator=generator).tolist()


def answer_of(prompt: list[int], tokens: int = NEW_TOKENS) -> SamplingParams:
    """Tokens are forced, because a near tie may fall either way in another batch. Their logprobs are the model's."""
    forced = {"temperature": 0, "allowed_token_ids": prompt[:1], "ignore_eos": True}
    return SamplingParams(max_tokens=tokens, logprobs=0, detokenize=False, **forced)


def add(traffic: Traffic, *names: str, steps: int = NEW_TOKENS) -> Request:
    """Returns the first. Each runs for at least this many steps of decode."""
    prompts = {name: prompt_of(name, traffic.block_size) for name in names}
    tokens = steps * (1 + traffic.scheduler.num_spec_tokens)
    if (needed := 2 * traffic.block_size + 5 + tokens) > traffic.scheduler.max_model_len:
        raise ValueError(f"The drill needs requests of {needed} tokens or more; raise --max-model-len.")
    first, *_ = (traffic.add(name, prompt, answer_of(prompt, tokens)) for name, prompt in prompts.items())
    return first


def _decoding(traffic: Traffic, steps: int = NEW_TOKENS) -> None:
    """A small budget of tokens spreads the three prefills over several steps, and the first must outlast them."""
    prefills = 3 * (2 * traffic.block_size + 5) // traffic.scheduler.max_num_scheduled_tokens
    add(traffic, "victim", "neighbour", "bystander", steps=steps + 2 * prefills)
    while len(traffic.outputs) < 3:
        traffic.step()
    traffic.step(2)


def about_to_hit(traffic: Traffic) -> tuple[Request, list[int]]:
    """The victim waits, and an earlier request has left it these blocks in the prefix cache."""
    prompt = prompt_of("victim", traffic.block_size)
    traffic.add("earlier", prompt, answer_of(prompt, 1))
    add(traffic, "neighbour", "bystander")
    while not {"earlier", "neighbour"} <= traffic.outputs.keys():
        traffic.step()
    victim = add(traffic, "victim")
    blocks = traffic.manager.get_computed_blocks(victim)[0].blocks[traffic.group]
    if len(blocks) < 2 or blocks[1].is_null:
        raise NotStaged("it needs a prefix hit")
    return victim, [block.block_id for block in blocks]


def table_names(whose: str, traffic: Traffic, rank: int | None = None) -> Iterator[None]:
    _decoding(traffic)
    yield
    block = {"neighbour": traffic.blocks("neighbour")[1], "own": traffic.blocks("victim")[0]}.get(whose)
    entry = traffic.ids["victim"], traffic.group, 1, block.block_id if block else 0, rank
    traffic.engine.collective_rpc(set_table_entry, args=entry)


def page_freed_early(traffic: Traffic) -> Iterator[None]:
    _decoding(traffic)
    add(traffic, "newcomer")
    yield
    traffic.pool.free_blocks(traffic.blocks("victim")[1:2], evict_first=True)


def write_lands_in_victims_page(traffic: Traffic) -> Iterator[None]:
    _decoding(traffic)
    yield
    blocks = traffic.blocks("neighbour")[-1].block_id, traffic.blocks("victim")[1].block_id
    traffic.engine.collective_rpc(redirect_next_write, args=(traffic.group, *blocks))


def hash_maps_to(whose: str, traffic: Traffic) -> Iterator[None]:
    right = traffic.pool.blocks[about_to_hit(traffic)[1][1]]
    yield
    wrong = traffic.blocks("neighbour")[1] if whose == "neighbour" else traffic.pool.blocks[-1]
    traffic.pool.cached_block_hash_to_block.pop(right.block_hash, right.block_id)
    traffic.pool.cached_block_hash_to_block.insert(right.block_hash, wrong)


def hash_published_but_never_written(traffic: Traffic) -> Iterator[None]:
    victim = add(traffic, "victim", "bystander")
    yield
    if traffic.manager.enable_caching:
        traffic.manager.allocate_slots(victim, victim.num_tokens)
        traffic.manager.free(victim)
    if not traffic.manager.get_computed_blocks(victim)[1]:
        raise NotStaged("it needs a prefix hit")


def tokens_count_as_computed(traffic: Traffic) -> Iterator[None]:
    victim = add(traffic, "victim", "bystander")
    yield
    victim.num_computed_tokens = 2 * traffic.block_size


def _change(traffic: Traffic, how: str, block: int, other_block: int) -> None:
    if not any(traffic.engine.collective_rpc(change_bytes, args=(how, traffic.group, block, other_block))):
        raise NotStaged("no layer with checksums allows it")


def cached_bytes(how: str, traffic: Traffic) -> Iterator[None]:
    blocks = about_to_hit(traffic)[1][1], traffic.blocks("neighbour")[1].block_id
    yield
    _change(traffic, how, *blocks)


def running_bytes(how: str, traffic: Traffic) -> Iterator[None]:
    """The requests outlast a scrub at its slowest, which is one block in a step."""
    blocks = sum(2 * traffic.block_size // geometry.span for geometry in traffic.groups.values())
    _decoding(traffic, NEW_TOKENS + 4 * blocks)
    yield
    _change(traffic, how, *(traffic.blocks(name)[1].block_id for name in ("victim", "neighbour")))


class Fault(NamedTuple):
    scenario: Scenario
    rule: str  # The one that should stop the victim.
    also_stopped: tuple[str, ...] = ()
    needs_scrub: bool = False  # Otherwise no token may follow it.


_CHANGES = {
    "replaced": "has_anothers_bytes",
    "flipped": "has_a_flipped_bit",
    "moved": "has_its_bytes_moved",
    "zeroed": "is_zeroed",
    "swapped": "has_two_layers_swapped",
}
FAULTS = {
    "table_names_another_requests_page": Fault(partial(table_names, "neighbour"), "owner"),
    "table_names_own_page_out_of_place": Fault(partial(table_names, "own"), "owner"),
    "table_names_the_null_page": Fault(partial(table_names, "null"), "owner"),
    "hash_maps_to_another_requests_page": Fault(partial(hash_maps_to, "neighbour"), "prefix"),
    "hash_maps_to_an_unused_page": Fault(partial(hash_maps_to, "nobody"), "prefix"),
    "hash_published_but_never_written": Fault(hash_published_but_never_written, "stamp"),
    "tokens_count_as_computed": Fault(tokens_count_as_computed, "stamp"),
    "write_lands_in_victims_page": Fault(write_lands_in_victims_page, "poison", ("neighbour",)),
    **{f"cached_page_{name}": Fault(partial(cached_bytes, how), "checksum") for how, name in _CHANGES.items()},
    **{
        f"running_page_{name}": Fault(partial(running_bytes, how), "checksum", needs_scrub=True)
        for how, name in _CHANGES.items()
    },
    "page_freed_early": Fault(page_freed_early, "owner"),  # Last: unguarded, it leaves the pool beyond repair.
}
