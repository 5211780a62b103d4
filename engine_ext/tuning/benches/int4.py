"""Full-size work for attention over the 4-bit cache, by which its tiles are tuned and it is timed beside FP8."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.int4.layout import FIRST_SLOTS, RECENT_TOKENS, codes_and_scales, first_rows
from attention_backends.kernels.triton_attention.launch import Tile
from engine_ext.tuning.benches.attention import EDGE_CONTEXT, EDGE_QUERY_LENS, TILE_RANGES, AttentionBench, shuffled
from engine_ext.tuning.benches.bench import COPY, TOLERANCE, Launch, Work, measure, relative_error, varied
from engine_ext.tuning.cases.attention import AttentionShape
from engine_ext.tuning.cases.int4 import Int4Case, blocks_for, empty_caches, int4_case
from engine_ext.tuning.plan import Plan
from engine_ext.tuning.timing import copies_past_l2
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

FP8 = "snug FP8"  # The name of the peer, and so of its target.

_RECENT_SHARE = 16  # One block in so many is a recent one.
_FIRST_SHARE = 16  # Likewise, a request's first.
_SCALE = 0.25  # With it, random codes stand for numbers of about 1.


class Int4Bench(AttentionBench):
    """Its cache has random codes, and some blocks of the two kinds that have FP16 rows."""

    def __init__(self, plan: Plan, shape: Any) -> None:
        self.plan = plan
        self.shape = shape
        self.token_bytes = shape.kv_heads * shape.row.slot_bytes
        num_blocks = max(plan.cache_bytes // 2 // (shape.block_size * self.token_bytes), _RECENT_SHARE * 2)
        self.caches = empty_caches(shape, num_blocks, "cuda", num_layers=1)
        self.caches.packed.random_(0, 256)
        codes, scales = codes_and_scales(self.caches.packed)
        codes[..., shape.row.nibble_bytes :] &= 0xBF  # The rotary part is then under 2, and not NaN.
        scales.fill_(_SCALE)
        num_recent = num_blocks // _RECENT_SHARE
        num_first = num_blocks // _FIRST_SHARE
        self._recent_ids, self._first_ids, self._packed_ids = torch.arange(num_blocks, device="cuda").tensor_split(
            [num_recent, num_recent + num_first]
        )
        self.caches.recent[:num_recent].normal_()
        first_rows(self.caches.packed, shape.row)[num_recent : num_recent + num_first].normal_()

    def _work(self, batch: int, context: int, query_len: int = 1) -> Work:
        context = max(context, RECENT_TOKENS + 2 * FIRST_SLOTS)  # A rehearsal's would have no packed token.
        recent_bytes = RECENT_TOKENS * self.shape.kv_heads * self.shape.row.size * torch.float16.itemsize
        nbytes = batch * ((context - RECENT_TOKENS) * self.token_bytes + recent_bytes)
        num_cases = copies_past_l2(nbytes)
        width, recent_width = blocks_for(self.shape, context)
        tables = shuffled(self._packed_ids, num_cases, batch, width)
        tables[..., 0] = shuffled(self._first_ids, num_cases, batch)
        cases = []
        for table in tables:
            case = Int4Case(self.shape, self.caches, [query_len] * batch, context, tiers=None)
            case.fill_batch(case.query_lens, [context] * batch, table, shuffled(self._recent_ids, batch, recent_width))
            case.scale = 2 * self.shape.row.head_size**-0.5
            cases.append(case)

        targets = {}
        if query_len == 1 and context >= 8192:
            targets = {FP8: 1.5}
            if batch >= 8:
                targets[COPY] = 0.75
        return Work({"batch": batch, "context": context, "new tokens": query_len}, cases, nbytes, targets)

    def work(self) -> Iterator[Work]:
        for context, batch in itertools.product(self.plan.contexts, self.plan.batches):
            yield self._work(batch, context)
        yield self._prefill()

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """As for FP8, but MLA's prefill is snug's too."""
        for limit, works in super().samples():
            yield limit, [*works, self._prefill()] if self.shape.is_mla and limit == math.inf else works

    def neighbours(self, tile: Tile) -> list[Tile]:
        return varied(tile, **TILE_RANGES | {"positions": (32, 64)})  # A step lies within one block.

    def edge_cases(self, tile: Tile) -> Iterator[Any]:
        yield int4_case(self.shape, EDGE_QUERY_LENS, EDGE_CONTEXT, Tiers.only(tile), "cuda")

    def launcher(self, case: Any, tiers: Tiers[Tile]) -> Launch:
        def launch() -> torch.Tensor:
            case.tiers = tiers
            case.max_decode_len = case.query_lens[0]
            case.attend()
            return case.out

        return launch

    def error(self, case: Any, out: torch.Tensor) -> float:
        """The error of the last token, or NaN if any token has NaN."""
        if out.isnan().any():
            return math.nan
        starts = torch.tensor([len(out) - 1] * len(case.query_lens) + [len(out)])
        return relative_error(out[-1], case.expected(Batch(starts, *case.batch[1:]))[-1])

    @functools.cached_property
    def _fp8_bench(self) -> AttentionBench:
        shape = self.shape
        return AttentionBench(self.plan, AttentionShape(shape.heads, shape.kv_heads, shape.row.head_size))

    def time_in_fp8(self, work: Work, gpu: Gpu) -> float:
        """The microseconds that snug's FP8 kernel takes for work of this size."""
        bench = self._fp8_bench
        launcher = functools.partial(bench.launcher, tiers=bench.tiers(gpu))
        return measure(bench, bench._work(*work.label.values()), launcher, TOLERANCE)
