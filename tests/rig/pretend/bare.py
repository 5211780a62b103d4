"""vLLM's CUDA platform for a machine that has only vLLM's Python half. Workers must be in this process, or forked."""

import functools
import importlib.util
import os
import sys
import types

import torch

from rig.pretend import bare_operations

_COMPILED_OPERATIONS = "vllm._C_stable_libtorch"
_FLASH_ATTENTION = "vllm.vllm_flash_attn._vllm_fa2_C"
_FUSION_PASSES = "vllm.compilation.passes.pass_manager"
_NEED_A_DRIVER = ("flashinfer", "humming", "cutlass", "quack", "deep_gemm", "tilelang", "vllm.cumem_allocator")


@functools.cache
def install(pretend):
    """Returns whether stand-ins took the place of the compiled operations. Call it before anything imports vLLM.

    `pretend` says that the GPU is pretend_gpu.py's. A real one keeps the compiled operations, if vLLM has them.
    """
    import vllm.platforms

    if not pretend and importlib.util.find_spec(_COMPILED_OPERATIONS):
        return False
    _replace_modules(pretend)
    os.environ.update(VLLM_USE_FUSED_MOE_GROUPED_TOPK="0", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
    if not hasattr(torch.accelerator, "empty_host_cache"):  # A torch older than vLLM's own lacks it.
        torch.accelerator.empty_host_cache = lambda: None

    from rig.pretend.bare_platforms import BarePlatform, PretendPlatform

    vllm.platforms._current_platform = PretendPlatform() if pretend else BarePlatform()
    _replace_operations()
    _avoid_compiled_kernels(pretend)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # A child would not find this platform.
    return True


def _replace_modules(pretend):
    """vLLM imports some modules whether or not it uses them, and others only if it finds them."""
    for name in (_COMPILED_OPERATIONS, _FLASH_ATTENTION, _FUSION_PASSES):
        sys.modules[name] = types.ModuleType(name)
    sys.modules[_FUSION_PASSES].PostGradPassManager = None
    if pretend:
        for name in _NEED_A_DRIVER:
            sys.modules[name] = None  # Python now treats it as not installed.


def _replace_operations():
    from vllm import _custom_ops
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    for function in bare_operations.IN_TORCH_OPS:
        setattr(torch.ops._C, function.__name__, function)
    torch.ops._C.gelu_tanh_and_mul = None  # vLLM looks it up, but does not call it.
    for function in bare_operations.IN_CUSTOM_OPS:
        setattr(_custom_ops, function.__name__, function)
    _custom_ops.merge_attn_states = merge_attn_states
    for name in vars(_custom_ops):
        if name.startswith("cutlass") and "_support" in name:
            setattr(_custom_ops, name, lambda capability: False)


def _avoid_compiled_kernels(pretend):
    """Where vLLM has a choice of kernels, it must take one that is written in Triton or in torch."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase

    fused_moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    fused_moe.should_moe_wna16_use_cuda = lambda *args, **kwargs: False
    MarlinExpertsBase._supports_current_device = staticmethod(lambda: False)
    if pretend:
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run that kernel, and vLLM has it in torch too.
