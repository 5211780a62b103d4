"""Full-size work for attention, by which its tiles are tuned and it is timed beside its peers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.triton_attention.launch import Tile
from engine_ext.tuning.benches.bench import BF16, COPY, Work, relative_error, varied
from engine_ext.tuning.cases.attention import FP8, AttentionCase, WriteCase, empty_cache
from engine_ext.tuning.plan import Plan
from engine_ext.tuning.timing import copies_past_l2
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

_SMALL_BATCH = 8
EDGE_QUERY_LENS = [3, 1, 0, 1]  # The third request only pads the batch.
EDGE_CONTEXT = 200

# The values that tuning may try for each field of a tile.
TILE_RANGES = {
    "rows": (8, 16, 32, 64, 128),
    "positions": (32, 64, 128),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5),
    "resident": (1, 2, 3, 4, 6, 8),
}


def shuffled(block_ids: torch.Tensor, *shape: int) -> torch.Tensor:
    """If there are too few to fill the shape, this goes through them again in another order."""
    count = math.prod(shape)
    passes = [torch.randperm(len(block_ids), device="cuda") for _ in range(0, count, len(block_ids))]
    return block_ids[torch.cat(passes)[:count]].view(shape)


class AttentionBench:
    """A `Bench` for one shape of attention. All its work reads one large cache of random codes."""

    def __init__(self, plan: Plan, shape: Any) -> None:
        self.plan = plan
        self.shape = shape
        self.token_bytes = shape.kv_heads * shape.row
        num_blocks = plan.cache_bytes // (shape.block_size * self.token_bytes)
        self.cache = empty_cache(shape, num_blocks, "cuda", token_major=True, num_layers=1)
        for part in self.cache.chunk(16):
            part.view(FP8).copy_(torch.randn(part.shape, device="cuda"))

    @functools.cached_property
    def bf16_cache(self) -> torch.Tensor:
        return self.cache.view(FP8).bfloat16()

    def tiers(self, gpu: Gpu) -> Tiers[Tile]:
        return self.shape.tiles(gpu)

    def _work(self, batch: int, context: int, query_len: int = 1) -> Work:
        nbytes = batch * context * self.token_bytes
        num_cases = copies_past_l2(nbytes)
        blocks_per_case = batch * (context // self.shape.block_size)
        cases = []
        for block_ids in shuffled(torch.arange(len(self.cache), device="cuda"), num_cases, blocks_per_case):
            case = AttentionCase(self.shape, self.cache, [query_len] * batch, context, tiers=None)
            case.fill_batch(case.query_lens, [context] * batch, block_ids)
            case.cache_scales.fill_(1)
            case.scale = 2 * self.shape.size**-0.5
            cases.append(case)

        targets = {}
        if query_len == 1 and context >= 8192:
            targets = {"Triton FP8": 1.2, BF16: 1.7}
            if batch >= 8:
                targets[COPY] = 0.85
        return Work({"batch": batch, "context": context, "new tokens": query_len}, cases, nbytes, targets)

    def _prefill(self) -> Work:
        _, context = self.plan.typical
        return self._work(1, context, query_len=self.plan.batches[-1])

    def work(self) -> Iterator[Work]:
        for context, batch in itertools.product(self.plan.contexts, self.plan.batches):
            yield self._work(batch, context)
        if not self.shape.is_mla:
            yield self._prefill()

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """The tiers are decode, decode with one draft and with three, and prefill. MLA's prefill is not snug's."""
        batch, context = self.plan.typical
        group = self.shape.group
        small_batch = self._work(min(_SMALL_BATCH, batch), context)
        long_context = self._work(1, self.plan.contexts[-1])
        yield group, [self._work(batch, context), small_batch, long_context]
        yield 2 * group, [self._work(batch, context, query_len=2)]
        if self.shape.is_mla:
            yield math.inf, [self._work(batch, context, query_len=4)]
        else:
            yield 4 * group, [self._work(batch, context, query_len=4)]
            yield math.inf, [self._prefill()]

    def allows(self, tile: Tile, limit: float) -> bool:
        return tile.rows <= max(2 * limit, 8)

    def neighbours(self, tile: Tile) -> list[Tile]:
        return varied(tile, **TILE_RANGES)

    def edge_cases(self, tile: Tile) -> Iterator[Any]:
        shape = self.shape
        cache = empty_cache(shape, len(EDGE_QUERY_LENS) * math.ceil(EDGE_CONTEXT / shape.block_size), "cuda")
        yield AttentionCase(shape, cache, EDGE_QUERY_LENS, EDGE_CONTEXT, Tiers.only(tile), padding=2)
        yield WriteCase(shape, cache, 5, torch.bfloat16)

    def launcher(self, case: Any, tiers: Tiers[Tile]) -> Callable[[], torch.Tensor]:
        def launch() -> torch.Tensor:
            case.tiers = tiers
            case.max_decode_len = case.query_lens[0]
            case.launch()
            return case.out

        return launch

    def error(self, case: Any, out: torch.Tensor) -> float:
        """The error of the last token, or NaN if any token has NaN."""
        if out.isnan().any():
            return math.nan
        last_token = Batch(
            query_start_loc=torch.tensor([len(out) - 1, len(out)]),
            seq_lens=case.batch.seq_lens[-1:],
            block_table=case.batch.block_table[-1:],
        )
        expected, _ = case.expected(last_token)
        return relative_error(out[-1], expected[-1])
