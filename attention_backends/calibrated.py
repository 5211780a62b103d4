"""Applies a calibration to vLLM's attention layers.

The queries and keys are transformed before they reach the backend, so a calibration works with any kernel.
"""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from attention_backends.kernels.int4.codec import rotate
from attention_backends.key_transform import Transform, transform_for
from attention_backends.latent_scales import is_mla
from quant_methods.formats import FP8_CACHES
from quant_methods.offline.calibration.file import Calibration, LayerCalibration
from quant_methods.options import CALIBRATION_OFF


class CalibratedAttention(Attention):
    """What a calibrated GQA layer becomes. `calibrate` gives it its attributes and then changes its class."""

    calibrated_scales: list[float]  # Of the queries, the keys and the values.
    calibration: Calibration  # That of the whole model, with every rank's heads.
    key_mean: torch.Tensor  # [key heads, head size]
    key_matrices: torch.Tensor  # [2, key heads, head size, head size]: for the queries, and then for the keys.
    transform: Transform

    def forward(self, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        query, key = self.transform(query, key, self.key_mean, self.key_matrices)
        return super().forward(query, key, *args, **kwargs)

    def process_weights_after_loading(self) -> None:
        """A reload brings back the checkpoint's own scales, which are not those of the transformed keys."""
        super().process_weights_after_loading()
        _set_scales(self, self.calibrated_scales)


class CalibratedChunkedAttention(CalibratedAttention, ChunkedLocalAttention):
    pass


# vLLM's other subclasses of `Attention` have a `forward` of their own, or another use for their keys.
CALIBRATED_CLASSES = {Attention: CalibratedAttention, ChunkedLocalAttention: CalibratedChunkedAttention}


def calibrate(model: torch.nn.Module, calibration: Calibration) -> None:
    """Applies the calibration to the model's GQA layers. MLA's take theirs through latent_scales.py."""
    for layer in model.modules():
        if isinstance(layer, Attention) and layer.attn_type == "decoder":
            entry = _entry_for(layer, calibration)
            layer.calibrated_scales = entry.scales.tolist()
            _set_scales(layer, layer.calibrated_scales)
            _set_transform(layer, entry)
            layer.calibration = calibration


def rotate_keys(layer: Attention) -> None:
    """For a drafter's layer, which no fit covers. In 4 bits, a key's large channels would drown its others."""
    num_heads = layer.num_kv_heads * get_tensor_model_parallel_world_size()
    matrices = rotate(torch.eye(layer.head_size)).expand(num_heads, -1, -1)
    layer.calibrated_scales = [1.0, 1.0, 1.0]
    _set_transform(layer, LayerCalibration(torch.ones(3), torch.zeros(num_heads, layer.head_size), matrices, matrices))


def is_calibrated(layer: torch.nn.Module) -> bool:
    return isinstance(layer, CalibratedAttention) and not layer.is_draft_layer


def applied_calibration(config: VllmConfig) -> Calibration | None:
    """The calibration that this rank's GQA layers have, whether from a file or from the fit at start-up."""
    for layer in config.compilation_config.static_forward_context.values():
        if is_calibrated(layer):
            return layer.calibration
    return None


def calibrated_latent_scale(layer: Any, calibration: Calibration) -> float:
    """The scale of an MLA layer's latents, which is all that the layer takes from a calibration."""
    _, key_scale, _ = _entry_for(layer, calibration).scales.tolist()
    return key_scale


def _entry_for(layer: Any, calibration: Calibration) -> LayerCalibration:
    entry = calibration.layers.get(extract_layer_index(layer.layer_name))
    # An entry without a transform of the keys was made for MLA.
    if entry is None or is_mla(layer) != (entry.key_mean is None):
        raise ValueError(f"The calibration has nothing for {layer.layer_name}; make it again with snug calibrate.")
    return entry


def _set_scales(layer: Attention, scales: list[float]) -> None:
    """A layer with a 16-bit cache only keeps them, for the blocks that it hands to or takes from an FP8 pool."""
    q_scale, k_scale, v_scale = scales
    _set_stored_scale(layer, "q_scale", q_scale)
    _set_stored_scale(layer, "k_scale", k_scale)
    _set_stored_scale(layer, "v_scale", v_scale)
    if layer.kv_cache_dtype not in FP8_CACHES:
        return
    # vLLM keeps the scales in use in three forms, and each backend reads one of them.
    layer._q_scale.fill_(q_scale)
    layer._k_scale.fill_(k_scale)
    layer._v_scale.fill_(v_scale)
    layer._q_scale_float = q_scale
    layer._k_scale_float = k_scale
    layer._v_scale_float = v_scale
    layer._k_scale_cpu.fill_(k_scale)
    layer._v_scale_cpu.fill_(v_scale)


def _set_stored_scale(layer: Attention, name: str, scale: float) -> None:
    """Sets the parameter into which a checkpoint's scale loads. Only some quantization methods make one."""
    if hasattr(layer, name):
        getattr(layer, name).data.fill_(scale)
    else:
        value = torch.tensor(scale, device=layer._k_scale.device)
        layer.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))


def soft_cap_of(layer: Attention) -> float | None:
    """It is no part of vLLM's interface for a backend. Those that apply one keep it under this name."""
    return getattr(layer.impl, "logits_soft_cap", None) or None


def may_centre(layer: Attention) -> bool:
    """Centring the keys moves all of a query's scores by one amount, which only a plain softmax ignores."""
    return not layer.has_sink and soft_cap_of(layer) is None


def is_bypassed(layer: Attention) -> bool:
    """Whether the model has said that it writes the layer's cache itself, before `forward` sees the keys."""
    return layer.kv_cache_update_bypass or layer.backend is AttentionBackendEnum.HPC_ATTN


def _obstacle(layer: Attention, key_mean: torch.Tensor) -> str | None:
    """Why the layer cannot take the transform, or None if it can."""
    kv_heads, head_size = key_mean.shape
    kv_heads_per_rank = max(kv_heads // get_tensor_model_parallel_world_size(), 1)
    if type(layer) not in CALIBRATED_CLASSES or is_bypassed(layer):
        return "is of a kind of its own"
    if layer.kv_sharing_target_layer_name is not None:
        return "shares another's cache"
    if layer.num_kv_heads != kv_heads_per_rank or layer.head_size != head_size:
        return "has other heads"
    if key_mean.any() and not may_centre(layer):
        return "has sinks or a soft cap, and the keys are centred"
    return None


def _set_transform(layer: Attention, entry: LayerCalibration) -> None:
    assert entry.key_mean is not None
    assert entry.query_matrix is not None
    assert entry.key_matrix is not None
    obstacle = _obstacle(layer, entry.key_mean)
    if obstacle:
        raise ValueError(f"The calibration cannot apply: {layer.layer_name} {obstacle}; pass {CALIBRATION_OFF}.")

    # With more ranks than key heads, several ranks hold each head.
    first_head = get_tensor_model_parallel_rank() * len(entry.key_mean) // get_tensor_model_parallel_world_size()
    own_heads = slice(first_head, first_head + layer.num_kv_heads)
    buffers = {
        "key_mean": entry.key_mean[own_heads],
        "key_matrices": torch.stack([entry.query_matrix[own_heads], entry.key_matrix[own_heads]]),
    }
    for name, tensor in buffers.items():
        layer.register_buffer(name, tensor.to(layer._k_scale.device, layer.dtype).contiguous(), persistent=False)
    layer.__class__ = CALIBRATED_CLASSES[type(layer)]
    layer.transform = transform_for(layer.key_mean.is_cpu)
