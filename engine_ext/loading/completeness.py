"""Refuses a load that leaves a weight unfilled.

vLLM checks only an unquantized model, only in its default loader, and never the parts of its routed experts.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import BaseModelLoader, DummyModelLoader, ShardedStateLoader
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from engine_ext.extend.replacing import Stock, replacing
from engine_ext.loading.receipts import Receipt, load_with_receipts, missing_tensors
from engine_ext.loading.unstacking import NamedTensors, needs_single_experts, unstacked
from quant_methods.experts.int4 import KEEP_EXPERTS

_MAX_NAMED = 5  # A message names this many of the missing tensors, and counts the rest.


def load_whole(
    stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str
) -> torch.nn.Module:
    """`stock` is `BaseModelLoader.load_model`. The check comes after the weights load, before any is processed."""
    if isinstance(loader, DummyModelLoader):
        return stock(loader, vllm_config, model_config, prefix)
    load_weights = functools.partial(_load_weights_and_check, loader.load_weights, loader, vllm_config)
    with replacing(loader, "load_weights", load_weights):
        return stock(loader, vllm_config, model_config, prefix)


def reload_whole(
    stock: Stock,
    loader: BaseModelLoader,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    model: torch.nn.Module,
    **kwargs: Any,
) -> None:
    """`stock` is `BaseModelLoader.reload_model`, which reads a whole checkpoint again."""
    with _taking_receipts(model, _is_drafter(vllm_config, model_config)) as receipts:
        stock(loader, vllm_config, model_config, model, **kwargs)
    # A direct reload keeps the parameters that no checkpoint holds, and itself checks for ones that are wholly missing.
    if direct_reload_enabled():
        receipts = [receipt for receipt in receipts if receipt.was_loaded]
    if _is_check_on(loader):
        _require_filled(model, model_config, receipts)


def _load_weights_and_check(
    stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, model: torch.nn.Module, model_config: ModelConfig
) -> None:
    """`stock` is the loader's own `load_weights`."""
    if isinstance(loader, ShardedStateLoader):  # It would otherwise fail first, with a less helpful error.
        _refuse_bypass_by_loader(loader, model)
    with _taking_receipts(model, _is_drafter(vllm_config, model_config)) as receipts:
        stock(model, model_config)
    if receipts:
        _refuse_bypass_by_model(model, receipts)
    else:
        _refuse_bypass_by_loader(loader, model)
    if _is_check_on(loader):
        _require_filled(model, model_config, receipts)


@contextlib.contextmanager
def _taking_receipts(model: torch.nn.Module, is_drafter: bool) -> Iterator[list[Receipt]]:
    """Yields a list that the model's `load_weights` fills. It stays empty under a loader that never calls that."""
    receipts: list[Receipt] = []
    stock: Any = model.load_weights

    def load_weights(weights: NamedTensors, *args: Any, **kwargs: Any) -> Any:
        if needs_single_experts(model):
            weights = unstacked(weights)
        load = load_with_receipts(model, functools.partial(stock, weights, *args, **kwargs), is_drafter)
        receipts[:] = load.receipts
        return load.reported_names

    with replacing(model, "load_weights", load_weights):
        yield receipts


def _is_drafter(config: VllmConfig, model_config: ModelConfig) -> bool:
    speculation = config.speculative_config
    return speculation is not None and model_config is not speculation.target_model_config


def _is_check_on(loader: BaseModelLoader) -> bool:
    """`enable_weights_track` is vLLM's switch for its own check, and turns this one off too."""
    settings = loader.load_config.model_loader_extra_config
    is_off = isinstance(settings, dict) and settings.get("enable_weights_track") is False
    return not is_off


def _require_filled(model: torch.nn.Module, model_config: ModelConfig, receipts: list[Receipt]) -> None:
    missing = missing_tensors(model, receipts)
    if not missing:
        return
    names = ", ".join(missing[:_MAX_NAMED])
    if len(missing) > _MAX_NAMED:
        names += f", and {len(missing) - _MAX_NAMED:,} more"
    raise ValueError(
        f"The checkpoint {model_config.model_weights or model_config.model} has no tensor for {names}; "
        "download or export it again, with every shard."
    )


def _refuse_bypass_by_loader(loader: BaseModelLoader, model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, RoutedExperts) and any(weight.is_meta for weight in layer.parameters()):
            _refuse_bypass(name, writer=f"--load-format {loader.load_config.load_format}")


def _refuse_bypass_by_model(model: torch.nn.Module, receipts: list[Receipt]) -> None:
    for receipt in receipts:
        if receipt.was_on_meta and receipt.was_reported and not receipt.was_loaded:
            _refuse_bypass(receipt.name, writer=f"vLLM's {type(model).__name__}")


def _refuse_bypass(name: str, writer: str) -> NoReturn:
    """Experts that are to be rounded wait on the meta device, so a write that bypasses their weight loader is lost."""
    raise ValueError(
        f"snug cannot round {name} as it loads, because {writer} writes to it directly; pass {KEEP_EXPERTS}."
    )
