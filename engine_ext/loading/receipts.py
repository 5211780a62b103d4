"""Which of a model's parameters, and which parts of the fused ones, a load has filled."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import _CONFIG_BUILT_PARAMS
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

_MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}  # vLLM's shard ids for an expert.
# Some formats register these whether or not their checkpoints hold them, and drop them after the load.
_MAY_BE_PLACEHOLDER = re.compile(r"input_|zero|_zp|azp|g_idx")
_ACTIVATION_SETTINGS = ("use_a16", "per_token_activation", "spec")  # Of the methods that serve several formats.


class Receipt:
    """Of one parameter. It stands in for the parameter's weight loader while a checkpoint loads."""

    def __init__(self, name: str, layer: torch.nn.Module, parameter: torch.nn.Parameter) -> None:
        self.name = name
        self.own_name = name.rpartition(".")[2]
        self.layer = layer
        self.parameter = parameter
        self.is_meta = parameter.is_meta
        self.was_loaded = False  # Through the weight loader.
        self.was_reported = False  # By the model, which may have written to the parameter itself.
        self.loader = getattr(parameter, "weight_loader", default_weight_loader)

    def start(self) -> None:
        if self.loader is default_weight_loader:  # Models compare a loader with this one, so it must stay.
            return

        @functools.wraps(self.loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            self.note(*args, **kwargs)
            return self.loader(*args, **kwargs)

        self.parameter.weight_loader = load  # type: ignore[attr-defined]

    def stop(self) -> None:
        if self.loader is not default_weight_loader:
            self.parameter.weight_loader = self.loader  # type: ignore[attr-defined]

    def note(self, *args: Any, **kwargs: Any) -> None:
        self.was_loaded = True

    def may_be_placeholder(self) -> bool:
        return hasattr(self.layer, "quant_method") and bool(_MAY_BE_PLACEHOLDER.search(self.own_name))

    def kind(self) -> tuple[Any, ...]:
        """The same for this parameter in every layer of its format."""
        method = getattr(self.layer, "quant_method", None)
        settings = [vars(method).get(name) for name in _ACTIVATION_SETTINGS] if method else []
        return self.own_name, type(method), repr(settings)

    def missing(self) -> list[str]:
        return [] if self.was_loaded or self.was_reported else [self.name]


class ExpertsReceipt(Receipt):
    """Of a parameter that stacks a matrix, or its scales, for each of this rank's routed experts."""

    layer: RoutedExperts

    def __init__(self, name: str, layer: RoutedExperts, parameter: torch.nn.Parameter) -> None:
        super().__init__(name, layer, parameter)
        self.signature = inspect.signature(layer.weight_loader)  # The parameter may have a wrapper around it.
        self.experts_by_shard: dict[Any, set[int]] = defaultdict(set)

    def note(self, *args: Any, **kwargs: Any) -> None:
        super().note()
        arguments = self.signature.bind_partial(*args, **kwargs).arguments
        shard = arguments.get("shard_id")
        if shard not in _MATRICES:  # A model's own loader, which takes the layer whole.
            return
        if arguments["loaded_weight"].ndim == 3:  # All the experts at once.
            self.experts_by_shard[shard].update(self._own_experts())
        else:
            self.experts_by_shard[shard].add(arguments["expert_id"])

    def _own_experts(self) -> list[int]:
        experts = range(self.layer.moe_config.num_experts)
        return [expert for expert in experts if self.layer._map_global_expert_id_to_local_expert_id(expert) >= 0]

    def _wanted_shards(self) -> Iterable[str]:
        """Gate and up come apart, except in an input scale, ModelOpt's scales and a model's own loader."""
        name = self.own_name
        is_modelopt = "ModelOpt" in type(self.layer.quant_method).__name__
        has_own_loader = type(self.layer).weight_loader is not RoutedExperts.weight_loader
        may_be_joined = "input_scale" in name or (is_modelopt and "scale" in name) or has_own_loader
        if name.startswith("w13_") and self.layer.moe_config.is_act_and_mul and not may_be_joined:
            return ["w1", "w3"]
        return list(self.experts_by_shard)

    def missing(self) -> list[str]:
        if not self.experts_by_shard:
            return super().missing()
        own = self._own_experts()
        return [
            f"{self.name} (the {_MATRICES[shard]} matrix of expert {expert})"
            for shard in self._wanted_shards()
            for expert in own
            if expert not in self.experts_by_shard[shard]
        ]


def _is_optional(layer: torch.nn.Module, name: str, parameter: torch.nn.Parameter, is_drafter: bool) -> bool:
    """What a whole checkpoint need not hold. A drafter may take its embedding and its head from its target."""
    if isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod):  # Cache scales.
        return True
    if is_drafter and isinstance(layer, VocabParallelEmbedding):
        return True
    if isinstance(layer, RoutedExperts) and name in ("w13_bias", "w2_bias"):  # GPTQ registers them for any model.
        return not layer.moe_config.has_bias
    return not parameter.numel() or name in _CONFIG_BUILT_PARAMS


def _receipts(model: torch.nn.Module, is_drafter: bool) -> dict[str, Receipt]:
    """A parameter that has several names, as a tied embedding does, has one receipt under all of them."""
    by_name: dict[str, Receipt] = {}
    by_identity: dict[int, Receipt] = {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for own_name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            if _is_optional(layer, own_name, parameter, is_drafter):
                continue
            name = f"{prefix}.{own_name}".removeprefix(".").replace(".base_layer.", ".")  # Without LoRA's wrapper.
            if id(parameter) not in by_identity:
                is_stacked = isinstance(layer, RoutedExperts) and own_name.startswith(("w13_", "w2_"))
                by_identity[id(parameter)] = (ExpertsReceipt if is_stacked else Receipt)(name, layer, parameter)
            by_name[name] = by_identity[id(parameter)]
    return by_name


def load_with_receipts(model: torch.nn.Module, load: Callable[[], Any], is_drafter: bool) -> tuple[Any, list[Receipt]]:
    """`load` calls the model's `load_weights`, whose result comes back with the receipts."""
    by_name = _receipts(model, is_drafter)
    receipts = list(dict.fromkeys(by_name.values()))
    for receipt in receipts:
        receipt.start()
    try:
        reported = load()
    finally:
        for receipt in receipts:
            receipt.stop()
    if reported is None:  # A few models report nothing, so only a parameter with a loader of its own can be checked.
        names = {name for name, receipt in by_name.items() if is_drafter or receipt.loader is default_weight_loader}
    else:
        names = {name.replace(".base_layer.", ".") for name in reported}
    for name in names & by_name.keys():
        by_name[name].was_reported = True
    return reported, _without_placeholders(receipts)


def _without_placeholders(receipts: list[Receipt]) -> list[Receipt]:
    """Such a parameter is a placeholder if the checkpoint fills it in no layer of the same format."""
    filled = {receipt.kind() for receipt in receipts if receipt.was_loaded}
    return [receipt for receipt in receipts if not receipt.may_be_placeholder() or receipt.kind() in filled]


def missing_shards(model: torch.nn.Module) -> Iterator[str]:
    """vLLM's fused linear layers keep their own record."""
    for name, layer in model.named_modules():
        if isinstance(layer, StackedColumnParallelLinear):
            for part in layer.pop_missing_shards():
                parameter, _, shard = part.rpartition(".")
                yield f"{name}.{parameter} (part {shard})"
