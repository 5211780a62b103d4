"""The sampler's operations.

`logits` is [samples, vocabulary]. For each sample, `positions` gives its position, and `rows` gives its request's row
in the other arguments, which are tables of the requests' sampling parameters.
"""

import numpy as np
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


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
    """Returns argmax(logits / temperature + Gumbel noise) for each sample, or the plain argmax at temperature 0."""
    scores = logits.float().numpy()
    tokens = scores.argmax(-1)
    for sample in np.flatnonzero(temperatures[rows]):
        row = rows[sample]
        temperature = temperatures[row] if apply_temperature else 1
        # The noise depends on the seed and the position alone, so a seeded request repeats in any batch.
        key = np.array([seeds[row], positions[sample]]).view(np.uint64)
        generator = np.random.Generator(np.random.Philox(key=key))
        exponentials = generator.standard_exponential(scores.shape[1])  # Minus their logarithm is Gumbel noise.
        tokens[sample] = (scores[sample] / temperature - np.log(exponentials)).argmax()
    return torch.from_numpy(tokens)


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
    may_restore_stops: np.ndarray,
    stop_ids: np.ndarray,
    check_all_masked: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens` in place."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if num_allowed[row]:
            _mask_all_but(scores, allowed_ids[row, : num_allowed[row]])
        num_biased = num_biases[row]
        scores[bias_ids[row, :num_biased]] += biases[row, :num_biased]
        if position + 1 < min_lens[row]:
            may_restore = check_all_masked and may_restore_stops[row]
            _mask_stop_tokens(scores, stop_ids[row, : num_stops[row]], may_restore)


def _mask_all_but(scores: np.ndarray, allowed_ids: np.ndarray) -> None:
    is_banned = np.ones(len(scores), bool)
    is_banned[allowed_ids] = False
    scores[is_banned] = -np.inf


def _mask_stop_tokens(scores: np.ndarray, stop_ids: np.ndarray, may_restore: bool) -> None:
    stop_scores = scores[stop_ids]
    scores[stop_ids] = -np.inf
    if may_restore and scores.max() == -np.inf:  # A grammar has left the request nothing to do but stop.
        scores[stop_ids] = np.where(np.isfinite(stop_scores), stop_scores, -np.inf)


def cpu_topk_topp_exact(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> None:
    """Masks the logits in place. vLLM calls this on x86-64, and the next three on Arm."""
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True))


def cpu_topk_sampling(logits: torch.Tensor, k: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, k, None)


def cpu_topp_sampling(logits: torch.Tensor, p: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, None, p)


def cpu_topk_topp_sampling(logits: torch.Tensor, k: torch.Tensor, p: torch.Tensor) -> None:
    cpu_topk_topp_exact(logits, k, p)


OPERATIONS = (
    gumbel_sample_cpu,
    apply_logit_bias_cpu,
    cpu_topk_topp_exact,
    cpu_topk_sampling,
    cpu_topp_sampling,
    cpu_topk_topp_sampling,
)
