"""Applies a calibration to vLLM's attention layers. It comes before the backend, so it works around any kernel."""

from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from attention_backends.kernels.keys import reference
from attention_backends.latent_scales import is_mla
from quant_methods.formats import FP8_CACHES
from quant_methods.offline.calibration.file import Calibration, LayerCalibration
from quant_methods.options import CALIBRATION_OFF


class CalibratedAttention(Attention):
    transform = staticmethod(reference.transform)

    def forward(self, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward(*self.transform(query, key, self.key_mean, self.key_matrices), *args, **kwargs)

    def process_weights_after_loading(self) -> None:
        """A reload brings back the checkpoint's own scales, which are not those of the transformed keys."""
        super().process_weights_after_loading()
        _set_scales(self, self.calibrated_scales)


def _set_scales(layer: Any, scales: list[float]) -> None:
    """A 16-bit layer only keeps them, for the blocks that it hands to or takes from an FP8 pool."""
    for part, scale in zip("qkv", scales, strict=True):
        if hasattr(layer, f"{part}_scale"):
            getattr(layer, f"{part}_scale").data.fill_(scale)
        else:
            value = torch.tensor(scale, device=layer._k_scale.device)
            setattr(layer, f"{part}_scale", torch.nn.Parameter(value, requires_grad=False))
        if layer.kv_cache_dtype in FP8_CACHES:
            getattr(layer, f"_{part}_scale").fill_(scale)
            setattr(layer, f"_{part}_scale_float", scale)
            if part != "q":
                getattr(layer, f"_{part}_scale_cpu").fill_(scale)


def _set_transform(layer: Attention, mean: torch.Tensor, matrices: torch.Tensor) -> None:
    """With more ranks than key heads, several ranks hold each head."""
    (heads, size), ranks = mean.shape, get_tensor_model_parallel_world_size()
    notices_centring = layer.has_sink or getattr(layer.impl, "logits_soft_cap", getattr(layer.impl, "soft_cap", 0))
    obstacles = {
        "is of a kind of its own": type(layer) is not Attention or layer.kv_cache_update_bypass,
        "shares another's cache": layer.kv_sharing_target_layer_name is not None,
        "has other heads": (layer.num_kv_heads, layer.head_size) != (max(heads // ranks, 1), size),
        "has sinks or a soft cap, and the keys are centred": notices_centring and mean.any(),
    }
    if obstacle := next((text for text, present in obstacles.items() if present), None):
        raise ValueError(f"The calibration cannot apply: {layer.layer_name} {obstacle}; pass {CALIBRATION_OFF}.")
    first = get_tensor_model_parallel_rank() * heads // ranks
    for name, tensor in {"key_mean": mean, "key_matrices": matrices}.items():
        own = tensor.narrow(tensor.ndim // 2 - 1, first, layer.num_kv_heads)
        layer.register_buffer(name, own.to(layer._k_scale.device, layer.dtype).contiguous(), persistent=False)
    layer.__class__ = CalibratedAttention
    if layer.key_mean.is_cpu:
        from attention_backends.kernels.keys import cpu

        layer.transform = cpu.transform


def _entry(layer: Any, calibration: Calibration) -> LayerCalibration:
    own = calibration.layers.get(extract_layer_index(layer.layer_name))
    if own is None or is_mla(layer) != (own.key_mean is None):
        raise ValueError(f"The calibration has nothing for {layer.layer_name}; make it again with snug calibrate.")
    return own


def calibrated_latent_scale(layer: Any, calibration: Calibration) -> float:
    """All that a calibration has for an MLA layer."""
    _, key_scale, _ = _entry(layer, calibration).scales.tolist()
    return key_scale


def calibrate(model: torch.nn.Module, calibration: Calibration) -> None:
    """Its GQA layers."""
    for layer in model.modules():
        if isinstance(layer, Attention) and layer.attn_type == "decoder":
            own: Any = _entry(layer, calibration)
            layer.calibrated_scales = own.scales.tolist()
            _set_scales(layer, layer.calibrated_scales)
            _set_transform(layer, own.key_mean, torch.stack([own.query_matrix, own.key_matrix]))
