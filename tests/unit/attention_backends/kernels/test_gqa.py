import random

import pytest
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu, reference

from rig.tolerances import assert_close

FP8 = torch.float8_e4m3fn
FORMATS = [(torch.bfloat16, FP8), (torch.bfloat16, torch.bfloat16), (torch.float16, FP8)]


def nan_cache(blocks, heads, block_size, size, dtype, token_major):
    """In either of vLLM's block layouts, with another layer's blocks in between."""
    shape = (block_size, heads) if token_major else (heads, block_size)
    cache = torch.full((blocks, 2, *shape, 2 * size), torch.nan).to(dtype)[:, 1]
    return cache.transpose(1, 2) if token_major else cache


@pytest.mark.parametrize(("dtype", "cache_dtype"), FORMATS)
@pytest.mark.parametrize("seed", range(12))
def test_write_and_attend_match_the_reference(seed, dtype, cache_dtype):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    heads, group, size, block_size = (
        rng.randint(1, 3),
        rng.randint(1, 4),
        rng.choice((8, 64, 80, 128)),
        rng.choice((5, 16)),
    )
    lengths = [rng.randint(1, 110) for _ in range(3)]
    fed = [min(rng.choice((1, 4, 40, 110)), length) for length in lengths]
    table = torch.randperm(66).int().view(3, 22)
    caches = [nan_cache(66, heads, block_size, size, cache_dtype, seed % 2) for _ in range(2)]
    scales = (0.3, 2.0) if cache_dtype == FP8 else (1.0, 1.0)

    slots = [table[r, p // block_size] * block_size + p % block_size for r in range(3) for p in range(lengths[r])]
    slots = torch.tensor([-1, *slots])
    key, value = torch.randn(len(slots), heads, 2 * size).to(dtype).chunk(2, -1)
    for kernels, cache in zip((cpu, reference), caches, strict=True):
        kernels.write(cache, key, value, slots, *scales)
    torch.testing.assert_close(caches[0].float(), caches[1].float(), rtol=0, atol=0, equal_nan=True)

    query = torch.randn(sum(fed), heads * group, size).to(dtype)
    batch = Batch(torch.tensor([0, *fed]).cumsum(0).int(), torch.tensor(lengths).int(), table)
    options = (3 * size**-0.5, *scales, rng.choice((0, 1, 7, 50)), rng.choice((0.0, 2.0)))
    outs = [torch.full_like(query, torch.nan) for _ in range(2)]
    for kernels, out in zip((cpu, reference), outs, strict=True):
        kernels.attend(query, caches[0], batch, out, *options)
    assert_close(*outs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_written_as_torch_rounds_it_but_never_as_nan(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 64)
    cache = torch.empty(len(values), 1, 1, 128, dtype=FP8)
    cpu.write(cache, values, values, torch.arange(len(values)), 1.0, 1.0)
    expected = values.float().nan_to_num(0.0).clamp(-448, 448).to(FP8).float()
    assert torch.equal(cache[:, 0, :, :64].float(), expected)


def test_every_fp8_value_is_read_exactly():
    codes = torch.arange(256).byte().view(FP8).float().nan_to_num(0.0)
    cache, out = torch.cat([torch.zeros(256), codes]).to(FP8).view(1, 1, 1, 512), torch.empty(1, 1, 256).bfloat16()
    batch = Batch(torch.tensor([0, 1]).int(), torch.tensor([1]).int(), torch.zeros(1, 1).int())
    cpu.attend(torch.ones_like(out), cache, batch, out, 1.0)
    assert torch.equal(out.flatten().float(), codes)
