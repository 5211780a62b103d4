import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32

from quant_methods.kernels.int4 import dequantize, quantize

from rig.models.checkpoints import round_to_int4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_compressed_tensors_unpacks_the_documented_rounding(dtype, group_size):
    weights = torch.randn(3, 20, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    int4 = quantize(weights, group_size)
    codes = torch.stack([unpack_from_int32(packed, 4, weights.shape[1:]) for packed in int4.packed])
    values = codes * int4.scales.float().repeat_interleave(group_size, -1)
    assert int4.scales.dtype == dtype
    assert torch.equal(values, round_to_int4(weights, group_size))
    assert torch.equal(values, dequantize(int4))


def test_largest_weight_of_either_sign_is_exact():
    weights = torch.zeros(1, 2, 32, dtype=torch.bfloat16)
    weights[0, :, :3] = torch.tensor([[4.0, -3.9, 1.2], [-4.0, 3.9, 1.2]])
    int4 = quantize(weights, 32)
    assert int4.scales.flatten().tolist() == [-0.5, 0.5]
    assert dequantize(int4)[0, :, :3].tolist() == [[4.0, -3.5, 1.0], [-4.0, 3.5, 1.0]]


@pytest.mark.parametrize("value", [0.0, 6e-8])
def test_group_too_small_for_a_scale_becomes_zero(value):
    int4 = quantize(torch.full((1, 1, 32), value, dtype=torch.float16), 32)
    assert int4.scales.item() == 1
    assert not dequantize(int4).any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weight_that_is_not_finite_shows_in_its_scale(value):
    weights = torch.ones(1, 1, 64, dtype=torch.bfloat16)
    weights[0, 0, 40] = value
    assert quantize(weights, 32).scales.isfinite().flatten().tolist() == [True, False]


def test_source_is_left_as_it_was():
    weights = torch.full((1, 1, 32), 3.0)
    quantize(weights, 32)
    assert (weights == 3).all()
