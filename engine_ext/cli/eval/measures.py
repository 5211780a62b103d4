"""How far one engine's predictions are from another's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000
_TINY = 1e-7  # Float32 logprobs cannot tell a smaller remainder from none.


class Predictions(NamedTuple):
    """For one sample, [positions, 1 + k]: the text's own next token, and then the k likeliest in order."""

    tokens: np.ndarray
    logprobs: np.ndarray


def divergences(reference: Predictions, other: Predictions) -> np.ndarray:
    """KL at each position. Tokens that either list lacks count as one, which can only lower it."""
    result = []
    for tokens, logprobs, others, other_logprobs in zip(*(part[:, 1:] for part in (*reference, *other)), strict=True):
        _, here, there = np.intersect1d(tokens, others, assume_unique=True, return_indices=True)
        p, q = np.exp(logprobs[here], dtype=np.float64), np.exp(other_logprobs[there], dtype=np.float64)
        p, q = (np.append(part.clip(1e-300), max(1 - part.sum(), _TINY)) for part in (p, q))
        result.append(p @ np.log(p / q))
    return np.array(result)


class Resampler:
    """95% intervals. Whole samples are drawn, as tokens of one text err together, and alike for every engine."""

    def __init__(self, samples: int) -> None:
        draws = np.random.default_rng(0).multinomial(samples, np.full(samples, 1 / samples), _RESAMPLES)
        self.draws = np.vstack([np.ones(samples), draws])

    def means(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """The mean over tokens: first of the data, then of each draw."""
        return self.draws @ [part.sum() for part in values] / (self.draws @ [len(part) for part in values])


def interval(means: np.ndarray) -> dict[str, float]:
    low, high = np.quantile(means[1:], [0.025, 0.975])
    return {"value": float(means[0]), "low": float(low), "high": float(high)}


def compare(reference: Sequence[Predictions], other: Sequence[Predictions]) -> dict[str, np.ndarray]:
    resampler, pairs = Resampler(len(reference)), list(zip(reference, other, strict=True))
    perplexities = [np.exp(-resampler.means([part.logprobs[:, 0] for part in side])) for side in (reference, other)]
    return {
        "kl": resampler.means([divergences(*pair) for pair in pairs]),
        "top1_agreement": resampler.means([_likeliest(ours) == _likeliest(theirs) for ours, theirs in pairs]),
        "perplexity": perplexities[1],
        "perplexity_ratio": perplexities[1] / perplexities[0],
    }


def _likeliest(predictions: Predictions) -> np.ndarray:
    """BF16 logits often tie. The lowest token wins, as in greedy decoding."""
    tokens, logprobs = predictions.tokens[:, 1:], predictions.logprobs[:, 1:]
    return np.where(logprobs == logprobs[:, :1], tokens, np.iinfo(tokens.dtype).max).min(1)
