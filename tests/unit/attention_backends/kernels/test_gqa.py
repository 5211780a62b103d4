"""GQA's CPU kernels."""

import random

import pytest
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu, reference
from engine_ext.tuning.cases.tolerances import assert_close

FP8 = torch.float8_e4m3fn
FORMATS = [(torch.bfloat16, FP8), (torch.bfloat16, torch.bfloat16), (torch.float16, FP8)]


def nan_cache(num_blocks, kv_heads, block_size, size, dtype, token_major):
    """In either of vLLM's block layouts, with another layer's blocks in between."""
    shape = (block_size, kv_heads) if token_major else (kv_heads, block_size)
    cache = torch.full((num_blocks, 2, *shape, 2 * size), torch.nan).to(dtype)[:, 1]
    return cache.transpose(1, 2) if token_major else cache


@pytest.mark.parametrize(("dtype", "cache_dtype"), FORMATS)
@pytest.mark.parametrize("seed", range(12))
def test_write_and_attend_match_the_reference(seed, dtype, cache_dtype):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 3)
    group = rng.randint(1, 4)
    size = rng.choice((8, 64, 80, 128))
    block_size = rng.choice((5, 16))
    seq_lens = [rng.randint(1, 110) for _ in range(3)]
    query_lens = [min(rng.choice((1, 4, 40, 110)), seq_len) for seq_len in seq_lens]
    table = torch.randperm(66).int().view(3, 22)
    k_scale, v_scale = (0.3, 2.0) if cache_dtype == FP8 else (1.0, 1.0)

    slots = [-1]  # One token of padding.
    for block_ids, seq_len in zip(table, seq_lens, strict=True):
        slots += [block_ids[position // block_size] * block_size + position % block_size for position in range(seq_len)]
    key, value = torch.randn(len(slots), kv_heads, 2 * size).to(dtype).chunk(2, -1)
    cache = nan_cache(66, kv_heads, block_size, size, cache_dtype, token_major=seed % 2)
    expected_cache = nan_cache(66, kv_heads, block_size, size, cache_dtype, token_major=seed % 2)
    cpu.write(cache, key, value, torch.tensor(slots), k_scale, v_scale)
    reference.write(expected_cache, key, value, torch.tensor(slots), k_scale, v_scale)
    torch.testing.assert_close(cache.float(), expected_cache.float(), rtol=0, atol=0, equal_nan=True)

    query = torch.randn(sum(query_lens), kv_heads * group, size).to(dtype)
    batch = Batch(torch.tensor([0, *query_lens]).cumsum(0).int(), torch.tensor(seq_lens).int(), table)
    options = {
        "scale": 3 * size**-0.5,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "window": rng.choice((0, 1, 7, 50)),
        "soft_cap": rng.choice((0.0, 2.0)),
        "sinks": rng.choice((None, 4 * torch.randn(kv_heads * group).to(dtype))),
    }
    out = torch.full_like(query, torch.nan)
    expected = torch.full_like(query, torch.nan)
    cpu.attend(query, cache, batch, out, **options)
    reference.attend(query, cache, batch, expected, **options)
    assert_close(out, expected)


@pytest.mark.parametrize("group", [1, 2, 3, 7])
def test_decode_is_right_wherever_its_context_ends(group):
    """The lengths go past two spans, and the slots past each request's end hold NaN."""
    torch.manual_seed(group)
    seq_lens = torch.arange(1, 136).int()
    cache = torch.randn(len(seq_lens), 1, 144, 128)
    cache[:, 0][torch.arange(144) >= seq_lens[:, None]] = torch.nan
    cache = cache.to(FP8).view(-1, 1, 16, 128)
    table = torch.arange(len(cache)).int().view(len(seq_lens), -1)
    batch = Batch(torch.arange(len(seq_lens) + 1).int(), seq_lens, table)
    query = torch.randn(len(seq_lens), group, 64).bfloat16()
    out = torch.full_like(query, torch.nan)
    expected = torch.full_like(query, torch.nan)
    cpu.attend(query, cache, batch, out, 0.3)
    reference.attend(query, cache, batch, expected, 0.3)
    assert_close(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_written_as_torch_rounds_it_but_never_as_nan(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 64)
    cache = torch.empty(len(values), 1, 1, 128, dtype=FP8)
    cpu.write(cache, values, values, torch.arange(len(values)), 1.0, 1.0)
    expected = values.float().nan_to_num(0.0).clamp(-448, 448).to(FP8).float()
    assert torch.equal(cache[:, 0, :, :64].float(), expected)


def test_every_fp8_value_is_read_exactly():
    codes = torch.arange(256).byte().view(FP8).float().nan_to_num(0.0)
    # With one position in the cache, the output is that position's value.
    cache = torch.cat([torch.zeros(256), codes]).to(FP8).view(1, 1, 1, 512)
    out = torch.empty(1, 1, 256).bfloat16()
    batch = Batch(torch.tensor([0, 1]).int(), torch.tensor([1]).int(), torch.zeros(1, 1).int())
    cpu.attend(torch.ones_like(out), cache, batch, out, 1.0)
    assert torch.equal(out.flatten().float(), codes)
