"""When, and from which scale, a worker's MLA layers get their factor. attention_backends/latent_scales.py has why."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import base_loader

from attention_backends.calibrated import calibrated_latent_scale
from attention_backends.latent_scales import fold_into_adapters, fold_scales, is_mla, keep_unit_scales, stored_scale
from engine_ext.extend.configure import has_flag
from engine_ext.extend.replacing import replacing
from quant_methods.formats import FP8_CACHES
from quant_methods.offline.calibration.file import Calibration
from quant_methods.options import read_options

# These load random weights, or those of an engine that has had its factors already.
_NOT_A_CHECKPOINT = ("dummy", "sharded_state", "runai_streamer_sharded")


@contextlib.contextmanager
def folding_latent_scales(config: VllmConfig, calibration: Calibration | None) -> Iterator[None]:
    """Around the loading of a model and its drafter."""
    if not has_flag(config):
        yield
        return
    stock = base_loader.process_weights_after_loading

    def fold_first(model: torch.nn.Module, model_config: ModelConfig, target_device: torch.device) -> None:
        layers = [layer for layer in model.modules() if is_mla(layer)]
        is_drafter = model_config.runner_type == "draft"
        if config.load_config.load_format not in _NOT_A_CHECKPOINT:
            fold_scales(model, {layer: _scale(config, layer, None if is_drafter else calibration) for layer in layers})
        for layer in layers:
            keep_unit_scales(layer)
        stock(model, model_config, target_device)

    with replacing(base_loader, "process_weights_after_loading", fold_first):
        yield
    layers = [layer for layer in config.compilation_config.static_forward_context.values() if is_mla(layer)]
    for layer in layers:  # Some loaders process a model in a way of their own.
        keep_unit_scales(layer)
    fold_into_adapters(layers)


def _scale(config: VllmConfig, layer: Any, calibration: Calibration | None) -> float:
    # Whatever its own cache, a pool needs the latents of the blocks that it exchanges.
    if layer.kv_cache_dtype not in FP8_CACHES and read_options(config.additional_config).role == "both":
        return 1.0
    return stored_scale(layer) if calibration is None else calibrated_latent_scale(layer, calibration)
