"""vLLM's CUDA platform for a machine that has only vLLM's Python half. Workers must be in this process, or forked."""

import functools
import importlib.util
import os
import sys
import types

import torch

from rig.pretend import bare_operations

_COMPILED = "vllm._C_stable_libtorch"
_FUSIONS = "vllm.compilation.passes.pass_manager"


@functools.cache
def install(pretend):
    """Call it before anything imports vLLM. Returns whether stand-ins took the place of the compiled operations."""
    import vllm.platforms

    if not pretend and importlib.util.find_spec(_COMPILED):
        return False
    for name in (_COMPILED, "vllm.vllm_flash_attn._vllm_fa2_C", _FUSIONS):  # vLLM imports them, used or not.
        sys.modules[name] = types.ModuleType(name)
    sys.modules[_FUSIONS].PostGradPassManager = None
    if pretend:  # These need a real driver.
        sys.modules.update(
            dict.fromkeys(
                ["flashinfer", "humming", "cutlass", "quack", "deep_gemm", "tilelang", "vllm.cumem_allocator"]
            )
        )
    os.environ.update(VLLM_USE_FUSED_MOE_GROUPED_TOPK="0", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
    if not hasattr(torch.accelerator, "empty_host_cache"):  # In a torch older than vLLM's.
        torch.accelerator.empty_host_cache = lambda: None
    vllm.platforms._current_platform = _platform(pretend)

    from vllm import _custom_ops
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    for owner, functions in ((torch.ops._C, bare_operations.TORCH), (_custom_ops, bare_operations.CUSTOM_OPS)):
        for function in functions:
            setattr(owner, function.__name__, function)
    for name in vars(_custom_ops):
        if name.startswith("cutlass") and "_support" in name:
            setattr(_custom_ops, name, lambda capability: False)
    torch.ops._C.gelu_tanh_and_mul = None  # Looked up, but not called.
    _custom_ops.merge_attn_states = merge_attn_states

    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase
    from vllm.model_executor.models import registry

    fused_moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")

    MarlinExpertsBase._supports_current_device = staticmethod(lambda: False)
    fused_moe.should_moe_wna16_use_cuda = lambda *args, **kwargs: False
    registry._run_in_subprocess = lambda function: function()  # A child would not find this platform.
    if pretend:
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run that kernel, and vLLM has it in torch too.
    return True


def _platform(pretend):
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    class BarePlatform(NonNvmlCudaPlatform):
        if pretend:
            dispatch_key, dist_backend = "CPU", "gloo"
            is_arch_support_pdl = use_custom_allreduce = use_custom_op_collectives = classmethod(lambda cls: False)
            device_count = classmethod(lambda cls: 2)
            get_device_communicator_cls = classmethod(lambda cls: "rig.pretend.pretend_links.Communicator")

        @classmethod
        def apply_config_platform_defaults(cls, config):
            """Plain torch for norms and rotations, and whole-step graphs, which need no compiler."""
            from vllm.config import CompilationMode, CUDAGraphMode

            compilation = config.compilation_config
            compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
            if pretend:
                config.kernel_config.enable_jit_warmup = False

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            backend = AttentionBackendEnum["TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"]
            return super().get_attn_backend_cls(backend, attn_selector_config, num_heads)

        @classmethod
        def get_default_ir_op_priority(cls, config):
            from vllm.config.kernel import IrOpPriorityConfig

            return IrOpPriorityConfig.with_default(["native"])

        @classmethod
        def get_mla_prefill_backend_cls(cls, selector_config):
            from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

            return CPUSDPAMLAPrefillBackend  # Plain torch, on any device.

    return BarePlatform()
