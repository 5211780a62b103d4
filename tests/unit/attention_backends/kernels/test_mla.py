"""MLA's CPU kernels."""

import pytest
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.indexer import cpu as indexer
from attention_backends.kernels.mla import cpu, reference
from engine_ext.tuning.cases.tolerances import assert_close

FP8 = torch.float8_e4m3fn
LATENT = 512
ROPE = 64
HEADS = 6
BLOCK_SIZE = 16
NUM_BLOCKS = 30
SCALE = 0.07
QUERY_LENS = [1, 40, 3]
SEQ_LENS = [150, 90, 3]
NUM_TOKENS = sum(QUERY_LENS)
NUM_POSITIONS = sum(SEQ_LENS)


def batch_and_slots():
    """A batch on shuffled blocks, and the slots of all its positions, one request after another."""
    table = torch.randperm(NUM_BLOCKS).int().view(len(SEQ_LENS), -1)
    slots = []
    for block_ids, seq_len in zip(table, SEQ_LENS, strict=True):
        positions = torch.arange(seq_len)
        slots.append(block_ids[positions // BLOCK_SIZE].long() * BLOCK_SIZE + positions % BLOCK_SIZE)
    batch = Batch(torch.tensor([0, *QUERY_LENS]).cumsum(0).int(), torch.tensor(SEQ_LENS).int(), table)
    return batch, torch.cat(slots)


def context_of_each_token():
    """As slices of all the batch's positions."""
    first = 0
    for query_len, seq_len in zip(QUERY_LENS, SEQ_LENS, strict=True):
        for position in range(seq_len - query_len, seq_len):
            yield slice(first, first + position + 1)
        first += seq_len


def cache_of(keys, slots, dtype, k_scale=1.0):
    """Another layer's blocks lie in between, and slots that nobody wrote hold NaN."""
    cache = torch.full((NUM_BLOCKS, 2, BLOCK_SIZE, LATENT + ROPE), torch.nan).to(dtype)[:, 1]
    cpu.write(cache, keys[:, :LATENT], keys[:, LATENT:], slots, k_scale)
    return cache


def exact(query, cache, batch, k_scale=1.0):
    out = torch.empty(len(query), HEADS, LATENT, dtype=torch.float64)
    lse = torch.empty(len(query), HEADS)
    reference.attend(query[..., :LATENT], query[..., LATENT:], cache, batch, out, lse, SCALE, k_scale)
    return out


def relative_error(found, truth):
    return float((found - truth).norm() / truth.norm())


@pytest.mark.parametrize(("dtype", "k_scale"), [(FP8, 0.25), (torch.bfloat16, 1.0)])
def test_attention_matches_the_reference(dtype, k_scale):
    torch.manual_seed(0)
    batch, slots = batch_and_slots()
    query = torch.randn(NUM_TOKENS, HEADS, LATENT + ROPE).bfloat16()
    cache = cache_of(torch.randn(NUM_POSITIONS, LATENT + ROPE).bfloat16(), slots, dtype, k_scale)
    out = query.new_empty(NUM_TOKENS, HEADS, LATENT)
    cpu.attend(query, cache, batch, out, SCALE, k_scale)
    assert_close(out, exact(query, cache, batch, k_scale).bfloat16())


@pytest.mark.parametrize("kind", ["outliers", "very small"])
def test_error_is_no_worse_than_stock_fp8s(kind):
    """Stock rounds the cache as torch does, at best saturating, and on Hopper the query too."""
    torch.manual_seed(0)
    batch, slots = batch_and_slots()
    keys = torch.randn(NUM_POSITIONS, LATENT + ROPE)
    query = torch.randn(NUM_TOKENS, HEADS, LATENT + ROPE)
    if kind == "outliers":
        keys[:, :4] *= 200  # Some pass 448.
        query[..., :4] /= 50
    else:
        keys *= 3e-3  # Most are then subnormal.
        query *= 100
    keys = keys.bfloat16()
    query = query.bfloat16()
    bf16_cache = cache_of(keys, slots, torch.bfloat16)
    truth = exact(query, bf16_cache, batch)

    out = torch.empty(NUM_TOKENS, HEADS, LATENT)
    cpu.attend(query, cache_of(keys, slots, FP8), batch, out, SCALE, 1.0)
    ours = relative_error(out, truth)
    stock_cache = bf16_cache.clamp(-448, 448).to(FP8)
    stock_query = query.clamp(-448, 448).to(FP8).float()
    cache_alone = relative_error(exact(query, stock_cache, batch), truth)
    with_query = relative_error(exact(stock_query, stock_cache, batch), truth)
    print(f"{kind}: snug {ours:.4f}; stock {cache_alone:.4f}, or {with_query:.4f} with the query in FP8")
    assert ours <= cache_alone * 1.0001
    assert ours <= with_query


def test_sparse_attention_sees_only_the_indexers_best_positions():
    torch.manual_seed(0)
    top_k = 20
    batch, slots = batch_and_slots()
    keys = torch.randn(NUM_POSITIONS, LATENT + ROPE)
    index_keys = torch.randn(NUM_POSITIONS, 128).to(FP8).float()
    index_keys *= 2.0 ** torch.randint(-3, 4, (NUM_POSITIONS, 1))  # The indexer's cache holds these exactly.
    query = torch.randn(NUM_TOKENS, HEADS, LATENT + ROPE)
    index_query = torch.randn(NUM_TOKENS, 16, 128)
    weights = torch.randn(NUM_TOKENS, 16)

    index_cache = torch.full((NUM_BLOCKS, 2, BLOCK_SIZE, 132), 255, dtype=torch.uint8)[:, 1]
    chosen = torch.empty(NUM_TOKENS, top_k).int()
    out = torch.empty(NUM_TOKENS, HEADS, LATENT)
    indexer.write(index_cache, index_keys, slots)
    indexer.choose(index_query, weights, index_cache, batch, chosen)
    cpu.attend_sparse(query, cache_of(keys, slots, torch.float32), batch, chosen, out, SCALE, 1.0)

    for token, context in enumerate(context_of_each_token()):
        scores = weights[token].double() @ (index_query[token].double() @ index_keys[context].double().T).relu()
        best = scores.argsort(descending=True)[:top_k]
        padding = [-1] * (top_k - len(best))
        assert sorted(chosen[token].tolist()) == padding + sorted(best.tolist())
        seen = keys[context][best].double()
        expected = (query[token].double() @ seen.T * SCALE).softmax(-1) @ seen[:, :LATENT]
        assert_close(out[token], expected.float())
