"""Configures engines, builds their layers on the meta device, and writes what vLLM chose. Needs the stub driver.

    python -m rig.stub.on_stub_gpu CASES.json FOUND.json

Each case is the arguments of an engine. It may also have `environment`, and `beats` for the GPU's table.
"""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import make_wna16_moe_kernel, make_wna16_moe_quant_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.flashinfer_mxint4_moe import is_flashinfer_mxint4_moe_available
from vllm.platforms import current_platform

from attention_backends.selection import require_honoured
from engine_ext.extend.releases import has_kv_checksum
from engine_ext.guard.worker.layers import _is_by_slot
from engine_ext.loading.report import describe_other_format
from quant_methods.kernels.tuning import tiles
from quant_methods.options import read_options

from rig.stub.meta_models import build_model, prepare_process

_FLASHINFERS_INT4 = "trtllm_mxint4_block_scale_moe"


def _schemes(model):
    """For each quantization scheme or method, the last names of the layers that have it."""
    schemes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | RoutedExperts):
            method = getattr(layer, "scheme", None) or layer.quant_method  # Only compressed-tensors has schemes.
            schemes.setdefault(type(method).__name__, set()).add(name.rpartition(".")[2])
    return {scheme: sorted(names) for scheme, names in schemes.items()}


def _names(objects):
    return sorted({type(each).__name__ for each in objects})


def _experts(model):
    """The names of the experts' methods, and then that of the first one's kernel, or None if it names none."""
    methods = [layer.quant_method for layer in model.modules() if isinstance(layer, RoutedExperts)]
    if not methods:
        return None
    kernel = getattr(methods[0], "experts_cls", None)
    return [*_names(methods), kernel and kernel.__name__]


def _finds_scale(config, model):
    """Whether a checkpoint's `k_scale` has a parameter to go to."""
    stem = next((name for name, _ in model.named_modules() if name.endswith("self_attn")), None)
    if stem is None or config.quant_config is None:
        return False
    (name,) = config.quant_config.get_cache_scale_mapper().apply_list([f"{stem}.k_scale"])
    return name in dict(model.named_parameters())


def _flashinfers_output(config, model):
    """What a layer gives on FlashInfer's INT4 kernel, if its experts' outputs add up to 1 before any factor."""
    import flashinfer.fused_moe

    def kernel(hidden_states, routed_scaling_factor, **others):
        return torch.full_like(hidden_states, routed_scaling_factor or 1.0)

    layer = next(layer for layer in model.modules() if isinstance(layer, RoutedExperts))
    method = layer.quant_method
    scales = torch.ones(1, dtype=torch.bfloat16)
    codes = torch.nn.Parameter(torch.zeros(1, dtype=torch.uint8), requires_grad=False)
    layer.w13_weight = codes
    layer.w2_weight = codes
    tokens = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16)
    with set_current_vllm_config(config), mock.patch.object(flashinfer.fused_moe, _FLASHINFERS_INT4, kernel):
        formats = make_wna16_moe_quant_config(scales, scales, group_size=32, num_bits=4)
        method.moe_kernel = make_wna16_moe_kernel(formats, method.moe, method.experts_cls, method.wna16_backend)
        output = method.apply_monolithic(layer, tokens, torch.zeros(1, layer.global_num_experts))
    return float(output[0, 0])


def choices(arguments):
    config = EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    # This says something only in the first case, since building any model imports the backends.
    backends_imported = "vllm.v1.attention.backends.flashinfer" in sys.modules
    model = build_model(config)
    require_honoured(read_options(config.additional_config), model)
    layers = [layer for layer in model.modules() if isinstance(layer, AttentionLayerBase)]
    attention = next(layer for layer in layers if hasattr(layer, "kv_cache_dtype"))
    experts = _experts(model)
    return {
        "platform": type(current_platform).__name__,
        "quantization": config.model_config.quantization,
        "backends_imported": backends_imported,
        "quant_config": type(config.quant_config).__name__,
        "drafters_quantization": drafter and drafter.quantization,
        "worker": config.parallel_config.worker_cls,
        "scheduler": config.scheduler_config.scheduler_cls,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "extensible": config.cache_config.enable_extensible_kv_cache,
        "all2all": config.parallel_config.all2all_backend,
        "fp8_prefill": config.attention_config.use_prefill_query_quantization,
        "additional_config": config.additional_config,
        "attention": [attention.get_attn_backend().__name__, attention.kv_cache_dtype],
        "backends": sorted({layer.get_attn_backend().__name__ for layer in layers}),
        "kv_checksum": config.kv_transfer_config and has_kv_checksum(config.kv_transfer_config),
        "is_by_slot": _is_by_slot(
            attention.get_attn_backend().customize_spec(attention.get_kv_cache_config(config).spec)
        ),
        "shards_queries": getattr(attention, "use_shardq", False),  # Only MLA has it.
        "experts": experts,
        "flashinfers_output": _flashinfers_output(config, model) if "Mxint4" in str(experts) else None,
        "finds_scale": _finds_scale(config, model),
        "linear": _names(layer.quant_method for layer in model.modules() if isinstance(layer, LinearBase)),
        "schemes": _schemes(model),
        "other_format": describe_other_format(model, 1_000_000),
    }


def outcome(case, scratch):
    """The choices, or the message of a refusal, or the traceback of any other error."""
    environment = case.pop("environment", {})
    table = {"beats": case.pop("beats", {})}
    is_flashinfer_mxint4_moe_available.cache_clear()  # It reads the environment.
    with mock.patch.object(tiles, "TABLES", Path(scratch)), mock.patch.dict(os.environ, environment):
        tiles.table_path(current_platform.get_device_name()).write_text(json.dumps(table))
        try:
            return choices(case)
        except ValueError as error:
            return str(error)
        except Exception:
            return traceback.format_exc()


def main():
    cases_file, found_file = map(Path, sys.argv[1:])
    prepare_process()
    cases = json.loads(cases_file.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = {name: outcome(case, scratch) for name, case in cases.items()}
    found_file.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
