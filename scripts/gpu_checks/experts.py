"""Full-size work for the experts."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch

from gpu_checks.bench import BF16, COPY, Work, relative_error, varied
from gpu_checks.plan import Plan
from gpu_checks.timing import copies_past_l2
from quant_methods.kernels.experts import cuda, reference
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

from rig.kernels.expert_cases import ExpertsCase, Weights

_RANGES = {"panels": (1, 2, 4, 8, 16), "depth": (128, 256, 512), "warps": (2, 4, 8), "stages": (2, 3, 4, 5, 6)}
_CHECKED_TOKENS = 2


class ExpertsBench:
    def __init__(self, plan: Plan, shape: Any) -> None:
        self.plan, self.shape = plan, shape
        self.layers = [Weights(shape, torch.bfloat16, "cuda") for _ in range(2)]  # In turn, so neither stays in L2.
        self.expert_bytes = sum(tensor[0].nbytes for panels in self.layers[0].panels for tensor in panels)

    def tiers(self, gpu: Gpu) -> Tiers[cuda.Tiling]:
        return cuda.tilings(gpu, self.shape.name)

    def _load(self, tokens: float) -> float:
        return tokens * self.shape.topk / self.shape.experts

    def _work(self, tokens: int) -> Work:
        turns = copies_past_l2(min(tokens * self.shape.topk, self.shape.experts) * self.expert_bytes)
        cases = [ExpertsCase(weights, tokens, None) for _ in range(turns) for weights in self.layers]
        for case in cases:
            case.fill()
        used = sum(len(case.topk_ids.unique()) for case in cases) / len(cases)
        targets = {"Humming": 1.1, BF16: 3.0} if tokens <= 64 else {"Humming": 1.0} if tokens == 4096 else {}
        return Work(
            {"tokens": tokens}, cases, used * self.expert_bytes, targets | ({COPY: 0.8} if 8 <= tokens <= 64 else {})
        )

    def work(self) -> Iterator[Work]:
        return map(self._work, self.plan.batches)

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        *small, largest = self.plan.batches
        for tokens, following in pairwise([*sorted({*small, largest // 4, largest}), math.inf]):
            yield round(self._load(math.sqrt(tokens * following)), 3), [self._work(int(tokens))]

    def allows(self, tile: cuda.Tiling, limit: float) -> bool:
        return tile.block > 1 or limit <= 4

    def neighbours(self, tile: cuda.Tiling) -> list[cuda.Tiling]:
        tiles = varied(tile, block=(16, 32, 64, 128)) if tile.block > 1 else []
        for part in ("gate_up", "down"):
            tiles += [tile._replace(**{part: other}) for other in varied(getattr(tile, part), **_RANGES)]
        return tiles

    def launcher(self, case: Any, tiers: Tiers[cuda.Tiling]) -> Callable[[], torch.Tensor]:
        def launch() -> torch.Tensor:
            case.tiling = tiers.at(self._load(len(case.x)))
            case.launch()
            return case.out

        return launch

    def error(self, case: Any, out: torch.Tensor) -> float:
        """Of the last tokens, and NaN if any token has NaN."""
        x, weights, ids = (rows[-_CHECKED_TOKENS:] for rows in (case.x, case.topk_weights, case.topk_ids))
        expected = reference.experts(x, weights, ids, *case.weights.int4)
        return math.nan if out.isnan().any() else relative_error(out[-_CHECKED_TOKENS:], expected)
