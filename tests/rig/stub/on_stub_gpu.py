"""Configures engines and builds their layers on the meta device; writes what vLLM chose. Needs the stub driver.

A case is the arguments of an engine. It may also have `environment`, and `beats` for the GPU's table.
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed import _symmetric_memory
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_dp_group,
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import make_wna16_moe_kernel, make_wna16_moe_quant_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.flashinfer_mxint4_moe import is_flashinfer_mxint4_moe_available
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from attention_backends.selection import require_honoured
from engine_ext.loading.report import describe_other_format
from quant_methods.kernels.tuning import tiles as tuning

_FLASHINFERS_INT4 = "trtllm_mxint4_block_scale_moe"


def _on_meta(value):
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        return function(*map(_on_meta, args), **{name: _on_meta(value) for name, value in (kwargs or {}).items()})


class _Idle:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass


class _Shared:
    """Memory that every rank maps."""

    multicast_ptr = 0

    def __init__(self, storage):
        self.get_buffer = lambda *args: storage
        self.barrier = lambda: None


def _answer_for_the_driver():
    """What torch would ask the driver itself."""
    major, minor = current_platform.get_device_capability()
    properties = SimpleNamespace(
        name=current_platform.get_device_name(),
        major=major,
        minor=minor,
        multi_processor_count=132,
        total_memory=current_platform.get_device_total_memory(),
    )
    type(current_platform).device_count = classmethod(lambda cls: 8)
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.get_device_properties = lambda device=None: properties


@contextlib.contextmanager
def _as_a_worker():
    """Some models make streams, name the device of their buffers, or share memory between ranks."""
    with (
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle, current_device=lambda: "meta"),
        mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, synchronize=lambda: None),
        mock.patch.multiple(_symmetric_memory, empty=torch.empty, rendezvous=lambda storage, group: _Shared(storage)),
        torch.device("meta"),
        _OnMeta(),
    ):
        init_workspace_manager(torch.device("meta"))
        yield


def _build(config, folder):
    """The first rank's layers."""
    if not model_parallel_is_initialized():
        with set_current_vllm_config(VllmConfig()):
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel(backend="gloo")
    tensor, data = config.parallel_config.tensor_parallel_size, config.parallel_config.data_parallel_size
    with (
        mock.patch.object(get_tp_group(), "world_size", tensor),
        mock.patch.object(get_dp_group(), "world_size", data),
        mock.patch.object(get_ep_group(), "world_size", tensor * data),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        _as_a_worker(),
    ):
        return initialize_model(config)


def _schemes(model):
    """What each kind of layer was given, by its last name."""
    schemes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | RoutedExperts):
            method = getattr(layer, "scheme", None) or layer.quant_method
            schemes.setdefault(type(method).__name__, set()).add(name.rpartition(".")[2])
    return {scheme: sorted(names) for scheme, names in schemes.items()}


def _names(objects):
    return sorted({type(each).__name__ for each in objects})


def _experts(model):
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
    """Of a layer of experts on FlashInfer's INT4 kernel, if the sum of its experts' outputs is 1 before any factor."""
    import flashinfer.fused_moe

    def kernel(hidden_states, routed_scaling_factor, **others):
        return torch.full_like(hidden_states, routed_scaling_factor or 1.0)

    layer = next(layer for layer in model.modules() if isinstance(layer, RoutedExperts))
    method, scales = layer.quant_method, torch.ones(1, dtype=torch.bfloat16)
    layer.w13_weight = layer.w2_weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.uint8), requires_grad=False)
    tokens = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16)
    with set_current_vllm_config(config), mock.patch.object(flashinfer.fused_moe, _FLASHINFERS_INT4, kernel):
        formats = make_wna16_moe_quant_config(scales, scales, group_size=32, num_bits=4)
        method.moe_kernel = make_wna16_moe_kernel(formats, method.moe, method.experts_cls, method.wna16_backend)
        return float(method.apply_monolithic(layer, tokens, torch.zeros(1, layer.global_num_experts))[0, 0])


def choices(arguments, folder):
    config = EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    backends_imported = "vllm.v1.attention.backends.flashinfer" in sys.modules  # Until the first case is built.
    model = _build(config, folder)
    require_honoured(config, model)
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
        "shards_queries": getattr(attention, "use_shardq", False),
        "experts": experts,
        "flashinfers_output": _flashinfers_output(config, model) if "Mxint4" in str(experts) else None,
        "finds_scale": _finds_scale(config, model),
        "linear": _names(layer.quant_method for layer in model.modules() if isinstance(layer, LinearBase)),
        "schemes": _schemes(model),
        "bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "other_format": describe_other_format(model, 1_000_000),
    }


def outcome(case, folder):
    is_flashinfer_mxint4_moe_available.cache_clear()  # It reads the environment.
    with mock.patch.object(tuning, "TABLES", Path(folder)), mock.patch.dict(os.environ, case.pop("environment", {})):
        tuning.table_path(current_platform.get_device_name()).write_text(json.dumps({"beats": case.pop("beats", {})}))
        try:
            return choices(case, folder)
        except Exception as error:
            return str(error) if isinstance(error, ValueError) else traceback.format_exc()


if __name__ == "__main__":
    _answer_for_the_driver()
    registry._run_in_subprocess = lambda function: function()  # Saves importing vLLM again for each architecture.
    cases, found = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {name: outcome(case, folder) for name, case in json.loads(cases.read_text()).items()}
    found.write_text(json.dumps(outcomes))
