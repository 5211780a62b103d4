"""The Triton kernels against their references, in Triton's interpreter."""

import os

import pytest
import torch
import triton
import triton.language as tl

from attention_backends.kernels import e4m3_triton
from attention_backends.kernels.triton_attention import launch
from attention_backends.kernels.triton_attention.write import write
from engine_ext.tuning.cases.attention import FP8, AttentionCase, AttentionShape, empty_cache
from engine_ext.tuning.cases.experts import ExpertsCase, ExpertShape, Weights
from quant_methods.kernels.experts import cuda as experts
from quant_methods.kernels.tuning.tiles import Gpu

from rig.kernels.interpreter import repair
from rig.kernels.kernel_cases import random_attention_cases, random_expert_cases, random_int4_cases, verify

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
repair()

ARCHITECTURES = [80, 90, 100]
HOPPER = Gpu("none", 90, 2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("cases", [random_expert_cases, random_attention_cases])
def test_every_tile_matches_the_reference(cases, architecture):
    repeats = 3 if architecture == 90 else 1
    for name, case in cases(Gpu("none", architecture, 2), "cpu", repeats):
        verify(name, case)


@pytest.mark.parametrize(
    "architecture", [pytest.param(80, marks=pytest.mark.slow), 90, pytest.param(100, marks=pytest.mark.slow)]
)
def test_every_tile_of_the_4_bit_cache_matches_the_reference(architecture):
    for name, case in random_int4_cases(Gpu("none", architecture, 2), "cpu", repeats=1):
        verify(name, case)


def test_experts_take_more_assignments_than_one_pass_of_the_sort():
    torch.manual_seed(0)
    shape = ExpertShape(32, 32, 9, 8)
    tiling = experts.tilings(HOPPER, shape.name).tiles[-1]
    verify("experts", ExpertsCase(Weights(shape, torch.bfloat16, "cpu"), 150, tiling))


@pytest.mark.parametrize("shape", [AttentionShape(8), AttentionShape(4, 1, 64)], ids=["mla", "gqa"])
def test_one_long_context_is_split_among_a_whole_gpu(shape, monkeypatch):
    monkeypatch.setattr(launch, "gpu_of", lambda device: Gpu("none", 90, 132))
    torch.manual_seed(0)
    case = AttentionCase(shape, empty_cache(shape, 550, "cpu", num_layers=1), [1], 8800, shape.tiles(HOPPER))
    case.cache.view(FP8).copy_(torch.randn(case.cache.shape))
    case.fill_batch([1], [8795], torch.randperm(550))
    case.launch()
    case.check()


@triton.jit
def _decode(codes_ptr, out_ptr):
    offsets = tl.arange(0, 256)
    tl.store(out_ptr + offsets, e4m3_triton.decode(tl.load(codes_ptr + offsets)))


@pytest.mark.parametrize("has_fp8_type", [False, True])
def test_every_code_is_read_exactly(has_fp8_type, monkeypatch):
    monkeypatch.setattr(e4m3_triton, "cuda_capability_geq", lambda *version: has_fp8_type)
    codes = torch.arange(256).to(torch.int8)
    out = torch.empty(256, dtype=torch.float16)
    _decode[(1,)](codes, out)
    expected = codes.view(FP8).half()
    assert torch.equal(out[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_written_as_torch_rounds_it(dtype):
    numbers = torch.arange(1 << 16).to(torch.int16).view(dtype).view(16, 1, 4096)
    key, value = numbers.chunk(2, -1)
    cache = torch.zeros(1, 1, 16, 4096, dtype=torch.uint8)
    write(cache, key, value, torch.arange(16), k_scale=torch.ones(()), v_scale=torch.ones(()))
    expected = numbers.float().nan_to_num(0.0).clamp(-448, 448).to(FP8).view(torch.uint8)
    assert torch.equal(cache.flatten(), expected.flatten())
