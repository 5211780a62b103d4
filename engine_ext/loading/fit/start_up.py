"""Gives every rank of an engine one and the same fit. They all call `fit_cache` together, once the model has loaded."""

import re
import time
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from attention_backends.calibrated import CALIBRATED_CLASSES, calibrate, is_bypassed
from attention_backends.latent_scales import has_factor
from engine_ext.loading.fit.choice import VERSION, is_fitting, obstacle_to_fit
from engine_ext.loading.fit.kept import KeptFit
from engine_ext.loading.fit.seeded import fit_layers
from engine_ext.loading.identity import hashed, settings_of
from quant_methods.offline.calibration.file import Calibration
from quant_methods.options import CALIBRATION_OFF, Options

logger = init_logger("vllm.snug.fit")


class Fit(NamedTuple):
    """What came of an engine's fit."""

    digest: str = ""  # Engines with the same weights and the same digest cache in the same basis. Empty with no fit.
    obstacle: str = ""  # Why there is no fit, if one was called for.


NO_FIT = Fit()


def fit_cache(config: VllmConfig, options: Options, runner: Any) -> Fit:
    if not is_fitting(config):
        return Fit(obstacle=obstacle_to_fit(config))
    model = runner.get_model()
    layers = [layer for layer in model.modules() if isinstance(layer, AttentionLayerBase)]
    if config.model_config.use_mla:  # Its fit was folded in as the weights loaded, and depends on them alone.
        if any(_from_every_rank(any(map(has_factor, layers)))):
            return Fit(hashed([VERSION, settings_of(config)]))
        return Fit(obstacle="the latent's weights cannot take a factor in this format, or from this loader")

    # Each pipeline stage knows only its own layers.
    for obstacle in _from_every_rank(obstacle_in(config, model, layers)):
        if obstacle:
            return Fit(obstacle=obstacle)

    started = time.perf_counter()
    calibration = _find_or_make(config, options, runner, layers)
    calibrate(model, calibration)
    fit = Fit(calibration.digest())
    if get_world_group().is_first_rank:
        logger.info("The cache's fit took %.2f s.", time.perf_counter() - started)
    return fit


def obstacle_in(config: VllmConfig, model: torch.nn.Module, layers: list[Any]) -> str:
    if not layers:
        return "snug finds no attention layer in the model"
    for layer in layers:
        # A recurrent layer, for one, computes nothing without a cache, so the layers after it would see noise.
        if type(layer) not in CALIBRATED_CLASSES or layer.attn_type != "decoder":
            return f"the model has layers of another kind ({type(layer).__name__})"
    if any(map(is_bypassed, layers)) or not _is_portable(config, model):
        return "the model may write its keys by a kernel of its own"

    numbers = [tuple(re.findall(r"(?<=\.)\d+(?=\.)", f".{layer.layer_name}.")) for layer in layers]
    if any(len(own_numbers) != 1 for own_numbers in numbers) or len(set(numbers)) < len(layers):
        return "the model's attention layers are not numbered one by one"

    for layer in config.compilation_config.static_forward_context.values():  # A drafter's layers are here too.
        if isinstance(layer, Attention) and layer.kv_sharing_target_layer_name is not None:
            return "some layers share their cache"
    return ""


def _is_portable(config: VllmConfig, model: torch.nn.Module) -> bool:
    """transformers' models and vLLM's portable ones leave their cache to `Attention.forward`. A test holds them to it.

    Those that vLLM tunes for one make of GPU often do not, and their keys would miss the transform.
    """
    if config.model_config.using_transformers_backend():
        return True
    owners = [module for module in model.modules() if any(isinstance(child, Attention) for child in module.children())]
    return all(type(owner).__module__.startswith("vllm.model_executor.models.") for owner in owners)


def _find_or_make(config: VllmConfig, options: Options, runner: Any, layers: list[Any]) -> Calibration:
    """The first rank's disk decides. If each rank looked at its own, some might start a pass that needs them all."""
    world = get_world_group()
    kept = KeptFit(config, options) if world.is_first_rank else None
    calibration = world.broadcast_object(kept and kept.read())
    if calibration is not None:
        return calibration

    try:
        own_layers = fit_layers(config, runner, layers)
    except Exception as error:
        error.add_note(f"This happened as snug fitted the cache. To start without that, pass {CALIBRATION_OFF}.")
        raise
    all_layers = {}
    for ranks_layers in _from_every_rank(own_layers):  # Data parallel ranks repeat each other, and the last one counts.
        all_layers.update(ranks_layers)
    return world.broadcast_object(kept and kept.keep(all_layers))


def _from_every_rank(value: Any) -> list[Any]:
    world = get_world_group()
    values = [None] * world.world_size
    torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values
