"""Seeded work for the Triton attention kernels, on any device. It needs only torch and Triton.

`fill` draws new inputs into the same tensors, as a step does before a graph is replayed.
"""

import random
from typing import NamedTuple

import torch

from attention_backends.kernels import fp8
from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cuda as gqa
from attention_backends.kernels.gqa import reference as gqa_reference
from attention_backends.kernels.mla import cuda as mla
from attention_backends.kernels.mla import reference as mla_reference
from quant_methods.kernels.tuning.tiles import Tiers

from rig.tolerances import TENSOR_CORES, assert_close

FP8, NAN_CODE = torch.float8_e4m3fn, 0x7F


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int = 1
    size: int = mla.LATENT
    block_size: int = 16

    @property
    def is_mla(self):
        return self.size == mla.LATENT

    @property
    def row(self):
        return self.size + (mla.ROPE if self.is_mla else self.size)

    @property
    def group(self):
        return self.heads // self.kv_heads

    @property
    def name(self):
        return mla.shape_name(self.heads) if self.is_mla else gqa.shape_name(self.size, self.group)

    def tiles(self, gpu):
        return mla.tiles(gpu, self.heads) if self.is_mla else gqa.tiles(gpu, self.size, self.group)


def empty_cache(shape, blocks, device, token_major=False, apart=2):
    """Bytes in either of vLLM's block layouts. With `apart` above 1, other layers' blocks lie in between."""
    block = (shape.block_size, shape.kv_heads) if token_major else (shape.kv_heads, shape.block_size)
    cache = torch.empty(blocks, apart, *block, shape.row, dtype=torch.uint8, device=device)[:, -1]
    return cache.transpose(1, 2) if token_major else cache


class AttentionCase:
    """Requests that feed `fed` tokens each, at contexts of up to `longest`. Rows past those tokens are padding."""

    def __init__(self, shape, cache, fed, longest, tiers, dtype=torch.bfloat16, window=0, soft_cap=0.0, padding=0):
        self.shape, self.cache, self.fed, self.longest, self.tiers = shape, cache, fed, longest, tiers
        self.window, self.soft_cap, self.decode_length = window, soft_cap, 1
        tokens, ints = sum(fed) + padding, {"dtype": torch.int32, "device": cache.device}
        # As in vLLM, MLA's query is laid out head by head, and GQA's lies beside the keys and the values.
        rows = cache.new_empty(tokens, 2, shape.heads, shape.size, dtype=dtype)
        self.query = rows[:, 0].transpose(0, 1).contiguous().transpose(0, 1) if shape.is_mla else rows[:, 0]
        self.query_rope = rows.new_empty(tokens, shape.heads, mla.ROPE)
        self.out, self.lse = rows.new_empty(self.query.shape), rows.new_empty(tokens, shape.heads, dtype=torch.float32)
        self.scales, self.scale = torch.tensor([0.375, 2.0], device=cache.device), 6 * shape.size**-0.5
        table = torch.zeros(len(fed), -(-longest // shape.block_size), **ints)
        self.batch = Batch(torch.zeros(len(fed) + 1, **ints), torch.zeros(len(fed), **ints), table)

    def fill_batch(self, fed, lengths, blocks):
        self.batch.query_start_loc[:] = torch.tensor([0, *fed]).cumsum(0)
        self.batch.seq_lens[:], self.batch.block_table[:] = torch.tensor(lengths), blocks.view(len(fed), -1)
        for query in (self.query, self.query_rope):
            query.normal_()[sum(fed) :] = torch.nan
        self.out.fill_(torch.nan), self.lse.fill_(torch.nan)

    def fill(self):
        """Ragged lengths and shuffled blocks. Every slot that no query may see holds NaN."""
        rng, block_size = random.Random(torch.randint(2**31, ()).item()), self.shape.block_size
        fed = rng.sample(self.fed, len(self.fed))
        lengths = [new and rng.choice((new, rng.randint(new, self.longest), self.longest)) for new in fed]
        blocks = torch.randperm(len(self.cache))[: self.batch.block_table.numel()].view(len(fed), -1)
        self.fill_batch(fed, lengths, blocks)
        self.cache.fill_(NAN_CODE)
        for table, new, length in zip(blocks, fed, lengths, strict=True):
            at = torch.arange(max(length - new + 1 - self.window, 0) if self.window else 0, length)
            codes = torch.randn(len(at), self.shape.kv_heads, self.shape.row).to(FP8).view(torch.uint8)
            self.cache[table[at // block_size], :, at % block_size] = codes.to(self.cache.device)

    def launch(self):
        if self.shape.is_mla:
            arguments = self.query, self.query_rope, self.cache[:, 0], self.batch, self.out, self.lse, self.scale
            mla.attend(*arguments, self.scales[0], max(self.fed), self.tiers)
        else:
            arguments = self.query, self.cache, self.batch, self.out, self.scale, *self.scales
            gqa.attend(*arguments, self.window, self.soft_cap, self.decode_length, max(self.fed), self.tiers)

    def expected(self, batch):
        """NaN in the rows that the batch does not cover."""
        out, lse = torch.full_like(self.out, torch.nan), torch.full_like(self.lse, torch.nan)
        cache, scales = self.cache.view(FP8), self.scales.tolist()
        if self.shape.is_mla:
            mla_reference.attend(self.query, self.query_rope, cache[:, 0], batch, out, lse, self.scale, scales[0])
        else:
            gqa_reference.attend(self.query, cache, batch, out, self.scale, *scales, self.window, self.soft_cap)
        return out, lse

    def check(self):
        out, lse = self.expected(self.batch)
        for ours, expected in zip(self.out[: sum(self.fed)], out, strict=False):
            assert_close(ours, expected, TENSOR_CORES)
        assert self.out[sum(self.fed) :].isnan().all(), "a padded row was written"
        torch.testing.assert_close(self.lse, lse, rtol=1e-5, atol=1e-3, equal_nan=True)


class WriteCase:
    def __init__(self, shape, cache, tokens, dtype):
        self.shape, self.cache, self.slots = shape, cache, cache.new_empty(tokens, dtype=torch.int64)
        self.rows = cache.new_empty(tokens + 1, shape.kv_heads, shape.row, dtype=dtype)  # The last has no slot.
        self.scales = torch.tensor([0.3, 0.3 if shape.is_mla else 2.0], device=cache.device)

    def fill(self):
        self.cache.fill_(NAN_CODE)
        self.rows.normal_().mul_(4 ** (2 * torch.randn_like(self.rows)))  # From subnormal to saturated.
        self.rows[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        blocks = len(self.cache) - 1 - torch.randperm(len(self.cache))[: len(self.slots)].sort().values
        self.slots[:] = blocks * self.shape.block_size + torch.randint(self.shape.block_size, blocks.shape)
        self.slots[-1] = -1

    def launch(self):
        first, second = self.rows[..., : self.shape.size], self.rows[..., self.shape.size :]
        if self.shape.is_mla:
            mla.write(self.cache[:, 0], first[:, 0], second[:, 0], self.slots, self.scales[0])
        else:
            fp8.write(self.cache, first, second, self.slots, *self.scales)

    def check(self):
        expected, rows = torch.full(self.cache.shape, NAN_CODE, dtype=torch.uint8), self.rows[:-1].cpu()
        parts = rows[..., : self.shape.size], rows[..., self.shape.size :]
        gqa_reference.write(expected.view(FP8), *parts, self.slots, *self.scales.tolist())
        assert torch.equal(self.cache.cpu(), expected)


def _random_shape(rng, size):
    block_size = rng.choice((16, 32, 48, 64))
    if size == mla.LATENT:
        return AttentionShape(rng.choice((8, 12, 16, 128)), block_size=block_size)
    kv_heads = rng.randint(1, 2)
    return AttentionShape(kv_heads * rng.choice((1, 3, 8)), kv_heads, size, block_size)


def random_attention(seed, device, size, tile):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    shape, longest = _random_shape(rng, size), rng.choice((70, 400, 700))
    fed = [min(rng.randint(1, 2 * tile.rows // shape.group + 1), longest), *rng.choice(([], [1], [0, 1, 1]))]
    blocks = len(fed) * -(-longest // shape.block_size) + 2
    extras = {} if shape.is_mla else {"window": rng.choice((0, 0, 7, 300)), "soft_cap": rng.choice((0.0, 0.0, 2.0))}
    cache, dtype = empty_cache(shape, blocks, device, rng.random() < 0.5), (torch.bfloat16, torch.float16)[seed % 2]
    return AttentionCase(shape, cache, fed, longest, Tiers.only(tile), dtype, padding=2, **extras)


def random_write(seed, device, size):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    shape, dtype = _random_shape(rng, size), (torch.bfloat16, torch.float16)[seed % 2]
    return WriteCase(shape, empty_cache(shape, 12, device, rng.random() < 0.5), rng.randint(2, 9), dtype)
