"""Full-size work for attention."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.paged import Tile
from gpu_checks.bench import BF16, COPY, Work, relative_error, varied
from gpu_checks.plan import Plan
from gpu_checks.timing import copies_past_l2
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

from rig.kernels.attention_cases import FP8, AttentionCase, empty_cache

_RANGES = {
    "rows": (8, 16, 32, 64, 128),
    "positions": (32, 64, 128),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5),
    "resident": (1, 2, 3, 4, 6, 8),
}


class AttentionBench:
    def __init__(self, plan: Plan, shape: Any) -> None:
        self.plan, self.shape, self.token_bytes = plan, shape, shape.kv_heads * shape.row
        blocks = plan.pool_bytes // (shape.block_size * self.token_bytes)
        self.cache = empty_cache(shape, blocks, "cuda", token_major=True, apart=1)
        for part in self.cache.chunk(16):
            part.view(FP8).copy_(torch.randn(part.shape, device="cuda"))

    @functools.cached_property
    def bf16_cache(self) -> torch.Tensor:
        return self.cache.view(FP8).bfloat16()

    def tiers(self, gpu: Gpu) -> Tiers[Tile]:
        return self.shape.tiles(gpu)

    def _work(self, batch: int, context: int, fed: int = 1) -> Work:
        """Blocks are shuffled. A batch that is larger than the pool goes through it again, in another order."""
        nbytes, width = batch * context * self.token_bytes, context // self.shape.block_size
        cases = [
            AttentionCase(self.shape, self.cache, [fed] * batch, context, None) for _ in range(copies_past_l2(nbytes))
        ]
        count = len(cases) * batch * width
        blocks = torch.cat([torch.randperm(len(self.cache), device="cuda") for _ in range(0, count, len(self.cache))])
        for case, own in zip(cases, blocks[:count].chunk(len(cases)), strict=True):
            case.fill_batch(case.fed, [context] * batch, own)
            case.scales.fill_(1)
            case.scale = 2 * self.shape.size**-0.5
        targets = {}
        if fed == 1 and context >= 8192:
            targets = {"Triton FP8": 1.2, BF16: 1.7} | ({COPY: 0.85} if batch >= 8 else {})
        return Work({"batch": batch, "context": context, "new tokens": fed}, cases, nbytes, targets)

    def _prefill(self) -> Work:
        return self._work(1, self.plan.typical[1], self.plan.batches[-1])

    def work(self) -> Iterator[Work]:
        for context, batch in itertools.product(self.plan.contexts, self.plan.batches):
            yield self._work(batch, context)
        if not self.shape.is_mla:
            yield self._prefill()

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """Decode, decode with one draft and with three, and prefill."""
        batch, context = self.plan.typical
        others = self._work(self.plan.batches[1], context), self._work(1, self.plan.contexts[-1])
        yield self.shape.group, [self._work(batch, context), *others]
        yield 2 * self.shape.group, [self._work(batch, context, 2)]
        yield math.inf if self.shape.is_mla else 4 * self.shape.group, [self._work(batch, context, 4)]
        if not self.shape.is_mla:
            yield math.inf, [self._prefill()]

    def allows(self, tile: Tile, limit: float) -> bool:
        return tile.rows <= max(2 * limit, 8)

    def neighbours(self, tile: Tile) -> list[Tile]:
        return varied(tile, **_RANGES)

    def launcher(self, case: Any, tiers: Tiers[Tile]) -> Callable[[], torch.Tensor]:
        def launch() -> torch.Tensor:
            case.tiers, case.decode_length = tiers, case.fed[0]
            case.launch()
            return case.out

        return launch

    def error(self, case: Any, out: torch.Tensor) -> float:
        """Of the last token, and NaN if any token has NaN."""
        last = Batch(torch.tensor([len(out) - 1, len(out)]), case.batch.seq_lens[-1:], case.batch.block_table[-1:])
        return math.nan if out.isnan().any() else relative_error(out[-1], case.expected(last)[0][-1])
