"""What a fault does inside a worker. Each function goes there through `collective_rpc`."""

from typing import Any

import torch

from engine_ext.guard.worker.layers import layer_views


def set_table_entry(worker: Any, request_id: str, group: int, index: int, block: int, rank: int | None = None) -> None:
    if rank in (None, worker.rank):
        table = worker.model_runner.block_tables.block_tables[group]
        getattr(table, "gpu", table)[worker.model_runner.req_states.req_id_to_index[request_id], index] = block


def redirect_next_write(worker: Any, group: int, source_block: int, target_block: int) -> None:
    tables = worker.model_runner.block_tables
    size = tables.block_sizes[group]

    def until_it_lands(*args: Any, **kwargs: Any) -> torch.Tensor:
        slots = type(tables).compute_slot_mappings(tables, *args, **kwargs)
        if (written := slots[group] // size == source_block).any():
            slots[group].masked_fill_(written, target_block * size + size // 5)
            del tables.compute_slot_mappings
        return slots

    tables.compute_slot_mappings = until_it_lands


def restore_writes(worker: Any) -> None:
    """For a rank that never wrote to the block."""
    vars(worker.model_runner.block_tables).pop("compute_slot_mappings", None)


@torch.inference_mode()
def change_bytes(worker: Any, how: str, group: int, block: int, other_block: int) -> bool:
    """Returns whether any byte on this rank has changed."""
    views = [view.view(torch.uint8) for view in layer_views(worker.model_runner, group).values()]
    layers = [view[block] for view in views]  # Each is [kernel blocks, heads, slots, bytes].
    before = [layer.clone() for layer in layers]
    match how:
        case _ if not layers:  # A pipeline stage without this kind of layer.
            pass
        case "replaced":
            for view in views:
                view[block] = view[other_block]
        case "flipped":
            layers[-1][-1, -1, -1, -1:] ^= 0x80  # A sign bit, which cannot make a NaN.
        case "moved":  # Whole rows would change nothing, since attention does not mind their order.
            layers[0].copy_(layers[0].roll(layers[0].shape[-1] // 2, -1))
        case "zeroed":
            for layer in layers:
                layer.zero_()
        case "swapped":
            last = next(layer for layer in reversed(layers) if layer.shape == layers[0].shape)
            layers[0].copy_(last)
            last.copy_(before[0])
    return not all(map(torch.equal, layers, before))
