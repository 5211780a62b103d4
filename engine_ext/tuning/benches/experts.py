"""Full-size work for the experts' Triton kernels, as a `Bench`."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch

from engine_ext.tuning.benches.bench import BF16, COPY, Work, relative_error, varied
from engine_ext.tuning.cases.experts import ExpertsCase, Weights
from engine_ext.tuning.plan import Plan
from engine_ext.tuning.timing import copies_past_l2
from quant_methods.kernels.experts import cuda, reference
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

# The values that tuning may give each field of a tile, and a tiling's block.
_TILE_RANGES = {"panels": (1, 2, 4, 8, 16), "depth": (128, 256, 512), "warps": (2, 4, 8), "stages": (2, 3, 4, 5, 6)}
_BLOCKS = (16, 32, 64, 128)

_MAX_UNSORTED_LOAD = 4  # Past so many assignments to an expert, reading its weights for each is not worth timing.
_CHECKED_TOKENS = 2  # The float64 reference is slow at full size.


def _targets(num_tokens: int) -> dict[str, float]:
    """The targets that docs/kernels.md gives for a batch of this size."""
    targets = {}
    if num_tokens <= 64:
        targets["Humming"] = 1.1
        targets[BF16] = 3.0
    if 8 <= num_tokens <= 64:
        targets[COPY] = 0.8
    if num_tokens == 4096:
        targets["Humming"] = 1.0
    return targets


class ExpertsBench:
    def __init__(self, plan: Plan, shape: Any) -> None:
        self.plan = plan
        self.shape = shape
        # Two layers run in turn, so that neither stays in L2.
        self.layers = [Weights(shape, torch.bfloat16, "cuda") for _ in range(2)]
        self.expert_bytes = sum(panels.packed[0].nbytes + panels.scales[0].nbytes for panels in self.layers[0].panels)

    def tiers(self, gpu: Gpu) -> Tiers[cuda.Tiling]:
        return cuda.tilings(gpu, self.shape.name)

    def _load(self, num_tokens: float) -> float:
        """The mean number of assignments to an expert."""
        return num_tokens * self.shape.topk / self.shape.experts

    def _work(self, num_tokens: int) -> Work:
        most_experts_read = min(num_tokens * self.shape.topk, self.shape.experts)
        cases = []
        for _ in range(copies_past_l2(most_experts_read * self.expert_bytes)):
            cases += [ExpertsCase(weights, num_tokens, tiling=None) for weights in self.layers]
        for case in cases:
            case.fill()
        mean_experts_read = sum(len(case.topk_ids.unique()) for case in cases) / len(cases)
        return Work({"tokens": num_tokens}, cases, mean_experts_read * self.expert_bytes, _targets(num_tokens))

    def work(self) -> Iterator[Work]:
        return map(self._work, self.plan.batches)

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """A tier for each batch size. It ends at the geometric mean of that size and the next."""
        largest = self.plan.batches[-1]
        batch_sizes = sorted({*self.plan.batches, max(largest // 4, 1)})
        for num_tokens, next_size in pairwise([*batch_sizes, math.inf]):
            limit = round(self._load(math.sqrt(num_tokens * next_size)), 3)
            yield limit, [self._work(int(num_tokens))]

    def allows(self, tile: cuda.Tiling, limit: float) -> bool:
        return tile.block > 1 or limit <= _MAX_UNSORTED_LOAD

    def neighbours(self, tile: cuda.Tiling) -> list[cuda.Tiling]:
        tilings = varied(tile, block=_BLOCKS) if tile.block > 1 else []
        tilings += [tile._replace(gate_up=gate_up) for gate_up in varied(tile.gate_up, **_TILE_RANGES)]
        tilings += [tile._replace(down=down) for down in varied(tile.down, **_TILE_RANGES)]
        return tilings

    def edge_cases(self, tile: cuda.Tiling) -> Iterator[Any]:
        yield ExpertsCase(self.layers[0], tokens=3, tiling=tile, padding=1)

    def launcher(self, case: Any, tiers: Tiers[cuda.Tiling]) -> Callable[[], torch.Tensor]:
        def launch() -> torch.Tensor:
            case.tiling = tiers.at(self._load(len(case.x)))
            case.launch()
            return case.out

        return launch

    def error(self, case: Any, out: torch.Tensor) -> float:
        """The relative error of the last few tokens, or NaN if any token has NaN."""
        if out.isnan().any():
            return math.nan
        checked = slice(-_CHECKED_TOKENS, None)
        w13, w2 = case.weights.int4
        inputs = (case.x[checked], case.topk_weights[checked], case.topk_ids[checked])
        expected = reference.experts(*inputs, w13, w2, activation=self.shape.activation, biases=case.weights.biases)
        return relative_error(out[checked], expected)
