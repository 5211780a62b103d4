"""Runs vLLM's official CUDA wheel on a machine that has no GPU."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from quant_methods.formats import GPT_OSS_METHOD, source_of
from quant_methods.options import NAME

if TYPE_CHECKING:  # vLLM resolves its platform while it is still importing its configuration.
    from vllm.config import CacheConfig, ModelConfig, VllmConfig

logger = init_logger("vllm.snug")

_GIB = 2**30
_DEFAULT_CACHE_BYTES = 2 * _GIB
_FIT_CONTEXT_TO_CACHE = -1  # With this --max-model-len, vLLM shortens the context to what the cache holds.


class SnugCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # vLLM compiles a few sampling functions even in eager mode.
    # vLLM needs device ids, which Ray gives for GPUs but not for a custom resource. Ray's GPUs need not exist.
    ray_device_key = "GPU"
    # Otherwise Ray would set CUDA_VISIBLE_DEVICES in each worker, which would then seem to have lost its GPU.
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
        return []  # Otherwise the NIXL connector would pin the whole worker to one core of each NUMA node.

    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing: the wheel's compiled kernels are for CUDA, and the worker installs snug's."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        path = _backend_path(attn_selector_config)
        backend = resolve_obj_by_qualname(path)
        if selected_backend is not None and selected_backend.name != backend.get_name():
            raise ValueError(f"{selected_backend.name} cannot run without a GPU; remove --attention-backend.")
        reasons = backend.validate_configuration(device_capability=None, **attn_selector_config._asdict())
        if reasons:
            fix = "use --kv-cache-dtype fp8 or auto" if "kv_cache_dtype" in reasons[0] else "serve this model on a GPU"
            raise ValueError(f"snug's CPU attention cannot run this model ({', '.join(reasons)}); {fix}.")
        return path

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Keeps vLLM's usual block size. It skips `CpuPlatform`'s method, which sets 128 for vLLM's own CPU kernel."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if compilation.mode:  # An unset mode is false, and so is NONE.
            raise ValueError("snug's CPU kernels run in eager mode only; remove the mode from --compilation-config.")
        compilation.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Does not call `CpuPlatform`'s method, which needs vLLM's own CPU build."""
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "engine_ext.cpu.worker.SnugCpuWorker"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # OpenMP does not survive a fork.
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # The worker takes its own share of the cores.
        # Decode streams the weights, and in a virtual machine each small page costs a slow walk of the page tables.
        # torch reads this at its first allocation, so it reaches the engine's own process.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        if vllm_config.model_config is None:
            return
        logger.warning_once("No GPU was found, so snug is running vLLM on the CPU. Expect a fraction of a GPU's speed.")
        if _named_gpu_backend(vllm_config) == "TRITON_ATTN":  # vLLM names it for a model with several head sizes.
            vllm_config.attention_config.backend = None
        _refuse_unsupported_model(vllm_config)
        _size_cache(vllm_config.cache_config, vllm_config.model_config)


def refuse_users_backend(config: VllmConfig) -> None:
    """Call it before vLLM's own checks. After them, a named backend may be the model's choice and not the user's."""
    backend = _named_gpu_backend(config)
    if backend is not None:
        raise ValueError(f"{backend} cannot run without a GPU; remove --attention-backend.")


def _backend_path(attn_selector_config: Any) -> str:
    if not attn_selector_config.use_mla:
        return "engine_ext.cpu.layers.gqa.CpuGqaBackend"
    if attn_selector_config.use_sparse:
        return "engine_ext.cpu.layers.mla.CpuSparseMlaBackend"
    return "engine_ext.cpu.layers.mla.CpuMlaBackend"


def _named_gpu_backend(config: VllmConfig) -> str | None:
    backend = config.attention_config.backend
    if backend is None or backend.name.startswith("CPU_"):
        return None
    return backend.name


def _refuse_unsupported_model(config: VllmConfig) -> None:
    """What the flag cannot mend comes first, so that nobody is told to add it in vain."""
    model = config.model_config
    needs_stock_method = model.quantization not in (None, NAME, GPT_OSS_METHOD)
    gpu_backend = _named_gpu_backend(config)
    features = {
        f"this {model.quantization} checkpoint": needs_stock_method and not _runs_under_the_flag(model),
        f"{model.architecture}, which vLLM runs only on {gpu_backend}": gpu_backend is not None,
    }
    for feature, is_present in features.items():
        if is_present:
            raise ValueError(f"snug's CPU platform does not support {feature}; serve this model on a GPU.")
    if needs_stock_method:
        raise ValueError("Without a GPU, only snug's kernels run this checkpoint; use --quantization snug.")


def _runs_under_the_flag(model: ModelConfig) -> bool:
    """For a quantized checkpoint that is on one of vLLM's methods."""
    checkpoint = model.model_arch_config.quantization_config
    if source_of(checkpoint).kind not in ("fp8", "int4"):
        return False
    # Some models, such as DeepSeek V4, take their checkpoint to a method of their own, which snug does not extend.
    return model.quantization == checkpoint["quant_method"]


def _size_cache(cache: CacheConfig, model: ModelConfig) -> None:
    """Left to itself, vLLM would take nine tenths of the machine's memory."""
    gibibytes = os.environ.get("VLLM_CPU_KVCACHE_SPACE")
    if gibibytes:
        cache.kv_cache_memory_bytes = int(gibibytes) * _GIB
    if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
        cache.kv_cache_memory_bytes = _DEFAULT_CACHE_BYTES
        if model.original_max_model_len is None:
            model.original_max_model_len = _FIT_CONTEXT_TO_CACHE
