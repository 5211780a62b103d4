"""Faults for the simulation. Each breaks one thing at random, if there is such a thing."""

import numpy as np
from vllm.v1.request import RequestStatus

from rig.simulation.worker import WITHOUT_SLOTS


def _groups(engine, states=False):
    groups = enumerate(engine.scheduler.kv_cache_config.kv_cache_groups)
    return [(index, group) for index, group in groups if (group.manager_cls in WITHOUT_SLOTS) == states]


def _held(engine, states=False):
    """(request, group, logical block, block) for each block that a running request holds."""
    return [
        (request.request_id, group, index, block)
        for request in engine.scheduler.running
        for group, _ in _groups(engine, states)
        for index, block in enumerate(engine.manager.get_blocks(request.request_id).blocks[group])
        if not block.is_null
    ]


def _any_block(engine, rng):
    return rng.choice(
        [0, rng.randrange(len(engine.block_pool.blocks)), *(block.block_id for *_, block in _held(engine))]
    )


def wrong_table_entry(engine, rng):
    runner = engine.worker.model_runner
    if held := [entry for entry in _held(engine) if entry[0] in engine.worker.requests]:
        name, group, index, _ = rng.choice(held)
        runner.block_tables.block_tables[group].gpu[engine.worker.requests[name].row, index] = _any_block(engine, rng)


def wrong_state(engine, rng):
    """The simulated model has no state, so this says itself that the next step reads a wrong one."""
    runner, states = engine.worker.model_runner, _groups(engine, states=True)
    if states and (names := [r.request_id for r in engine.scheduler.running if r.request_id in engine.worker.requests]):
        request, (group, spec) = engine.worker.requests[rng.choice(names)], rng.choice(states)
        table = runner.block_tables.block_tables[group].gpu[request.row]
        index = min((int(runner.computed[request.row]) - 1) // spec.block_size, len(table) - 1)  # A ring has one.
        if table[index] != (block := _any_block(engine, rng)):
            table[index], request.wrong = block, True


def page_freed_early(engine, rng):
    """Not beside the offloading connector, whose own assertions then stop the engine."""
    if held := [block for *_, block in _held(engine) if block.ref_cnt == 1 and not engine.setting.offload]:
        engine.block_pool.free_blocks([rng.choice(held)], evict_first=True)


def write_goes_astray(engine, rng):
    tables, (group, spec) = engine.worker.model_runner.block_tables, rng.choice(_groups(engine))
    slot = _any_block(engine, rng) * spec.block_size + rng.randrange(spec.block_size)

    def once(*args):
        del tables.compute_slot_mappings
        slots = tables.compute_slot_mappings(*args)
        slots[group, rng.randrange(slots.shape[1])] = slot
        return slots

    tables.compute_slot_mappings = once


def hash_names_another_block(engine, rng):
    """Best of all, one that holds the same tokens at the same place, from another prompt or salt."""
    group, _ = rng.choice(_groups(engine))
    cached = [b for b in engine.block_pool.blocks if b.block_hash and int.from_bytes(b.block_hash[-4:]) == group]
    if engine.setting.offload:  # vLLM asserts that a block keeps its hash while it is being stored.
        cached = [block for block in cached if not block.ref_cnt]
    if len(cached) > 1:
        right = rng.choice(cached)
        others = [block for block in cached if block is not right]
        wrong = rng.choice([b for b in others if b.block_hash_num_tokens == right.block_hash_num_tokens] or others)
        # With its hash, so that vLLM forgets the mapping when it hands the block out again.
        block_hash, tokens = right.block_hash, right.block_hash_num_tokens
        if wrong.ref_cnt == 0 or all(block is not wrong for *_, block in _held(engine)):
            engine.manager.evict_blocks({right.block_id, wrong.block_id})
            engine.block_pool._insert_block_hash(block_hash, wrong, tokens)


def _unstarted(engine):
    waiting = engine.scheduler.waiting
    return [r for r in waiting if r.status == RequestStatus.WAITING and not r.num_computed_tokens]


def hash_published_but_never_written(engine, rng):
    if (waiting := _unstarted(engine)) and engine.setting.caching:
        request = rng.choice(waiting)
        engine.manager.allocate_slots(request, request.num_tokens)
        engine.manager.free(request)


def tokens_count_as_computed(engine, rng):
    if (waiting := [r for r in _unstarted(engine) if r.num_tokens > 2]) and engine.setting.layout == "full":
        request = rng.choice(waiting)
        request.num_computed_tokens = rng.randrange(1, request.num_tokens - 1)


def _used_block(engine, rng):
    """The layers of any block that a request holds, full or not, or now and then of one in the prefix cache."""
    groups = dict(_groups(engine))
    blocks = [(group, block.block_id) for _, group, _, block in _held(engine)]
    if not blocks or rng.random() < 0.3:
        cached = [(int.from_bytes(b.block_hash[-4:]), b.block_id) for b in engine.block_pool.blocks if b.block_hash]
        blocks += [(group, block) for group, block in cached if group in groups]
    if not blocks:
        return None
    group, block = rng.choice(blocks)
    return engine.worker.blocks[group], block


def _change_bytes(change, needs_audit=False):
    def fault(engine, rng):
        if found := _used_block(engine, rng):
            engine.may_stream_wrongly |= needs_audit
            change(*found, engine, rng)

    fault.__name__ = change.__name__
    return fault


def _found_by_an_audit(change):
    return _change_bytes(change, needs_audit=True)


@_found_by_an_audit
def bit_flips(layers, block, engine, rng):
    slots = rng.choice(layers)[block]
    slots.view(np.uint8)[rng.randrange(len(slots)), rng.randrange(16)] ^= 1 << rng.randrange(8)


@_found_by_an_audit
def row_takes_anothers_bytes(layers, block, engine, rng):
    source, slot = _any_block(engine, rng), rng.randrange(layers[0].shape[1])
    for layer in layers:
        layer[block, slot] = layer[source, slot]


@_change_bytes
def page_takes_anothers_bytes(layers, block, engine, rng):
    source = _any_block(engine, rng)
    for layer in layers:
        layer[block] = layer[source]


@_change_bytes
def layer_takes_anothers_bytes(layers, block, engine, rng):
    layer = rng.choice(layers)
    layer[block] = layer[_any_block(engine, rng)]


@_change_bytes
def bytes_move_within_a_block(layers, block, engine, rng):
    layer = rng.choice(layers)
    layer[block] = np.roll(layer[block], rng.randrange(1, layer.shape[1]), 0)


@_change_bytes
def page_is_zeroed(layers, block, engine, rng):
    for layer in layers:
        layer[block] = 0


@_change_bytes
def layers_swap(layers, block, engine, rng):
    layers[0][block], layers[1][block] = layers[1][block].copy(), layers[0][block].copy()


def _change_store(change):
    def fault(engine, rng):
        """The prefix cache is then emptied, so that the store is read. Stored states have no checksums."""
        if engine.setting.offload and not engine.scheduler.kv_cache_config.has_mamba_layers:
            engine.drain()
            change(engine.worker.offloaded, rng)
            engine.core.reset_prefix_cache()

    fault.__name__ = change.__name__
    return fault


@_change_store
def offloaded_block_changes(store, rng):
    for layers in store.values():
        if rng.random() < 0.3:
            for layer in layers:
                layer.view(-1)[rng.randrange(layer.numel())] = rng.random()


@_change_store
def offloaded_blocks_change_places(store, rng):
    blocks = list(store.values())
    rng.shuffle(blocks)
    store.update(zip(list(store), blocks, strict=True))


FAULTS = (
    wrong_table_entry,
    wrong_state,
    page_freed_early,
    write_goes_astray,
    hash_names_another_block,
    hash_published_but_never_written,
    tokens_count_as_computed,
    bit_flips,
    row_takes_anothers_bytes,
    layer_takes_anothers_bytes,
    page_takes_anothers_bytes,
    bytes_move_within_a_block,
    page_is_zeroed,
    layers_swap,
    offloaded_block_changes,
    offloaded_blocks_change_places,
)
