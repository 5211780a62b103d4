"""The sampler's operations. `rows` gives each row of logits its request's row in the option tables."""

import numpy as np
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from engine_ext.cpu.operations.register import operation


@operation
def gumbel_sample_cpu(
    logits: torch.Tensor,
    rows: np.ndarray,
    temperatures: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> torch.Tensor:
    """The noise depends on the seed and the position alone, so a seeded request repeats in any batch."""
    scores = logits.float().numpy()
    sampled = scores.argmax(-1)
    for i in np.flatnonzero(temperatures[rows]):
        key = np.array([seeds[rows[i]], positions[i]]).view(np.uint64)
        waits = np.random.Generator(np.random.Philox(key=key)).standard_exponential(scores.shape[1])
        sampled[i] = (scores[i] / (temperatures[rows[i]] if apply_temperature else 1) - np.log(waits)).argmax()
    return torch.from_numpy(sampled)


@operation
def apply_logit_bias_cpu(
    logits: np.ndarray,
    rows: np.ndarray,
    positions: np.ndarray,
    num_allowed: np.ndarray,
    allowed_ids: np.ndarray,
    num_biases: np.ndarray,
    bias_ids: np.ndarray,
    biases: np.ndarray,
    min_lens: np.ndarray,
    num_stops: np.ndarray,
    may_restore: np.ndarray,
    stop_ids: np.ndarray,
    restoring: bool,
) -> None:
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if num_allowed[row]:
            banned = np.ones(len(scores), bool)
            banned[allowed_ids[row, : num_allowed[row]]] = False
            scores[banned] = -np.inf
        scores[bias_ids[row, : num_biases[row]]] += biases[row, : num_biases[row]]
        if position + 1 < min_lens[row]:
            stops = stop_ids[row, : num_stops[row]]
            before, scores[stops] = scores[stops], -np.inf
            if restoring and may_restore[row] and scores.max() == -np.inf:  # A grammar has left nothing but to stop.
                scores[stops] = np.where(np.isfinite(before), before, -np.inf)


@operation
def cpu_topk_topp_exact(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> None:
    """Masks the logits in place. vLLM calls this on x86-64, and the next three on Arm."""
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True))


@operation
def cpu_topk_sampling(logits: torch.Tensor, k: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, k, None)


@operation
def cpu_topp_sampling(logits: torch.Tensor, p: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, None, p)


@operation
def cpu_topk_topp_sampling(logits: torch.Tensor, k: torch.Tensor, p: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, k, p)
