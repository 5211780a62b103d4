import pytest
import torch

from quant_methods.offline.calibration.keys import KeyTransformFitter
from quant_methods.offline.calibration.seeded import spread_positions

TOKENS = 256
SIZE = 24
CAUSAL_MASK = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()


def sequence(seed):
    """Keys with a large mean and uneven channels."""
    torch.manual_seed(seed)
    query, key, value = (torch.randn(heads, TOKENS, SIZE) for heads in (4, 2, 2))
    return query, key * torch.logspace(-1, 0.5, SIZE) + 6, value


def attend(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def fp8(x):
    return x.to(torch.float8_e4m3fn).float()


def fitted(may_centre=True, inputs=None):
    query, key, value = inputs or sequence(0)
    fitter = KeyTransformFitter(may_centre)
    fitter.add(query, key, value, CAUSAL_MASK, SIZE**-0.5)
    return fitter.fit()


def test_change_of_basis_is_exact_and_makes_fp8_keys_better():
    layer = fitted()
    query, key, value = sequence(1)
    exact = attend(query, key, value)
    queries = query @ layer.query_matrix.repeat_interleave(2, 0)
    keys = (key - layer.key_mean[:, None]) @ layer.key_matrix
    assert (attend(queries, keys, value) - exact).abs().max() < 1e-4
    assert (attend(queries, fp8(keys), value) - exact).norm() < 0.3 * (attend(query, fp8(key), value) - exact).norm()
    for part, scale in zip((queries, keys, value), layer.scales, strict=True):
        assert 448 / 128 < part.abs().max() / scale < 448 / 16


def test_keys_stay_uncentred_where_a_shift_would_show():
    assert fitted().key_mean.any()
    assert not fitted(may_centre=False).key_mean.any()


def test_dead_heads_get_a_usable_basis_and_nan_is_refused():
    query, key, value = sequence(0)
    query[:2] = 0
    key[1] = 0
    layer = fitted(inputs=(query, key, value))
    assert torch.allclose(layer.key_matrix @ layer.query_matrix.mT, torch.eye(SIZE), atol=1e-3)
    assert layer.scales[0] < 1
    with pytest.raises(ValueError, match="NaN or infinity"):
        fitted(inputs=(query * torch.nan, key, value))


def test_observed_samples_reach_the_end_of_the_context_and_no_further():
    positions = spread_positions(num_sequences=12, length=64, num_observed=8, context=100_000)
    assert positions.max() == 99_999
    assert (positions[:, 0] == 0).all()
    assert (positions.diff() > 0).all()
    assert (positions[:, -1] == 63).nonzero().flatten().tolist() == [0, 4, 8, 9, 10, 11]
    assert spread_positions(num_sequences=12, length=64, num_observed=8, context=64).max() == 63
