"""MLA's CPU kernels."""

import pytest
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.indexer import cpu as indexer
from attention_backends.kernels.mla import cpu, reference

from rig.tolerances import assert_close

FP8, LATENT, ROPE, HEADS, BLOCK, SCALE = torch.float8_e4m3fn, 512, 64, 6, 16, 0.07
FED, LENGTHS = [1, 40, 3], [150, 90, 3]


def paged_batch():
    """Shuffled blocks, and the slots of each request's tokens."""
    table = torch.randperm(30).int().view(3, 10)
    slots = [table[i, torch.arange(n) // BLOCK].long() * BLOCK + torch.arange(n) % BLOCK for i, n in enumerate(LENGTHS)]
    return Batch(torch.tensor([0, *FED]).cumsum(0).int(), torch.tensor(LENGTHS).int(), table), slots


def filled(rows, slots, dtype, k_scale=1.0):
    """Other layers' blocks lie in between, and slots that nobody wrote hold NaN."""
    cache = torch.full((30, 2, BLOCK, LATENT + ROPE), torch.nan).to(dtype)[:, 1]
    cpu.write(cache, rows[:, :LATENT], rows[:, LATENT:], torch.cat(slots), k_scale)
    return cache


def exact(query, cache, batch, k_scale=1.0):
    out, lse = torch.empty(len(query), HEADS, LATENT, dtype=torch.float64), torch.empty(len(query), HEADS)
    reference.attend(query[..., :LATENT], query[..., LATENT:], cache, batch, out, lse, SCALE, k_scale)
    return out


@pytest.mark.parametrize(("dtype", "k_scale"), [(FP8, 0.25), (torch.bfloat16, 1.0)])
def test_attention_matches_the_reference(dtype, k_scale):
    torch.manual_seed(0)
    (batch, slots), query = paged_batch(), torch.randn(sum(FED), HEADS, LATENT + ROPE).bfloat16()
    cache = filled(torch.randn(sum(LENGTHS), LATENT + ROPE).bfloat16(), slots, dtype, k_scale)
    cpu.attend(query, cache, batch, out := query.new_empty(sum(FED), HEADS, LATENT), SCALE, k_scale)
    assert_close(out, exact(query, cache, batch, k_scale).bfloat16())


@pytest.mark.parametrize("kind", ["outliers", "very small"])
def test_error_is_no_worse_than_stock_fp8s(kind):
    """Stock rounds the cache as torch does, at best saturating, and on Hopper the query too."""
    torch.manual_seed(0)
    (batch, slots), rows = paged_batch(), torch.randn(sum(LENGTHS), LATENT + ROPE)
    query = torch.randn(sum(FED), HEADS, LATENT + ROPE)
    if kind == "outliers":
        rows[:, :4] *= 200  # Some pass 448.
        query[..., :4] /= 50
    else:
        rows, query = rows * 3e-3, query * 100  # Mostly subnormal.
    rows, query = rows.bfloat16(), query.bfloat16()
    truth, stock_cache = exact(query, filled(rows, slots, torch.bfloat16), batch), filled(rows, slots, torch.bfloat16)
    stock_cache = stock_cache.clamp(-448, 448).to(FP8)
    cpu.attend(query, filled(rows, slots, FP8), batch, out := torch.empty(sum(FED), HEADS, LATENT), SCALE, 1.0)
    ours, cache_alone, with_query = (
        float((found - truth).norm() / truth.norm())
        for found in (
            out,
            exact(query, stock_cache, batch),
            exact(query.clamp(-448, 448).to(FP8).float(), stock_cache, batch),
        )
    )
    print(f"{kind}: snug {ours:.4f}; stock {cache_alone:.4f}, or {with_query:.4f} with the query in FP8")
    assert ours <= cache_alone * 1.0001
    assert ours <= with_query


def test_sparse_attention_sees_only_the_indexers_best_positions():
    torch.manual_seed(0)
    (batch, slots), most, tokens = paged_batch(), 20, sum(FED)
    rows, keys = torch.randn(sum(LENGTHS), LATENT + ROPE), torch.randn(sum(LENGTHS), 128).to(FP8).float()
    keys *= 2.0 ** torch.randint(-3, 4, (len(keys), 1))  # Which the cache holds exactly.
    query, index_query, weights = (
        torch.randn(tokens, HEADS, LATENT + ROPE),
        torch.randn(tokens, 16, 128),
        torch.randn(tokens, 16),
    )
    index_cache, chosen = torch.full((30, 2, BLOCK, 132), 255, dtype=torch.uint8)[:, 1], torch.empty(tokens, most).int()
    indexer.write(index_cache, keys, torch.cat(slots))
    indexer.choose(index_query, weights, index_cache, batch, chosen)
    out = torch.empty(tokens, HEADS, LATENT)
    cpu.attend_sparse(query, filled(rows, slots, torch.float32), batch, chosen, out, SCALE, 1.0)

    firsts = [sum(LENGTHS[:request]) for request in range(len(FED))]
    spans = [
        (first, first + end + 1)
        for first, n, new in zip(firsts, LENGTHS, FED, strict=True)
        for end in range(n - new, n)
    ]
    for token, (first, end) in enumerate(spans):
        scores = weights[token].double() @ (index_query[token].double() @ keys[first:end].double().T).relu()
        best = scores.argsort(descending=True)[:most]
        assert sorted(chosen[token].tolist()) == [-1] * (most - len(best)) + sorted(best.tolist())
        seen = rows[first:end][best].double()
        assert_close(out[token], ((query[token].double() @ seen.T * SCALE).softmax(-1) @ seen[:, :LATENT]).float())
