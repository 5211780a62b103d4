"""MLA's cache scale, folded into the weights, so that every backend sees a scale of 1.

Several of vLLM's MLA backends write with `k_scale` and read without it. None is needed: the latent leaves an RMS norm
and enters `kv_b_proj`, so a power of two that multiplies the one and divides the other changes no result, and moves the
latent into FP8's range. The rotary part of a key is cached as it is.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

_FP8_LARGEST = 448.0
# Some backends round the query to FP8 too, after `kv_b_proj` has shrunk it by the factor. Latents of this size leave
# both clear of FP8's subnormals.
_LATENT_RMS = 2.0
_FP16_LARGEST_FACTOR = 64.0  # Beyond it, `kv_b_proj` would lose digits among FP16's subnormals.

# The parameters of `kv_b_proj` that can take the factor, each with the power of it by which they are multiplied.
# A format's outermost scale comes first.
_WEIGHT_POWERS = {
    "weight_scale_2": -1,
    "weight_global_scale": 1,
    "weight_scale_inv": -1,
    "weight_scale": -1,
    "scales": -1,
    "weight": -1,
}
_STATIC_INPUT_POWERS = {"input_scale": 1, "input_global_scale": -1}


def is_mla(layer: torch.nn.Module) -> bool:
    """Not every model's MLA layer is an `MLAAttention`."""
    return isinstance(layer, AttentionLayerBase) and hasattr(layer, "kv_b_proj") and hasattr(layer, "_k_scale")


def latent_factor(layer: Any) -> float:
    """How much larger than the checkpoint's an MLA layer's cached latents are."""
    return vars(layer).get("snug_latent_factor", 1.0)


def stored_scale(layer: Any) -> float:
    """The checkpoint's `k_scale`, before vLLM has processed the layer."""
    loaded = dict(layer.named_parameters(recurse=False)).get("k_scale")
    return float(loaded.max()) if loaded is not None and loaded.max() > 0 else 1.0


def keep_unit_scales(layer: Any) -> None:
    """Now, and after every later load: vLLM ends each with the layer's own hook."""
    if "process_weights_after_loading" in vars(layer):
        return
    stock = weakref.WeakMethod(layer.process_weights_after_loading)

    def process_weights_after_loading() -> None:
        hook: Any = stock()
        set_default_quant_scales(hook.__self__)
        hook()

    layer.process_weights_after_loading = process_weights_after_loading
    if layer._k_scale_float != 1.0:  # A loader has processed the layer already.
        layer.process_weights_after_loading()


def fold_scales(model: torch.nn.Module, scales: dict[Any, float]) -> None:
    """For weights that are loaded but not yet laid out for their kernels. `scales` is by MLA layer.

    A layer that cannot take a factor exactly keeps the checkpoint's latents.
    """
    if any(vars(layer).get("kv_sharing_target_layer_name") for layer in scales):  # One latent has several readers.
        return
    owners = (dict(module.named_children()) for module in model.modules())
    norms = {own["kv_b_proj"]: own["kv_a_layernorm"] for own in owners if {"kv_b_proj", "kv_a_layernorm"} <= own.keys()}
    for layer, scale in scales.items():
        norm, powers = norms.get(layer.kv_b_proj), _powers(layer.kv_b_proj)
        if scale == 1.0 or norm is None or not powers:
            continue
        factor = factor_for(scale, norm.get_parameter("weight"))
        if factor == 1.0:
            continue
        layer.snug_latent_factor = factor
        _multiply(norm, {"weight": factor})
        _multiply(layer.kv_b_proj, {name: factor**power for name, power in powers.items()})


def factor_for(scale: float, norm_weight: torch.Tensor) -> float:
    """The power of two that goes from 1 towards 1 / scale, but no further than does good."""
    weight = norm_weight.detach().float()
    if not weight.any() or not weight.isfinite().all():
        return 1.0
    largest_latent = math.sqrt(len(weight)) * float(weight.abs().max())  # No input can give a larger one.
    best = min(_FP8_LARGEST / largest_latent, _LATENT_RMS / float(weight.square().mean().sqrt()))
    if norm_weight.dtype == torch.float16:
        best = min(best, _FP16_LARGEST_FACTOR)
    _, median, _ = sorted([1.0, 1 / scale, best])
    return 2.0 ** math.floor(math.log2(median))


def fold_into_adapters(layers: Iterable[Any]) -> None:
    """A LoRA adapter of `kv_b_proj` reads the latent too. For MLA layers, after vLLM has wrapped their projections."""
    for layer in layers:
        if latent_factor(layer) != 1.0 and hasattr(layer.kv_b_proj, "set_lora"):
            projection = layer.kv_b_proj
            projection.set_lora = functools.partial(_set_lora, projection.set_lora, latent_factor(layer))


def _set_lora(stock: Any, factor: float, index: int, lora_a: torch.Tensor, lora_b: torch.Tensor) -> None:
    stock(index, lora_a / factor, lora_b)


def _powers(projection: Any) -> dict[str, int]:
    """Empty for a format whose only scales have 8 bits, and for a weight that was quantized as it loaded."""
    parameters = dict(projection.named_parameters(recurse=False))
    wide = {name for name, value in parameters.items() if value.is_floating_point() and value.element_size() > 1}
    carrier = next((name for name in _WEIGHT_POWERS if name in wide), None)
    if carrier is None or projection.quant_method.uses_meta_device:
        return {}
    inputs = {name: power for name, power in _STATIC_INPUT_POWERS.items() if name in wide}
    return {carrier: _WEIGHT_POWERS[carrier]} | inputs


def _multiply(module: torch.nn.Module, factors: dict[str, float]) -> None:
    """The parameters as they are, and whatever is loaded into them later."""
    for name, factor in factors.items():
        parameter: Any = module.get_parameter(name)
        parameter.data.mul_(factor)
        stock = parameter.weight_loader if hasattr(parameter, "weight_loader") else default_weight_loader
        parameter.weight_loader = _multiplying(stock, factor)
    with parameter.device:
        record_metadata_for_reloading(module)  # A layerwise reload takes its loaders from this record.


def _multiplying(stock: Any, factor: float) -> Any:
    # vLLM's record of a loader lasts as long as its layer does, so it must not keep the layer alive.
    find_stock: Any = weakref.WeakMethod(stock) if inspect.ismethod(stock) else lambda: stock

    def weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return find_stock()(param, loaded_weight.float() * factor, *args, **kwargs)

    return weight_loader
