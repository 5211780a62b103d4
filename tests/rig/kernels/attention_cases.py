"""Small seeded cases of attention, in shapes that seldom fill a tile."""

import math
import random

import torch

from attention_backends.kernels.mla import cuda as mla
from engine_ext.tuning.cases.attention import AttentionCase, AttentionShape, WriteCase, empty_cache
from quant_methods.kernels.tuning.tiles import Tiers


def _random_shape(rng, head_size):
    block_size = rng.choice((16, 32, 48, 64))
    if head_size == mla.LATENT_SIZE:
        return AttentionShape(rng.choice((8, 12, 16, 128)), block_size=block_size)
    kv_heads = rng.randint(1, 2)
    group = rng.choice((1, 3, 8))
    return AttentionShape(kv_heads * group, kv_heads, head_size, block_size)


def _dtype_for(seed):
    return torch.float16 if seed % 2 else torch.bfloat16


def random_attention(seed, device, head_size, tile):
    """One request of up to two tiles and a token, perhaps beside some that decode and one that only pads the batch."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape = _random_shape(rng, head_size)
    max_seq_len = rng.choice((70, 400, 700))
    first_query_len = min(rng.randint(1, 2 * tile.rows // shape.group + 1), max_seq_len)
    query_lens = [first_query_len, *rng.choice(([], [1], [0, 1, 1]))]
    window = 0 if shape.is_mla else rng.choice((0, 0, 7, 300))
    soft_cap = 0.0 if shape.is_mla else rng.choice((0.0, 0.0, 2.0))
    num_blocks = len(query_lens) * math.ceil(max_seq_len / shape.block_size) + 2
    cache = empty_cache(shape, num_blocks, device, token_major=rng.random() < 0.5)
    tiers = Tiers.only(tile)
    case = AttentionCase(shape, cache, query_lens, max_seq_len, tiers, _dtype_for(seed), window, soft_cap, padding=2)
    if not shape.is_mla and rng.random() < 0.5:
        case.sinks = (5 * torch.rand(shape.heads)).to(device, _dtype_for(seed))
    return case


def random_write(seed, device, head_size):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape = _random_shape(rng, head_size)
    cache = empty_cache(shape, 12, device, token_major=rng.random() < 0.5)
    return WriteCase(shape, cache, rng.randint(2, 9), _dtype_for(seed))
