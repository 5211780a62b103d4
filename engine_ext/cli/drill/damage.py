"""What a fault does inside a worker. Each function that takes a worker goes there through `collective_rpc`."""

from typing import Any, Literal

import torch

from engine_ext.guard.worker.layers import layer_views

Change = Literal["replaced", "layer_replaced", "row_replaced", "flipped", "moved", "zeroed", "layer_zeroed", "swapped"]

_SIGN_BIT = 0x80


def set_table_entry(
    worker: Any, request_id: str, group: int, block_index: int, block_id: int, rank: int | None = None
) -> None:
    """Points one entry of a request's block table at `block_id`, on one rank or else on all."""
    if rank is not None and rank != worker.rank:
        return
    runner = worker.model_runner
    table = runner.block_tables.block_tables[group]
    if not isinstance(table, torch.Tensor):  # The GPU runner wraps the tensor, and the CPU runner does not.
        table = table.gpu
    row = runner.req_states.req_id_to_index[request_id]
    table[row, block_index] = block_id


def redirect_next_write(worker: Any, group: int, source_block_id: int, target_block_id: int) -> None:
    """Makes the next step that writes to the source block write to a slot of the target block instead."""
    tables = worker.model_runner.block_tables
    block_size = tables.block_sizes[group]
    target_slot = target_block_id * block_size + block_size // 5

    def compute_and_redirect(*args: Any, **kwargs: Any) -> torch.Tensor:
        slots = type(tables).compute_slot_mappings(tables, *args, **kwargs)
        is_in_source = slots[group] // block_size == source_block_id
        if is_in_source.any():
            slots[group].masked_fill_(is_in_source, target_slot)
            restore_writes(worker)
        return slots

    tables.compute_slot_mappings = compute_and_redirect


def restore_writes(worker: Any) -> None:
    """Ends a redirection, if there is one. On a rank that never wrote to the source block, it is still waiting."""
    vars(worker.model_runner.block_tables).pop("compute_slot_mappings", None)


@torch.inference_mode()
def change_bytes(worker: Any, change: Change, group: int, block_id: int, other_block_id: int) -> bool:
    """Damages a block's contents, and returns whether any byte on this rank has changed."""
    caches = [view.view(torch.uint8) for view in layer_views(worker.model_runner, group).values()]
    if not caches:  # This is a pipeline stage without this kind of layer.
        return False
    layers = [cache[block_id] for cache in caches]  # Each is [kernel blocks, heads, slots, bytes].
    before = [layer.clone() for layer in layers]
    first = layers[0]
    match change:
        case "replaced":
            for cache in caches:
                cache[block_id] = cache[other_block_id]
        case "layer_replaced":
            layers[-1].copy_(caches[-1][other_block_id])
        case "row_replaced":  # The first slot is written in any block, and is no block's sentinel for long.
            for cache in caches:
                cache[block_id, 0, :, 0] = cache[other_block_id, 0, :, 0]
        case "flipped":
            layers[-1][0, -1, 0, -1:] ^= _SIGN_BIT  # Flipping a sign cannot make a NaN.
        case "moved":
            # Bytes move within each slot. Moving whole slots would change no output, as attention ignores their order.
            first.copy_(first.roll(first.shape[-1] // 2, -1))
        case "zeroed":
            for layer in layers:
                layer.zero_()
        case "layer_zeroed":
            layers[-1].zero_()
        case "swapped":
            last = next(layer for layer in reversed(layers) if layer.shape == first.shape)
            first.copy_(last)
            last.copy_(before[0])
    return not all(map(torch.equal, layers, before))
