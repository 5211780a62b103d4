"""The 4-bit cache's format, and its CPU kernels."""

import random

import pytest
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import to_fp8
from attention_backends.kernels.int4 import cpu
from attention_backends.kernels.int4.layout import FIRST_TOKENS, RECENT_TOKENS, RowShape
from engine_ext.tuning.cases.int4 import NAN_BYTE, Int4Shape, blocks_for, empty_caches, int4_case
from engine_ext.tuning.cases.tolerances import assert_close

from rig.kernels.int4_cases import slots_of
from rig.kernels.kernel_cases import verify

GQA = Int4Shape(4, 2, RowShape(64))
MLA = Int4Shape(8)


@pytest.mark.parametrize("seed", range(24))
def test_writes_and_attention_match_the_reference(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    row = rng.choice((RowShape(64), RowShape(64), RowShape(128), RowShape(512, 64), RowShape(64, 16)))
    kv_heads = 1 if row.rope_size else rng.randint(1, 3)
    shape = Int4Shape(kv_heads * rng.randint(1, 5), kv_heads, row, rng.choice((64, 128)))
    query_lens = [rng.choice((1, 1, 3, 40, 90)) for _ in range(3)]
    verify(str(shape), int4_case(shape, query_lens, 300, None, "cpu"))


def attend_in_steps(shape, query, rows, step_size):
    """One request from its start, with float32 output. Blocks that leave the window become NaN."""
    row = shape.row
    num_blocks, num_recent_blocks = blocks_for(shape, len(rows))
    caches = empty_caches(shape, num_blocks + num_recent_blocks, "cpu")
    caches.packed.fill_(NAN_BYTE)
    table, recent_table = torch.arange(len(caches.packed)).int()[None].split([num_blocks, num_recent_blocks], 1)
    recent_size = caches.recent.shape[2]
    out = torch.empty(*query.shape[:2], row.head_size)
    for positions in torch.arange(len(rows)).split(step_size):
        step = slice(int(positions[0]), int(positions[-1]) + 1)
        caches.recent[recent_table[0, : max(step.start + 1 - RECENT_TOKENS, 0) // recent_size]] = torch.nan
        batch = Batch(torch.tensor([0, len(positions)]).int(), torch.tensor([step.stop]).int(), table)
        recent_slots = slots_of(recent_table[0], positions, recent_size)
        cpu.write_recent(caches, *rows[step].tensor_split([row.head_size], -1), recent_slots)
        cpu.pack(caches, batch._replace(block_table=recent_table), slots_of(table[0], positions, shape.block_size))
        plain, rope = query[step].tensor_split([row.head_size], -1)
        cpu.attend(plain, rope if shape.is_mla else None, caches, batch, recent_table, out[step], row.head_size**-0.5)
    return out


def exact_attention(shape, query, rows):
    """In float64, with nothing of snug's."""
    size = shape.row.head_size
    keys, values = (rows, rows[..., :size]) if shape.is_mla else rows.chunk(2, -1)
    heads_first = [tensor.double().transpose(0, 1) for tensor in (query, keys, values)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=True, scale=size**-0.5, enable_gqa=True).transpose(0, 1)


def random_request(shape, length):
    torch.manual_seed(0)
    query = torch.randn(length, shape.heads, shape.row.head_size + shape.row.rope_size)
    return query.bfloat16(), torch.randn(length, shape.kv_heads, shape.row.size).bfloat16()


def relative_error(found, truth):
    return float((found - truth).norm() / truth.norm())


@pytest.mark.parametrize("shape", [GQA, MLA], ids=["gqa", "mla"])
def test_prefill_chunks_and_decode_give_one_result(shape):
    query, rows = random_request(shape, 200)
    whole = attend_in_steps(shape, query, rows, 200)
    for step_size in (1, 3, 50):
        assert_close(attend_in_steps(shape, query, rows, step_size), whole)


@pytest.mark.parametrize("shape", [GQA, MLA], ids=["gqa", "mla"])
def test_only_the_tokens_between_the_first_and_the_recent_are_rounded_to_4_bits(shape):
    query, rows = random_request(shape, 200)
    out, truth = attend_in_steps(shape, query, rows, 7), exact_attention(shape, query, rows)
    errors = torch.tensor([relative_error(*pair) for pair in zip(out, truth, strict=True)])
    unrounded, rounded = errors.tensor_split([FIRST_TOKENS + RECENT_TOKENS])
    assert unrounded.max() < 1e-3 < rounded.min()
    assert rounded.mean() < 0.12  # Four bits leave a tenth of a normal number, in the key and in the value.


def test_zeros_huge_numbers_and_nan_leave_the_output_finite():
    query, rows = random_request(GQA, 120)
    rows[10], rows[11], rows[12, :, 70], rows[13], rows[14, :, 3] = 0, 1e30, torch.nan, 1e-30, -torch.inf
    assert attend_in_steps(GQA, query, rows, 1).isfinite().all()
    assert attend_in_steps(GQA, query, rows, 120).isfinite().all()


@pytest.mark.parametrize(("outlier", "allowed"), [(1, 0.09), (5, 0.09), (20, 0.125)])
def test_mla_on_latents_with_outliers(outlier, allowed):
    """Four channels are larger, and the query's as much smaller. Every position is as likely to be attended to."""
    query, rows = random_request(MLA, 1024)
    rows[..., :4] *= outlier
    query[..., :4] /= outlier
    truth = exact_attention(MLA, query, rows)
    ours = relative_error(attend_in_steps(MLA, query, rows, 256), truth)
    fp8 = relative_error(exact_attention(MLA, query, to_fp8(rows.float())), truth)
    print(f"outliers of {outlier}: 4 bits {ours:.4f}; FP8 {fp8:.4f}")
    assert ours < allowed
