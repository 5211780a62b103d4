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

from attention_backends.kernels.e4m3 import FP8_MAX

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
# Static scales of the input, which must follow the latent.
_STATIC_INPUT_POWERS = {"input_scale": 1, "input_global_scale": -1}


def is_mla(layer: torch.nn.Module) -> bool:
    """Told by its attributes, because some models, such as Kimi K3, have an MLA layer that is no `MLAAttention`."""
    return isinstance(layer, AttentionLayerBase) and hasattr(layer, "kv_b_proj") and hasattr(layer, "_k_scale")


def latent_factor(layer: Any) -> float:
    """How much larger than the checkpoint's an MLA layer's cached latents are."""
    return vars(layer).get("snug_latent_factor", 1.0)


def has_factor(layer: Any) -> bool:
    """Whether a factor was chosen for the layer, which may have come out as 1."""
    return "snug_latent_factor" in vars(layer)


def stored_scale(layer: Any) -> float:
    """The checkpoint's `k_scale`, before vLLM has processed the layer."""
    loaded = dict(layer.named_parameters(recurse=False)).get("k_scale")
    if loaded is not None and loaded.max() > 0:  # It stays negative if the checkpoint has none.
        return float(loaded.max())
    return 1.0


def keep_unit_scales(layer: Any) -> None:
    """Sets the layer's scales to 1, now and after every later load. vLLM ends each load with the hook wrapped here."""
    is_wrapped = "process_weights_after_loading" in vars(layer)
    if is_wrapped:
        return
    find_stock_hook = weakref.WeakMethod(layer.process_weights_after_loading)  # The layer must not keep itself alive.

    def process_weights_after_loading() -> None:
        stock_hook: Any = find_stock_hook()
        set_default_quant_scales(stock_hook.__self__)
        stock_hook()

    layer.process_weights_after_loading = process_weights_after_loading
    if layer._k_scale_float != 1.0:  # A loader has processed the layer already.
        layer.process_weights_after_loading()


def fold_scales(model: torch.nn.Module, scales: dict[Any, float | None]) -> None:
    """Folds each MLA layer's scale into weights that are loaded, but not yet laid out for their kernels.

    A scale of None is fitted to the norm's weight. A layer that cannot take a factor exactly keeps the checkpoint's
    latents.
    """
    if any(layer.kv_sharing_target_layer_name for layer in scales):  # One latent then has several readers.
        return
    norms = _norms_by_projection(model)
    for layer, scale in scales.items():
        norm = norms.get(layer.kv_b_proj)
        powers = _powers_of(layer.kv_b_proj)
        if scale == 1.0 or norm is None or not powers:
            continue
        factor = factor_for(scale, norm.get_parameter("weight"))
        layer.snug_latent_factor = factor
        if factor == 1.0:
            continue
        _multiply_parameters(norm, {"weight": factor})
        _multiply_parameters(layer.kv_b_proj, {name: factor**power for name, power in powers.items()})


def factor_for(scale: float | None, norm_weight: torch.Tensor) -> float:
    """The power of two that goes from 1 towards 1 / scale, but no further than does good. With no scale, the best.

    The norm's weight alone decides the latent's range, so the best factor needs no tokens.
    """
    weight = norm_weight.detach().to("cpu", torch.float64)  # So that every machine comes to the same power.
    if not weight.any() or not weight.isfinite().all():
        return 1.0
    largest_latent = math.sqrt(len(weight)) * float(weight.abs().max())  # No input can give a larger one.
    latent_rms = float(weight.square().mean().sqrt())
    best = min(FP8_MAX / largest_latent, _LATENT_RMS / latent_rms)
    if norm_weight.dtype == torch.float16:
        best = min(best, _FP16_LARGEST_FACTOR)
    if scale is not None:
        _, best, _ = sorted([1.0, 1 / scale, best])
    return 2.0 ** math.floor(math.log2(best))


def fold_into_adapters(layers: Iterable[Any]) -> None:
    """Makes a LoRA adapter of `kv_b_proj`, which reads the latent too, divide by the factor.

    It takes MLA layers, after vLLM has wrapped their projections.
    """
    for layer in layers:
        factor = latent_factor(layer)
        if factor == 1.0:
            continue
        from vllm.lora.layers import BaseLayerWithLoRA  # Most models have no factor, and need not import this.

        projection = layer.kv_b_proj
        if isinstance(projection, BaseLayerWithLoRA):
            projection.set_lora = functools.partial(_set_lora, projection.set_lora, factor)


def _set_lora(stock: Any, factor: float, index: int, lora_a: torch.Tensor, lora_b: torch.Tensor) -> None:
    stock(index, lora_a / factor, lora_b)


def _norms_by_projection(model: torch.nn.Module) -> dict[torch.nn.Module, torch.nn.Module]:
    """The norm that makes the latent for each `kv_b_proj`. The two are children of one module."""
    norms = {}
    for module in model.modules():
        children = dict(module.named_children())
        if "kv_b_proj" in children and "kv_a_layernorm" in children:
            norms[children["kv_b_proj"]] = children["kv_a_layernorm"]
    return norms


def _powers_of(projection: Any) -> dict[str, int]:
    """The projection's parameters that are to take the factor, each with its power.

    There are none in a format whose only scales have 8 bits, or in a weight that was quantized as it loaded.
    """
    wide_floats = {
        name
        for name, parameter in projection.named_parameters(recurse=False)
        if parameter.is_floating_point() and parameter.element_size() > 1
    }
    outermost = next((name for name in _WEIGHT_POWERS if name in wide_floats), None)
    if outermost is None or projection.quant_method.uses_meta_device:
        return {}
    input_powers = {name: power for name, power in _STATIC_INPUT_POWERS.items() if name in wide_floats}
    return {outermost: _WEIGHT_POWERS[outermost]} | input_powers


def _multiply_parameters(module: torch.nn.Module, factors: dict[str, float]) -> None:
    """Multiplies the parameters as they are, and whatever is loaded into them later."""
    for name, factor in factors.items():
        parameter: Any = module.get_parameter(name)
        parameter.data.mul_(factor)
        # By vLLM's design, a parameter has a loader only if the default will not do.
        stock_loader = getattr(parameter, "weight_loader", default_weight_loader)
        parameter.weight_loader = _multiplying_loader(stock_loader, factor)
    with parameter.device:
        record_metadata_for_reloading(module)  # A layerwise reload takes its loaders from this record.


def _multiplying_loader(stock_loader: Any, factor: float) -> Any:
    # vLLM's record of a loader lasts as long as its layer does, so it must not keep the layer alive.
    find_stock_loader: Any = (
        weakref.WeakMethod(stock_loader) if inspect.ismethod(stock_loader) else lambda: stock_loader
    )

    def weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return find_stock_loader()(param, loaded_weight.float() * factor, *args, **kwargs)

    return weight_loader
