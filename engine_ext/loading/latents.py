"""Folds the scale of each MLA layer's cache into its weights, as a worker loads them.

This module decides when, and from which scale. attention_backends/latent_scales.py says why, and does the folding.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import base_loader

from attention_backends.calibrated import calibrated_latent_scale
from attention_backends.latent_scales import fold_into_adapters, fold_scales, is_mla, keep_unit_scales, stored_scale
from engine_ext.extend.replacing import Stock, replacing
from engine_ext.extend.requested import has_flag
from engine_ext.loading.fit.choice import is_fitting
from quant_methods.formats import FITTED_CACHES
from quant_methods.offline.calibration.file import Calibration
from quant_methods.options import Options

# These values of --load-format give random weights, or those of an engine that has folded its scales already.
_FORMATS_WITH_NOTHING_TO_FOLD = ("dummy", "sharded_state", "runai_streamer_sharded")


@contextlib.contextmanager
def folding_latent_scales(config: VllmConfig, options: Options, calibration: Calibration | None) -> Iterator[None]:
    """Goes around the loading of a model and its drafter."""
    if not has_flag(config):
        yield
        return

    stock = base_loader.process_weights_after_loading
    fold_and_process = functools.partial(_fold_and_process, stock, config, options, calibration)
    with replacing(base_loader, "process_weights_after_loading", fold_and_process):
        yield

    layers = [layer for layer in config.compilation_config.static_forward_context.values() if is_mla(layer)]
    for layer in layers:  # Some loaders process a model in a way of their own, and never call the function above.
        keep_unit_scales(layer)
    fold_into_adapters(layers)


def _fold_and_process(
    stock: Stock,
    config: VllmConfig,
    options: Options,
    calibration: Calibration | None,
    model: torch.nn.Module,
    model_config: ModelConfig,
    target_device: torch.device,
) -> None:
    """`stock` is vLLM's `process_weights_after_loading`, which must see the weights with their scales folded in."""
    if model_config.runner_type == "draft":
        calibration = None  # It describes only the target's layers.
    layers = [layer for layer in model.modules() if is_mla(layer)]
    if config.load_config.load_format not in _FORMATS_WITH_NOTHING_TO_FOLD:
        scales = {layer: _latent_scale(config, layer, options, calibration) for layer in layers}
        fold_scales(model, scales)
    for layer in layers:
        keep_unit_scales(layer)
    stock(model, model_config, target_device)


def _latent_scale(config: VllmConfig, layer: Any, options: Options, calibration: Calibration | None) -> float | None:
    """None if it is to be fitted."""
    # Whatever its own cache, a pool needs the scale of the blocks that it exchanges.
    needs_scale = layer.kv_cache_dtype in FITTED_CACHES or options.role != "both"
    if not needs_scale:
        return 1.0
    if calibration is not None:
        return calibrated_latent_scale(layer, calibration)
    if is_fitting(config):
        return None
    return stored_scale(layer)
