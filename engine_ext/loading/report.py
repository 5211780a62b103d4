"""The start-up message, which says what is on."""

from importlib.metadata import version
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform

from engine_ext.cache_format.capacity import tokens_held
from engine_ext.cache_format.choice import obstacle_to_fp8
from engine_ext.loading.calibration import digest_of
from engine_ext.loading.kernels_in_use import kernels_of
from engine_ext.loading.self_check.worker import CheckingWorker
from quant_methods.experts.int4 import Int4Experts, int4_kernel_name, own_method
from quant_methods.formats import DS_MLA_ROW_BYTES
from quant_methods.kept_layer import describe_kept, index_of_layer

logger = init_logger("vllm.snug")

_MIB = 2**20
_GIB = 2**30


class ReportingWorker(CheckingWorker):
    """The base of every snug worker. Its first rank logs the message once the cache has its final size."""

    def compile_or_warm_up_model(self) -> Any:
        compilation_times = super().compile_or_warm_up_model()
        if not self.cache_config.enable_extensible_kv_cache:
            self.finish_start_up()
        return compilation_times

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        self.finish_start_up()  # An extensible cache has its size only now.

    def finish_start_up(self) -> None:
        """Runs on every rank once the cache has its final size. A subclass may add to it."""
        model = self.get_model()
        wide_layers = _layers_not_in_int4(model)
        if self.rank != 0:
            return
        lines = [
            "snug is on.",
            f"  experts: {_describe_experts(model, wide_layers)}",
            f"  cache:   {self._describe_cache()}",
            f"  guard:   {self.describe_guard()}",
            f"  checked: {self.describe_check()}",
        ]
        if self.options.role != "both":
            connector_worker = get_kv_transfer_group().connector_worker
            lines.append(f"  pool:    {self.options.role}, {connector_worker.describe()}")
        logger.info("%s", "\n".join(lines))

    def snug_facts(self) -> dict[str, str]:
        """The labels of the info metric. A server's front end asks for them."""
        model = self.get_model()
        kernels = kernels_of(model).row()
        layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
        int4_layer = next(filter(int4_kernel_name, layers), None)
        experts = "checkpoint" if layers else "none"
        if int4_layer is not None:
            experts = f"int4_g{own_method(int4_layer).group_size}"
        digest = digest_of(self.vllm_config)
        return {
            "version": version("vllm-snug"),
            "guard": self.options.guard,
            "role": self.options.role,
            "experts": experts,
            "cache": self._cache_dtype(),
            "expert_kernel": kernels["experts"],
            "attention_kernel": kernels["attention"],
            "calibration": "file" if digest else "fit" if self.fit.digest else "none",
            "calibration_digest": (digest or self.fit.digest)[:8],
            "self_check": self.check_status(),
        }

    def describe_guard(self) -> str:
        """A guarded worker overrides this."""
        return "off"

    def _describe_cache(self) -> str:
        kv_cache_config = self.model_runner.kv_cache_config
        if not kv_cache_config.kv_cache_groups:
            return "none"
        model = self.get_model()
        num_tokens = tokens_held(self.vllm_config, kv_cache_config)
        description = (
            f"{self._describe_cache_format()}, {num_tokens:,} tokens, on {kernels_of(model).row()['attention']}"
        )
        obstacle = obstacle_to_fp8(self.vllm_config)
        if obstacle:
            return f"{description}; not FP8, because {obstacle}"
        description += describe_other_format(model, num_tokens)
        if self.fit.obstacle:
            return f"{description}; not fitted, because {self.fit.obstacle}"
        return description

    def _cache_dtype(self) -> str:
        cache_dtype = self.cache_config.cache_dtype
        return str(self.model_config.dtype).removeprefix("torch.") if cache_dtype == "auto" else cache_dtype

    def _describe_cache_format(self) -> str:
        cache_dtype = self._cache_dtype()
        digest = digest_of(self.vllm_config)
        if digest:
            return f"{cache_dtype}, calibrated ({digest[:8]})"
        if self.fit.digest:
            return f"{cache_dtype}, fitted ({self.fit.digest[:8]})"
        return cache_dtype


def describe_other_format(model: torch.nn.Module, num_tokens: int) -> str:
    """On a GPU, sparse MLA has two FP8 formats. This clause says what the one that is not in use would hold."""
    layers = [layer for layer in model.modules() if isinstance(layer, MLAAttention) and layer.impl.is_sparse]
    if not layers or not current_platform.is_cuda():
        return ""
    first = layers[0]
    if not first.kv_cache_dtype.startswith("fp8"):
        return ""
    if not first.qk_rope_head_dim:  # The formats differ in the rotary part, and this model has none.
        return ""

    # These are the bytes of one token, in all layers.
    indexer_bytes = _indexer_bytes_per_token(model)
    plain_bytes = len(layers) * first.head_size + indexer_bytes
    packed_bytes = len(layers) * DS_MLA_ROW_BYTES + indexer_bytes
    if first.kv_cache_dtype == "fp8_ds_mla":
        other_tokens = num_tokens * packed_bytes // plain_bytes
        return f"; --kv-cache-dtype fp8_e4m3, with an FP8 rotary part, would hold {other_tokens:,}"
    other_tokens = num_tokens * plain_bytes // packed_bytes
    return f"; --kv-cache-dtype fp8_ds_mla, with a 16-bit rotary part, would hold {other_tokens:,}"


def _indexer_bytes_per_token(model: torch.nn.Module) -> int:
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache  # Only a sparse model needs it.

    caches: list[Any] = [layer for layer in model.modules() if type(layer) is DeepseekV32IndexerCache]
    return sum(cache.head_dim for cache in caches)


def _layers_not_in_int4(model: torch.nn.Module) -> list[int]:
    """Of those that have experts, in all pipeline stages. Every rank must call it."""
    own_indices = []
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and not isinstance(own_method(layer), Int4Experts):
            own_indices.append(index_of_layer(layer.layer_name))
    pipeline = get_pp_group()
    indices_by_stage: list[Any] = [own_indices] * pipeline.world_size
    if pipeline.world_size > 1:
        torch.distributed.all_gather_object(indices_by_stage, own_indices, group=pipeline.cpu_group)
    return sorted(set().union(*indices_by_stage))


def _describe_experts(model: torch.nn.Module, wide_layers: list[int]) -> str:
    methods = [own_method(layer) for layer in model.modules() if isinstance(layer, RoutedExperts)]
    if not methods:
        return "none"
    int4_methods = [method for method in methods if isinstance(method, Int4Experts)]
    if not int4_methods:
        return f"as in the checkpoint, on {kernels_of(model).row()['experts']}"

    first = int4_methods[0]
    held_bytes = sum(method.held_bytes for method in int4_methods)
    source_bytes = sum(method.source_bytes for method in int4_methods)
    origin = "as in the checkpoint" if first.packed_source else f"{_describe_size(source_bytes - held_bytes)} saved"
    description = (
        f"INT4 in groups of {first.group_size}, {_describe_size(held_bytes)} on this rank, {origin}, "
        f"on {first.kernel_name}"
    )
    if wide_layers:
        return f"{description}; {describe_kept(wide_layers)}"
    return description


def _describe_size(num_bytes: int) -> str:
    if num_bytes >= _GIB // 4:
        return f"{num_bytes / _GIB:.2f} GiB"
    return f"{num_bytes / _MIB:.2f} MiB"
