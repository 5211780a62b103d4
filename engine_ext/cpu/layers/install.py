"""Puts snug's CPU kernels under the layers that a model needs, and refuses a model that has others."""

import functools
import importlib

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase

from engine_ext.cpu.layers.recurrent import OnCpuRecurrence
from quant_methods.formats import GPT_OSS_METHOD

# The models that call CUDA kernels in their own code, and not through vLLM's common layers.
_OWN_KERNELS = {
    "KimiLinearForCausalLM": "kimi_linear",
    "Glm5NextForCausalLM": "glm_flash",
    "Glm5NextForConditionalGeneration": "glm_flash",
}


@functools.cache
def _install(module_name: str) -> None:
    """The imports of each take a second or so."""
    importlib.import_module(f"{__package__}.{module_name}").install()


def install_layers_for(model: ModelConfig) -> None:
    """It must run before the model is built."""
    _install("dense")
    if model.use_mla:
        _install("indexer")
    if model.quantization == GPT_OSS_METHOD:
        _install("mxfp4")
    if model.is_hybrid or model.is_attention_free:
        _install("hybrids")
    if model.architecture in _OWN_KERNELS:
        _install(_OWN_KERNELS[model.architecture])


def require_cpu_layers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, MambaBase) and not isinstance(layer, OnCpuRecurrence):
            raise ValueError(
                f"snug's CPU platform does not support {type(layer).__name__} layers; serve this model on a GPU."
            )
