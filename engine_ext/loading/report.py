"""The start-up message, which says what is on."""

from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from engine_ext.extend.cache_format import obstacle_to_fp8
from engine_ext.loading.calibration import digest_of
from engine_ext.loading.worker import LoadingWorker
from quant_methods.experts.int4 import Int4Experts
from quant_methods.formats import DS_MLA_ROW_BYTES
from quant_methods.options import NAME

logger = init_logger(f"vllm.{NAME}")


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.2f} MiB"


def _describe_experts(model: torch.nn.Module) -> str:
    methods = [layer.quant_method for layer in model.modules() if isinstance(layer, RoutedExperts)]
    methods = [getattr(method, "old_quant_method", method) for method in methods]  # Under LoRA's wrapper.
    int4 = [method for method in methods if isinstance(method, Int4Experts)]
    if not int4:
        return f"as in the checkpoint, on {type(methods[0]).__name__}" if methods else "none"
    held = sum(method.held_bytes for method in int4)
    source = sum(method.source_bytes for method in int4)
    first = int4[0]
    origin = "as in the checkpoint" if first.packed_source else f"{_size(source - held)} saved"
    return f"INT4 in groups of {first.group_size}, {_size(held)} on this rank, {origin}, on {first.kernel_name}"


def describe_other_format(model: Any, tokens: int) -> str:
    """Sparse MLA has two FP8 formats on a GPU."""
    layers = [layer for layer in model.modules() if isinstance(layer, MLAAttention) and layer.impl.is_sparse]
    if not layers or not current_platform.is_cuda() or not layers[0].kv_cache_dtype.startswith("fp8"):
        return ""
    if not layers[0].qk_rope_head_dim:  # The formats differ in the rotary part.
        return ""
    index_bytes = sum(layer.head_dim for layer in model.modules() if type(layer).__name__ == "DeepseekV32IndexerCache")
    plain, packed = (len(layers) * row + index_bytes for row in (layers[0].head_size, DS_MLA_ROW_BYTES))
    if layers[0].kv_cache_dtype != "fp8_ds_mla":
        return f"; --kv-cache-dtype fp8_ds_mla, with a 16-bit rotary part, would hold {tokens * plain // packed:,}"
    return f"; --kv-cache-dtype fp8_e4m3, with an FP8 rotary part, would hold {tokens * packed // plain:,}"


class ReportingWorker(LoadingWorker):
    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if not self.cache_config.enable_extensible_kv_cache:
            self.finish_start_up()
        return times

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        self.finish_start_up()  # An extensible cache has its size only now.

    def describe_guard(self) -> str:
        return "off"

    def _describe_cache(self) -> str:
        cache = self.model_runner.kv_cache_config
        if not cache.kv_cache_groups:
            return "none"
        tokens, _ = get_kv_cache_capacity(self.vllm_config, cache)
        layers = [layer for layer in self.get_model().modules() if isinstance(layer, AttentionLayerBase)]
        backends = " and ".join(sorted({layer.get_attn_backend().__name__ for layer in layers}))
        dtype = self.cache_config.cache_dtype
        if dtype == "auto":
            dtype = str(self.model_config.dtype).removeprefix("torch.")
        if digest := digest_of(self.vllm_config):
            dtype += f", calibrated ({digest[:8]})"
        text = f"{dtype}, {tokens:,} tokens, on {backends}"
        if obstacle := obstacle_to_fp8(self.vllm_config):
            return f"{text}; not FP8, because {obstacle}"
        return text + describe_other_format(self.get_model(), tokens)

    def _describe_pool(self) -> str:
        role = self.options.role
        return "" if role == "both" else f"\n  pool:    {role}, {get_kv_transfer_group().connector_worker.describe()}"

    def finish_start_up(self) -> None:
        if self.rank == 0:
            logger.info(
                "snug is on.\n  experts: %s\n  cache:   %s\n  guard:   %s%s",
                _describe_experts(self.get_model()),
                self._describe_cache(),
                self.describe_guard(),
                self._describe_pool(),
            )
