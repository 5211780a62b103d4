"""The platforms that bare.py installs. Import this only once it has replaced vLLM's compiled modules.

Much of vLLM asks for the platform as it is imported, so the methods import what they need themselves.
"""

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class BarePlatform(NonNvmlCudaPlatform):
    """CUDA, with only the kernels that are written in Triton or in torch."""

    @classmethod
    def apply_config_platform_defaults(cls, config):
        """Plain torch for norms and rotations, and whole-step graphs, which need no compiler."""
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = AttentionBackendEnum.TRITON_MLA if attn_selector_config.use_mla else AttentionBackendEnum.TRITON_ATTN
        return super().get_attn_backend_cls(backend, attn_selector_config, num_heads)

    @classmethod
    def get_valid_backends(cls, *args, **kwargs):
        candidates, refusals = super().get_valid_backends(*args, **kwargs)
        return [candidate for candidate in candidates if candidate.backend.name.startswith("TRITON")], refusals

    @classmethod
    def get_default_ir_op_priority(cls, config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend  # It is plain torch, so it runs on any device.


class PretendPlatform(BarePlatform):
    """The same on two pretend GPUs, whose tensors are really on the CPU."""

    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def apply_config_platform_defaults(cls, config):
        super().apply_config_platform_defaults(config)
        config.kernel_config.enable_jit_warmup = False

    @classmethod
    def device_count(cls):
        return 2

    @classmethod
    def get_device_communicator_cls(cls):
        return "rig.pretend.pretend_links.Communicator"

    @classmethod
    def is_arch_support_pdl(cls):
        return False

    @classmethod
    def use_custom_allreduce(cls):
        return False

    @classmethod
    def use_custom_op_collectives(cls):
        return False
