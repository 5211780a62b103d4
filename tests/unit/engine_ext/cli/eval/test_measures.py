import numpy as np
import pytest
import torch

from engine_ext.cli.eval.measures import Bootstrap, Predictions, compare, interval, kl_divergences


def listed(logprobs, count):
    """The text's own token is always 0."""
    tokens = torch.cat([torch.zeros(len(logprobs), 1).long(), logprobs.topk(count).indices], 1)
    return Predictions(tokens.numpy(), logprobs.gather(1, tokens).numpy())


def test_measures_match_their_definitions_and_a_short_list_only_lowers_kl():
    torch.manual_seed(0)
    p = (4 * torch.randn(60, 500)).log_softmax(-1)
    q = (p + 0.3 * torch.randn_like(p)).log_softmax(-1)
    exact = torch.nn.functional.kl_div(q.double(), p.double(), reduction="none", log_target=True).sum(-1).numpy()
    short = kl_divergences(listed(p, 50), listed(q, 50))
    assert (short < exact + 1e-6).all()
    assert short.mean() > 0.95 * exact.mean()
    reference = [listed(sample, 500) for sample in p.split([10, 50])]
    other = [listed(sample, 500) for sample in q.split([10, 50])]
    estimates = compare(reference, other)
    expected = {
        "kl": exact.mean(),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).double().mean(),
        "perplexity": (-q[:, 0].mean()).exp(),
    }
    for measure, value in expected.items():
        assert estimates[measure][0] == pytest.approx(float(value), rel=1e-4)


def test_interval_covers_the_truth_when_a_samples_tokens_err_together():
    random = np.random.default_rng(0)
    bootstrap = Bootstrap(40)
    num_covered = 0
    for _ in range(200):
        found = interval(bootstrap.means(random.normal(size=(40, 1)) + random.normal(size=(40, 50))))
        if found["low"] < 0 < found["high"]:
            num_covered += 1
    assert 178 < num_covered < 199
