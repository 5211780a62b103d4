"""How far one engine's predictions are from another's.

Each measure comes as an array of *estimates*: first its value on the data, and then its value on each bootstrap
resample. Ratios of such arrays are estimates too, and `interval` sums one up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_NUM_RESAMPLES = 2000
_MIN_PROBABILITY = 1e-300  # It keeps the logarithm finite.
_MIN_REMAINDER = 1e-7  # Float32 logprobs cannot tell a smaller remainder from none.


class Predictions(NamedTuple):
    """One engine's predictions for one sample.

    Both fields are [positions, 1 + k]: the text's own next token, and then the k likeliest tokens in order.
    """

    tokens: np.ndarray
    logprobs: np.ndarray

    @property
    def text_logprobs(self) -> np.ndarray:
        return self.logprobs[:, 0]

    @property
    def top_tokens(self) -> np.ndarray:
        return self.tokens[:, 1:]

    @property
    def top_logprobs(self) -> np.ndarray:
        return self.logprobs[:, 1:]

    def greedy_tokens(self) -> np.ndarray:
        """BF16 logits often tie. The lowest token then wins, as in greedy decoding."""
        is_likeliest = self.top_logprobs == self.top_logprobs[:, :1]
        never_lowest = np.iinfo(self.tokens.dtype).max
        return np.where(is_likeliest, self.top_tokens, never_lowest).min(1)


def _distribution(logprobs: np.ndarray) -> np.ndarray:
    """The probabilities of these tokens, and last that of all the others together."""
    probabilities = np.exp(logprobs, dtype=np.float64)
    remainder = max(1 - probabilities.sum(), _MIN_REMAINDER)
    return np.append(probabilities.clip(_MIN_PROBABILITY), remainder)


def kl_divergences(reference: Predictions, other: Predictions) -> np.ndarray:
    """KL at each position. Tokens that either list lacks count as one, which can only lower it."""
    assert len(reference.tokens) == len(other.tokens)
    divergences = []
    for position in range(len(reference.tokens)):
        _shared_tokens, in_reference, in_other = np.intersect1d(
            reference.top_tokens[position], other.top_tokens[position], assume_unique=True, return_indices=True
        )
        p = _distribution(reference.top_logprobs[position][in_reference])
        q = _distribution(other.top_logprobs[position][in_other])
        divergences.append(p @ np.log(p / q))
    return np.array(divergences)


class Bootstrap:
    """Resamples whole samples, because the tokens of one text err together. Every engine gets the same resamples."""

    def __init__(self, num_samples: int) -> None:
        equal_chances = np.full(num_samples, 1 / num_samples)
        resamples = np.random.default_rng(0).multinomial(num_samples, equal_chances, _NUM_RESAMPLES)
        self.counts = np.vstack([np.ones(num_samples), resamples])  # [1 + resamples, samples]

    def means(self, values_by_sample: Sequence[np.ndarray]) -> np.ndarray:
        """The estimates of the mean over tokens."""
        sums = self.counts @ [values.sum() for values in values_by_sample]
        num_tokens = self.counts @ [len(values) for values in values_by_sample]
        return sums / num_tokens

    def perplexities(self, predictions: Sequence[Predictions]) -> np.ndarray:
        return np.exp(-self.means([sample.text_logprobs for sample in predictions]))


def interval(estimates: np.ndarray) -> dict[str, float]:
    """The value on the data, and its 95% interval."""
    low, high = np.quantile(estimates[1:], [0.025, 0.975])
    return {"value": float(estimates[0]), "low": float(low), "high": float(high)}


def compare(reference: Sequence[Predictions], other: Sequence[Predictions]) -> dict[str, np.ndarray]:
    """The estimates of each measure, from two engines' predictions for the same samples."""
    divergences = []
    agreements = []
    for reference_sample, other_sample in zip(reference, other, strict=True):
        divergences.append(kl_divergences(reference_sample, other_sample))
        agreements.append(reference_sample.greedy_tokens() == other_sample.greedy_tokens())
    bootstrap = Bootstrap(len(reference))
    perplexities = bootstrap.perplexities(other)
    return {
        "kl": bootstrap.means(divergences),
        "top1_agreement": bootstrap.means(agreements),
        "perplexity": perplexities,
        "perplexity_ratio": perplexities / bootstrap.perplexities(reference),
    }


def compare_scores(reference: Sequence[bool], other: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
    """The estimates of the share that `other` has right, and of its paired difference from the reference's."""
    shares = Bootstrap(len(reference)).counts / len(reference)
    own_share = shares @ np.array(other, float)
    return own_share, shares @ (np.array(other, float) - np.array(reference, float))
