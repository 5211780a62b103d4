"""Small seeded cases of the 4-bit cache."""

import random

import torch

from engine_ext.tuning.cases.int4 import Int4Shape, int4_case
from quant_methods.kernels.tuning.tiles import Tiers


def slots_of(block_ids, positions, block_size):
    return block_ids[positions // block_size].long() * block_size + positions % block_size


def random_int4(seed, device, row, tile):
    """One request of up to two tiles and a token, perhaps beside some that decode and one that only pads the batch."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    kv_heads = 1 if row.rope_size else rng.randint(1, 2)
    group = rng.choice((8, 12, 16) if row.rope_size else (1, 3, 8))
    shape = Int4Shape(kv_heads * group, kv_heads, row, rng.choice((64, 128)))
    first_query_len = min(rng.randint(1, 2 * tile.rows // group + 1), 80)
    query_lens = [first_query_len, *rng.choice(([1], [0, 1, 1]))]
    dtype = torch.float16 if seed % 2 else torch.bfloat16
    return int4_case(shape, query_lens, rng.choice((200, 500)), Tiers.only(tile), device, dtype)
