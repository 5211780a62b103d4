"""Runs vLLM's official CUDA wheel on a machine that has no GPU."""

import os
from typing import Any, ClassVar

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from quant_methods.formats import source_of

logger = init_logger("vllm.snug")

DEFAULT_CACHE_BYTES = 2 << 30
_BACKENDS = {  # By whether a layer is MLA, and whether it is sparse.
    (False, False): "engine_ext.cpu.layers.gqa.CpuGqaBackend",
    (False, True): "engine_ext.cpu.layers.gqa.CpuGqaBackend",
    (True, False): "engine_ext.cpu.layers.mla.CpuMlaBackend",
    (True, True): "engine_ext.cpu.layers.mla.CpuSparseMlaBackend",
}


class SnugCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # vLLM compiles a few sampling functions even in eager mode.
    ray_device_key = "GPU"  # vLLM needs ids, which Ray gives to no custom resource. Its GPUs need not exist.
    # Or Ray would name one of them in each worker, which would take itself for one that has lost its GPU.
    ray_noset_device_env_vars: ClassVar = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # Nothing traces the model, so attention can skip torch's dispatcher.

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "engine_ext.cpu.communicator.LocalCommunicator"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []  # Or the NIXL connector would pin the whole worker to one core of each node.

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels are for CUDA. The worker installs ours."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        layer = attn_selector_config
        name = _BACKENDS[layer.use_mla, layer.use_sparse]
        backend = resolve_obj_by_qualname(name)
        if selected_backend is not None and selected_backend.name != backend.get_name():
            raise ValueError(f"{selected_backend.name} cannot run without a GPU; remove --attention-backend.")
        if reasons := backend.validate_configuration(device_capability=None, **layer._asdict()):
            fix = "use --kv-cache-dtype fp8 or auto" if "kv_cache_dtype" in reasons[0] else "serve this model on a GPU"
            raise ValueError(f"snug's CPU attention cannot run this model ({', '.join(reasons)}); {fix}.")
        return name

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """vLLM's usual blocks, not the 128 tokens that its own CPU kernel wants."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if compilation.mode:  # An unset mode is false, as is NONE.
            raise ValueError("snug's CPU kernels run in eager mode only; remove the mode from --compilation-config.")
        compilation.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Not super()'s, which needs vLLM's own CPU build."""
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "engine_ext.cpu.worker.SnugCpuWorker"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # OpenMP does not survive a fork.
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # The worker takes its own share of the cores.
        if (model := vllm_config.model_config) is None:
            return
        logger.warning_once("No GPU was found, so snug is running vLLM on the CPU. Expect a fraction of a GPU's speed.")
        _refuse_unsupported(vllm_config)
        _size_cache(vllm_config.cache_config, model)


def _gpu_backend(vllm_config: Any) -> str | None:
    backend = vllm_config.attention_config.backend
    return None if backend is None or backend.name.startswith("CPU_") else backend.name


def refuse_users_backend(vllm_config: Any) -> None:
    """Call it before vLLM's own checks, in which a model may name a backend too."""
    if backend := _gpu_backend(vllm_config):
        raise ValueError(f"{backend} cannot run without a GPU; remove --attention-backend.")


def _refuse_unsupported(vllm_config: Any) -> None:
    model = vllm_config.model_config
    checkpoint = model.model_arch_config.quantization_config
    is_quantized = model.quantization not in (None, "snug")
    # Some models, such as DeepSeek V4, take their checkpoint to a method of their own, which snug does not convert.
    is_convertible = source_of(checkpoint).kind in ("fp8", "int4") and model.quantization == checkpoint["quant_method"]
    backend = _gpu_backend(vllm_config)
    unsupported = {
        f"this {model.quantization} checkpoint": is_quantized and not is_convertible,
        "Mamba or linear-attention layers": model.is_hybrid or model.is_attention_free,
        f"{model.architecture}, which vLLM runs only on {backend}": backend is not None,
    }
    for feature, present in unsupported.items():
        if present:
            raise ValueError(f"snug's CPU platform does not support {feature}; serve this model on a GPU.")
    if is_quantized:
        raise ValueError("Without a GPU, only snug's kernels run this checkpoint; use --quantization snug.")


def _size_cache(cache: Any, model: Any) -> None:
    """Left to itself, vLLM would take nine tenths of the machine's memory."""
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        cache.kv_cache_memory_bytes = int(gibibytes) << 30
    if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
        cache.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES
        if model.original_max_model_len is None:
            model.original_max_model_len = -1  # Shorten the context to what this cache holds, if need be.
