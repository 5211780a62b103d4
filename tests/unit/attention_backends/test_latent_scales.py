import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from attention_backends.latent_scales import factor_for, fold_scales, latent_factor


@pytest.mark.parametrize(
    ("scale", "weight", "factor"),
    [
        (1.0, 0.01, 1),
        (0.03, 0.01, 32),  # Rounded down, so that nothing saturates which did not.
        (1e-6, 0.01, 128),  # No further than a latent of size 2.
        (4.0, 0.01, 1),  # These latents cannot saturate.
        (4.0, 100.0, 0.25),
        (0.01, 100.0, 1),
        (0.01, 0.0, 1),
    ],
)
def test_factor_follows_the_scale_as_far_as_does_good(scale, weight, factor):
    assert factor_for(scale, torch.full((512,), weight, dtype=torch.bfloat16)) == factor


def test_factor_lets_no_input_saturate_a_loud_channel():
    weight = torch.full((512,), 1e-3)
    weight[0] = 1.0
    largest = torch.nn.functional.rms_norm(torch.eye(512), (512,), weight).max()
    assert 224 < factor_for(1e-6, weight) * largest <= 448


def test_fp16_projection_keeps_its_digits():
    assert factor_for(1e-6, torch.full((512,), 1e-3, dtype=torch.float16)) == 64


def module_of(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def folded(projection):
    """An MLA layer around the projection, after a scale of 1/16 has been folded into it."""
    layer = torch.nn.Module()
    projection.quant_method = UnquantizedLinearMethod()
    layer.kv_a_layernorm = module_of(weight=torch.full((64,), 0.01))
    layer.kv_b_proj = projection
    layer.kv_sharing_target_layer_name = None
    fold_scales(layer, {layer: 1 / 16})
    return layer


def test_int4_projection_gives_the_same_keys_and_values():
    def output(latent, projection):
        codes = unpack_from_int32(projection.weight_packed.data, 4, torch.Size([8, 64]))
        return (codes * projection.weight_scale.repeat_interleave(32, 1)) @ latent

    packed = pack_to_int32(torch.randint(-8, 8, (8, 64), dtype=torch.int8), 4)
    projection = module_of(weight_packed=packed, weight_scale=torch.rand(8, 2))
    before = output(torch.full((64,), 0.01), projection)
    layer = folded(projection)
    assert latent_factor(layer) == 16
    assert torch.equal(output(layer.kv_a_layernorm.weight, projection), before)


def test_nvfp4_projection_takes_the_factor_in_its_outer_scale_and_its_inputs():
    inner = torch.ones(8, 4).to(torch.float8_e4m3fn)
    tensors = {"weight_scale": inner, "weight_scale_2": torch.ones(1), "input_scale": torch.ones(1)}
    projection = folded(module_of(weight=torch.zeros(8, 32, dtype=torch.uint8), **tensors)).kv_b_proj
    assert float(projection.weight_scale_2) == 1 / 16
    assert float(projection.input_scale) == 16


def test_projection_with_only_8_bit_scales_is_left_alone():
    layer = folded(module_of(weight=torch.zeros(8, 32).byte(), weight_scale=torch.zeros(8, 2).byte()))
    assert latent_factor(layer) == 1
    assert torch.equal(layer.kv_a_layernorm.weight, torch.full((64,), 0.01))
