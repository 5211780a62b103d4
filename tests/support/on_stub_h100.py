"""Configures engines and builds their layers on the meta device; prints what vLLM chose. Needs the stub driver."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from attention_backends.selection import require_honoured
from engine_ext.report import describe_other_format
from quant_methods.kernels import tuning


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        moved = {"device": "meta"} if "cuda" in str((kwargs or {}).get("device")) else {}
        return function(*args, **(kwargs or {}) | moved)


@contextlib.contextmanager
def _without_a_driver():
    """Some models make streams, and name the device of their buffers."""
    with (
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock, current_device=lambda: "meta"),
        mock.patch.object(torch.accelerator, "current_device_index", return_value=0),
        mock.patch.object(type(current_platform), "num_compute_units", return_value=132),
        _OnMeta(),
    ):
        init_workspace_manager(torch.device("meta"))
        yield


def _details(config, model):
    layers = list(model.modules())
    stem = next(name for name, _ in model.named_modules() if name.endswith("self_attn"))
    return {
        "linear": sorted({type(layer.quant_method).__name__ for layer in layers if isinstance(layer, LinearBase)}),
        "all_experts": sorted(
            {type(layer.quant_method).__name__ for layer in layers if isinstance(layer, RoutedExperts)}
        ),
        "backends": sorted(
            {layer.get_attn_backend().__name__ for layer in layers if isinstance(layer, AttentionLayerBase)}
        ),
        "bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "finds_scale": config.quant_config.get_cache_scale_mapper().apply_list([f"{stem}.k_scale"])[0]
        in dict(model.named_parameters()),
        "other_format": describe_other_format(model, 1_000_000),
    }


def _schemes(model):
    """What vLLM's own methods made of each layer, by its last name."""
    schemes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | RoutedExperts):
            method = getattr(layer, "scheme", None) or layer.quant_method
            schemes.setdefault(type(method).__name__, set()).add(name.rpartition(".")[2])
    return {scheme: sorted(names) for scheme, names in schemes.items()}


def choices(arguments, folder):
    detailed, schemes = arguments.pop("detailed", False), arguments.pop("schemes", False)
    config = EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
    if drafter := config.speculative_config and config.speculative_config.draft_model_config:
        return [config.model_config.quantization, drafter.quantization]
    with set_current_vllm_config(config):
        if not model_parallel_is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel(backend="gloo")
        ranks = mock.patch.object(get_tp_group(), "world_size", config.parallel_config.tensor_parallel_size)
        with ranks, set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), _without_a_driver():
            model = initialize_model(config)
    require_honoured(config, model)
    if schemes:
        return _schemes(model)
    layers = list(model.modules())
    attention = next(layer for layer in layers if isinstance(layer, Attention | MLAAttention))
    experts = next(layer for layer in layers if isinstance(layer, RoutedExperts)).quant_method
    return {
        "platform": type(current_platform).__name__,
        "quantization": config.model_config.quantization,
        "worker": config.parallel_config.worker_cls,
        "scheduler": config.scheduler_config.scheduler_cls,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "extensible": config.cache_config.enable_extensible_kv_cache,
        "attention": [attention.attn_backend.__name__, attention.kv_cache_dtype],
        "experts": [type(experts).__name__, getattr(experts, "kernel_name", None)],
    } | (_details(config, model) if detailed else {})


def outcome(arguments, folder):
    """`beats` is put into the H100's table."""
    with mock.patch.object(tuning, "TABLES", Path(folder)):
        tuning.table_path("NVIDIA H100 80GB HBM3").write_text(json.dumps({"beats": arguments.pop("beats", {})}))
        try:
            return choices(arguments, folder)
        except ValueError as error:
            return str(error)


if __name__ == "__main__":
    type(current_platform).device_count = classmethod(lambda cls: 8)  # torch would ask the driver itself.
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({name: outcome(arguments, folder) for name, arguments in json.loads(sys.argv[1]).items()}))
