"""Work for attention over an FP8 cache, and for its write."""

import math
import random
from typing import Any, NamedTuple

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cuda as gqa
from attention_backends.kernels.gqa import reference as gqa_reference
from attention_backends.kernels.mla import cuda as mla
from attention_backends.kernels.mla import reference as mla_reference
from attention_backends.kernels.triton_attention.write import write
from engine_ext.tuning.cases.tolerances import TENSOR_CORES, assert_close
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

FP8 = torch.float8_e4m3fn
NAN_CODE = 0x7F


class AttentionShape(NamedTuple):
    """With the default head size, it is MLA."""

    heads: int
    kv_heads: int = 1
    size: int = mla.LATENT_SIZE  # Of a head.
    block_size: int = 16

    @property
    def is_mla(self) -> bool:
        return self.size == mla.LATENT_SIZE

    @property
    def row(self) -> int:
        """The size of one key head's slot: a key and a value, or a latent and a rotary part."""
        return self.size + (mla.ROPE_SIZE if self.is_mla else self.size)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def name(self) -> str:
        return mla.shape_name(self.heads) if self.is_mla else gqa.shape_name(self.size, self.group)

    def tiles(self, gpu: Gpu) -> Tiers[Any]:
        return mla.tiles(gpu, self.heads) if self.is_mla else gqa.tiles(gpu, self.size, self.group)


def empty_cache(
    shape: AttentionShape, num_blocks: int, device: torch.device | str, token_major: bool = False, num_layers: int = 2
) -> torch.Tensor:
    """Bytes in either of vLLM's block layouts. The blocks of the other layers lie in between."""
    block = (shape.block_size, shape.kv_heads) if token_major else (shape.kv_heads, shape.block_size)
    layers = torch.empty(num_blocks, num_layers, *block, shape.row, dtype=torch.uint8, device=device)
    cache = layers[:, -1]
    return cache.transpose(1, 2) if token_major else cache


def _empty_query(
    shape: AttentionShape, num_tokens: int, dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """As in vLLM, MLA's query is laid out head by head, and GQA's lies beside the keys and the values."""
    if shape.is_mla:
        return torch.empty(shape.heads, num_tokens, shape.size, dtype=dtype, device=device).transpose(0, 1)
    return torch.empty(num_tokens, 2, shape.heads, shape.size, dtype=dtype, device=device)[:, 0]


class AttentionCase:
    """Requests with `query_lens` new tokens, at contexts of up to `max_seq_len`, and then `padding` tokens of none."""

    def __init__(
        self,
        shape: AttentionShape,
        cache: torch.Tensor,
        query_lens: list[int],
        max_seq_len: int,
        tiers: Any,
        dtype: torch.dtype = torch.bfloat16,
        window: int = 0,
        soft_cap: float = 0.0,
        padding: int = 0,
    ) -> None:
        self.shape = shape
        self.cache = cache
        self.query_lens = query_lens
        self.max_seq_len = max_seq_len
        self.tiers = tiers
        self.window = window
        self.soft_cap = soft_cap
        self.sinks = None
        self.max_decode_len = 1
        self.scale = 6 * shape.size**-0.5
        self.cache_scales = torch.tensor([0.375, 2.0], device=cache.device)  # Of the keys and of the values.

        num_tokens = sum(query_lens) + padding
        self.query = _empty_query(shape, num_tokens, dtype, cache.device)
        self.query_rope = self.query.new_empty(num_tokens, shape.heads, mla.ROPE_SIZE)
        self.out = self.query.new_empty(self.query.shape)
        self.lse = self.query.new_empty(num_tokens, shape.heads, dtype=torch.float32)

        num_requests = len(query_lens)
        self.batch = Batch(
            query_start_loc=cache.new_zeros(num_requests + 1, dtype=torch.int32),
            seq_lens=cache.new_zeros(num_requests, dtype=torch.int32),
            block_table=cache.new_zeros(num_requests, math.ceil(max_seq_len / shape.block_size), dtype=torch.int32),
        )

    def fill_batch(self, query_lens: list[int], seq_lens: list[int], block_ids: torch.Tensor) -> None:
        """Everything but the cache. The padding's queries and all the outputs are NaN."""
        self.batch.query_start_loc[:] = torch.tensor([0, *query_lens]).cumsum(0)
        self.batch.seq_lens[:] = torch.tensor(seq_lens)
        self.batch.block_table[:] = block_ids.view(len(query_lens), -1)
        for query in (self.query, self.query_rope):
            query.normal_()
            query[sum(query_lens) :] = torch.nan
        self.out.fill_(torch.nan)
        self.lse.fill_(torch.nan)

    def fill(self) -> None:
        """Ragged lengths and shuffled blocks. Every slot that no query may see holds NaN."""
        rng = random.Random(torch.randint(2**31, ()).item())
        query_lens = rng.sample(self.query_lens, len(self.query_lens))
        seq_lens = [self._random_seq_len(rng, query_len) for query_len in query_lens]
        table = torch.randperm(len(self.cache))[: self.batch.block_table.numel()].view(len(query_lens), -1)
        self.fill_batch(query_lens, seq_lens, table)
        self.cache.fill_(NAN_CODE)
        for block_ids, query_len, seq_len in zip(table, query_lens, seq_lens, strict=True):
            self._fill_visible_slots(block_ids, query_len, seq_len)

    def _random_seq_len(self, rng: random.Random, query_len: int) -> int:
        if query_len == 0:  # The request only pads the batch.
            return 0
        return rng.choice((query_len, rng.randint(query_len, self.max_seq_len), self.max_seq_len))

    def _fill_visible_slots(self, block_ids: torch.Tensor, query_len: int, seq_len: int) -> None:
        block_size = self.shape.block_size
        oldest = max(seq_len - query_len + 1 - self.window, 0) if self.window else 0
        positions = torch.arange(oldest, seq_len)
        codes = torch.randn(len(positions), self.shape.kv_heads, self.shape.row).to(FP8).view(torch.uint8)
        self.cache[block_ids[positions // block_size], :, positions % block_size] = codes.to(self.cache.device)

    def launch(self) -> None:
        k_scale, v_scale = self.cache_scales
        common = {
            "query": self.query,
            "batch": self.batch,
            "out": self.out,
            "scale": self.scale,
            "k_scale": k_scale,
            "max_query_len": max(self.query_lens),
            "tiers": self.tiers,
        }
        if self.shape.is_mla:
            mla.attend(cache=self.cache[:, 0], query_rope=self.query_rope, lse=self.lse, **common)
        else:
            gqa.attend(
                cache=self.cache,
                v_scale=v_scale,
                window=self.window,
                soft_cap=self.soft_cap,
                max_decode_len=self.max_decode_len,
                sinks=self.sinks,
                **common,
            )

    def expected(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The reference's output and lse. They are NaN for the tokens that the batch does not cover."""
        out = torch.full_like(self.out, torch.nan)
        lse = torch.full_like(self.lse, torch.nan)
        cache = self.cache.view(FP8)
        k_scale, v_scale = self.cache_scales.tolist()
        if self.shape.is_mla:
            mla_reference.attend(self.query, self.query_rope, cache[:, 0], batch, out, lse, self.scale, k_scale)
        else:
            gqa_reference.attend(
                self.query, cache, batch, out, self.scale, k_scale, v_scale, self.window, self.soft_cap, self.sinks
            )
        return out, lse

    def check(self) -> None:
        out, lse = self.expected(self.batch)
        num_tokens = sum(self.query_lens)
        for token in range(num_tokens):
            assert_close(self.out[token], out[token], TENSOR_CORES)
        assert self.out[num_tokens:].isnan().all(), "a padded row was written"
        torch.testing.assert_close(self.lse, lse, rtol=1e-5, atol=1e-3, equal_nan=True)


class WriteCase:
    """A write of `num_tokens` tokens, each to a block of its own. The last of them is padding."""

    def __init__(self, shape: AttentionShape, cache: torch.Tensor, num_tokens: int, dtype: torch.dtype) -> None:
        self.shape = shape
        self.cache = cache
        self.slots = cache.new_empty(num_tokens, dtype=torch.int64)
        # There is one more token than there are slots, as in a padded batch.
        self.source = cache.new_empty(num_tokens + 1, shape.kv_heads, shape.row, dtype=dtype)
        self.cache_scales = torch.tensor([0.3, 0.3 if shape.is_mla else 2.0], device=cache.device)

    def fill(self) -> None:
        self.cache.fill_(NAN_CODE)
        self.source.normal_().mul_(4 ** (2 * torch.randn_like(self.source)))  # From subnormal to saturated.
        self.source[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        # The highest blocks come first, so that none of them is lost to the padding.
        from_the_end = torch.randperm(len(self.cache))[: len(self.slots)].sort().values
        block_ids = len(self.cache) - 1 - from_the_end
        self.slots[:] = block_ids * self.shape.block_size + torch.randint(self.shape.block_size, block_ids.shape)
        self.slots[-1] = -1

    def launch(self) -> None:
        key, value = self.source.tensor_split([self.shape.size], -1)
        k_scale, v_scale = self.cache_scales
        if self.shape.is_mla:
            mla.write(self.cache[:, 0], key[:, 0], value[:, 0], self.slots, k_scale)
        else:
            write(self.cache, key, value, self.slots, k_scale, v_scale)

    def check(self) -> None:
        expected = torch.full(self.cache.shape, NAN_CODE, dtype=torch.uint8)
        key, value = self.source[:-1].cpu().tensor_split([self.shape.size], -1)
        k_scale, v_scale = self.cache_scales.tolist()
        gqa_reference.write(expected.view(FP8), key, value, self.slots, k_scale, v_scale)
        assert torch.equal(self.cache.cpu(), expected)
