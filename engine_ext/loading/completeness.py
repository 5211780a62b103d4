"""Refuses a load that leaves a weight unfilled.

vLLM checks only an unquantized model, only in its default loader, and never the parts of its routed experts.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import BaseModelLoader, DummyModelLoader, ShardedStateLoader
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from engine_ext.extend.replacing import replacing
from engine_ext.loading.receipts import Receipt, load_with_receipts, missing_shards
from quant_methods.experts.int4 import KEEP_EXPERTS

_NAMED = 5  # Of the missing tensors, in a message.


def _refuse_bypass(name: str, writer: str) -> None:
    """Experts that are to be rounded hold no memory until their weight loaders have seen all of the layer."""
    raise ValueError(
        f"snug cannot round {name} as it loads, because {writer} writes to it directly; pass {KEEP_EXPERTS}."
    )


def _refuse_bypassing_loader(loader: BaseModelLoader, model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, RoutedExperts) and any(weight.is_meta for weight in layer.parameters()):
            _refuse_bypass(name, f"--load-format {loader.load_config.load_format}")


def _require_filled(model: torch.nn.Module, model_config: ModelConfig, receipts: list[Receipt]) -> None:
    missing = [part for receipt in receipts for part in receipt.missing()]
    missing += missing_shards(model)
    if missing:
        more = f", and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
        raise ValueError(
            f"The checkpoint {model_config.model_weights or model_config.model} has no tensor for "
            f"{', '.join(missing[:_NAMED])}{more}; download or export it again, with every shard."
        )


@contextlib.contextmanager
def _taking_receipts(model: torch.nn.Module, is_drafter: bool) -> Iterator[list[Receipt]]:
    """The list stays empty under a loader that does not call the model's `load_weights`."""
    receipts: list[Receipt] = []
    stock = model.load_weights

    def load_weights(*args: Any, **kwargs: Any) -> Any:
        load = functools.partial(stock, *args, **kwargs)  # type: ignore[arg-type, operator, misc]
        reported, receipts[:] = load_with_receipts(model, load, is_drafter)
        return reported

    with replacing(model, "load_weights", load_weights):
        yield receipts


def _is_checked(loader: BaseModelLoader) -> bool:
    """`enable_weights_track` is vLLM's own switch for its check."""
    settings = loader.load_config.model_loader_extra_config
    return not isinstance(settings, dict) or settings.get("enable_weights_track") is not False


def _is_drafter(config: VllmConfig, model_config: ModelConfig) -> bool:
    speculation = config.speculative_config
    return speculation is not None and model_config is not speculation.target_model_config


def load_whole(
    stock: Callable[..., Any], loader: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str
) -> torch.nn.Module:
    """`stock` is `BaseModelLoader.load_model`. The check comes before any weight is processed."""
    if isinstance(loader, DummyModelLoader):
        return stock(loader, vllm_config, model_config, prefix)
    stock_weights = loader.load_weights

    def load_weights(model: torch.nn.Module, model_config: ModelConfig) -> None:
        if isinstance(loader, ShardedStateLoader):  # It would fail first, on a key that it has not kept.
            _refuse_bypassing_loader(loader, model)
        with _taking_receipts(model, _is_drafter(vllm_config, model_config)) as receipts:
            stock_weights(model, model_config)
        for receipt in receipts:
            if receipt.is_meta and receipt.was_reported and not receipt.was_loaded:
                _refuse_bypass(receipt.name, f"vLLM's {type(model).__name__}")
        if not receipts:
            _refuse_bypassing_loader(loader, model)
        if _is_checked(loader):
            _require_filled(model, model_config, receipts)

    with replacing(loader, "load_weights", load_weights):
        return stock(loader, vllm_config, model_config, prefix)


def reload_whole(
    stock: Callable[..., Any],
    loader: BaseModelLoader,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    model: torch.nn.Module,
    **kwargs: Any,
) -> None:
    """`stock` is `BaseModelLoader.reload_model`, which reads a whole checkpoint again."""
    with _taking_receipts(model, _is_drafter(vllm_config, model_config)) as receipts:
        stock(loader, vllm_config, model_config, model, **kwargs)
    if direct_reload_enabled():  # It keeps parameters that no checkpoint holds, and checks whole ones itself.
        receipts = [receipt for receipt in receipts if receipt.was_loaded]
    if _is_checked(loader):
        _require_filled(model, model_config, receipts)
