"""Which of a model's parameters, and which parts of the fused ones, a load has filled.

Each parameter that the checkpoint must fill gets a receipt, which listens to the parameter's weight loader.
"""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import _CONFIG_BUILT_PARAMS
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

_MATRIX_OF_SHARD = {"w1": "gate", "w3": "up", "w2": "down"}  # By vLLM's shard id for a part of an expert.
# Some formats register parameters with such names whether or not their checkpoints hold them, and drop them later.
_PLACEHOLDER_NAME = re.compile(r"input_|zero|_zp|azp|g_idx")
# A quantization method that serves several formats keeps which one it serves in one of these attributes.
_FORMAT_ATTRIBUTES = ("use_a16", "per_token_activation", "spec")


class _ParameterKind(NamedTuple):
    """It is the same for one parameter in every layer of one format."""

    own_name: str
    method: type
    format_settings: str


class Receipt:
    """Whether one parameter has been filled."""

    def __init__(self, name: str, layer: torch.nn.Module, parameter: torch.nn.Parameter) -> None:
        self.name = name
        self.own_name = name.rpartition(".")[2]  # Its name within its layer.
        self.layer = layer
        self.parameter = parameter
        self.was_on_meta = parameter.is_meta
        self.was_loaded = False  # Whether its weight loader was called.
        self.was_reported = False  # Whether the model says that it loaded it, perhaps by writing to it directly.
        # A weight loader is optional, and vLLM's models fall back to the same default.
        self.loader = getattr(parameter, "weight_loader", default_weight_loader)

    @property
    def can_listen(self) -> bool:
        """Models compare a parameter's loader with the default one, so that one must stay in place."""
        return self.loader is not default_weight_loader

    def start_listening(self) -> None:
        if not self.can_listen:
            return

        @functools.wraps(self.loader)
        def weight_loader(*args: Any, **kwargs: Any) -> Any:
            self.note_load(*args, **kwargs)
            return self.loader(*args, **kwargs)

        self.parameter.weight_loader = weight_loader  # type: ignore[attr-defined]

    def stop_listening(self) -> None:
        if self.can_listen:
            self.parameter.weight_loader = self.loader  # type: ignore[attr-defined]

    def note_load(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of one call to the weight loader."""
        self.was_loaded = True

    def may_be_placeholder(self) -> bool:
        can_be_quantized = hasattr(self.layer, "quant_method")  # A plain torch layer has none.
        return can_be_quantized and _PLACEHOLDER_NAME.search(self.own_name) is not None

    def kind(self) -> _ParameterKind:
        method = _quant_method_of(self.layer)
        settings = [vars(method).get(name) for name in _FORMAT_ATTRIBUTES] if method else []
        return _ParameterKind(self.own_name, type(method), repr(settings))

    def missing(self) -> list[str]:
        """What the load has left unfilled, in words for a message."""
        if self.was_loaded or self.was_reported:
            return []
        return [self.name]


class ExpertsReceipt(Receipt):
    """The receipt of a parameter that stacks a matrix, or its scales, for each of this rank's routed experts."""

    layer: RoutedExperts

    def __init__(self, name: str, layer: RoutedExperts, parameter: torch.nn.Parameter) -> None:
        super().__init__(name, layer, parameter)
        # This is the layer's loader, since the parameter's may be a wrapper that hides the arguments' names.
        self.loader_signature = inspect.signature(layer.weight_loader)
        self.loaded_experts: dict[str, set[int]] = defaultdict(set)  # Global expert ids, by shard id.

    def note_load(self, *args: Any, **kwargs: Any) -> None:
        super().note_load()
        arguments = self.loader_signature.bind_partial(*args, **kwargs).arguments
        shard_id = arguments.get("shard_id")
        if shard_id not in _MATRIX_OF_SHARD:  # This is a model's own loader, which takes the layer whole.
            return
        if arguments["loaded_weight"].ndim == 3:  # The tensor holds all the experts.
            self.loaded_experts[shard_id].update(self._local_expert_ids())
        else:
            self.loaded_experts[shard_id].add(arguments["expert_id"])

    def missing(self) -> list[str]:
        if not self.loaded_experts:
            return super().missing()
        expert_ids = self._local_expert_ids()
        missing = []
        for shard_id in self._required_shard_ids():
            for expert_id in expert_ids:
                if expert_id not in self.loaded_experts[shard_id]:
                    missing.append(f"{self.name} (the {_MATRIX_OF_SHARD[shard_id]} matrix of expert {expert_id})")
        return missing

    def _local_expert_ids(self) -> list[int]:
        """The global ids of the experts that this rank holds."""
        local_id_of = self.layer._map_global_expert_id_to_local_expert_id
        return [expert_id for expert_id in range(self.layer.moe_config.num_experts) if local_id_of(expert_id) >= 0]

    def _required_shard_ids(self) -> list[str]:
        """The shards that every expert needs: gate and up if they load apart, or else those that any expert got."""
        has_gate_and_up = self.own_name.startswith("w13_") and self.layer.moe_config.is_act_and_mul
        if has_gate_and_up and not self._may_load_gate_and_up_together():
            return ["w1", "w3"]
        return list(self.loaded_experts)

    def _may_load_gate_and_up_together(self) -> bool:
        is_input_scale = "input_scale" in self.own_name
        is_modelopt_scale = "scale" in self.own_name and "ModelOpt" in type(self.layer.quant_method).__name__
        has_own_loader = type(self.layer).weight_loader is not RoutedExperts.weight_loader
        return is_input_scale or is_modelopt_scale or has_own_loader


class Load(NamedTuple):
    reported_names: Iterable[str] | None  # What the model's `load_weights` returned.
    receipts: list[Receipt]


def load_with_receipts(model: torch.nn.Module, load_weights: Callable[[], Any], is_drafter: bool) -> Load:
    """`load_weights` calls the model's method of that name, with the checkpoint's tensors."""
    receipts_by_name = _new_receipts(model, is_drafter)
    receipts = list(dict.fromkeys(receipts_by_name.values()))  # Each receipt once, in the model's order.
    for receipt in receipts:
        receipt.start_listening()
    try:
        reported_names = load_weights()
    finally:
        for receipt in receipts:
            receipt.stop_listening()

    if reported_names is None:
        # A few models report nothing. Then only a target's parameters whose loaders were heard can be checked.
        for receipt in receipts:
            receipt.was_reported = is_drafter or not receipt.can_listen
    else:
        for name in map(_without_lora_wrapper, reported_names):
            if name in receipts_by_name:
                receipts_by_name[name].was_reported = True
    return Load(reported_names, _without_placeholders(receipts))


def missing_tensors(model: torch.nn.Module, receipts: list[Receipt]) -> list[str]:
    """All that a load has left unfilled, in words for a message. Call it once a load: it clears vLLM's own records."""
    missing = []
    for receipt in receipts:
        missing += receipt.missing()
    missing += _missing_parts_of_fused_layers(model)
    return missing


def _missing_parts_of_fused_layers(model: torch.nn.Module) -> Iterator[str]:
    """vLLM's fused linear layers keep their own record of the parts that they have got."""
    for layer_name, layer in model.named_modules():
        if isinstance(layer, StackedColumnParallelLinear):
            for part in layer.pop_missing_shards():
                parameter_name, _, shard_id = part.rpartition(".")
                yield f"{layer_name}.{parameter_name} (part {shard_id})"


def _new_receipts(model: torch.nn.Module, is_drafter: bool) -> dict[str, Receipt]:
    """By name. A parameter that has several names, as a tied embedding does, has one receipt under all of them."""
    by_name: dict[str, Receipt] = {}
    by_identity: dict[int, Receipt] = {}
    for layer_name, layer in model.named_modules(remove_duplicate=False):
        for own_name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            if _is_optional(layer, own_name, parameter, is_drafter):
                continue
            name = _without_lora_wrapper(f"{layer_name}.{own_name}".removeprefix("."))
            if id(parameter) not in by_identity:
                stacks_experts = isinstance(layer, RoutedExperts) and own_name.startswith(("w13_", "w2_"))
                receipt_class = ExpertsReceipt if stacks_experts else Receipt
                by_identity[id(parameter)] = receipt_class(name, layer, parameter)
            by_name[name] = by_identity[id(parameter)]
    return by_name


def _is_optional(layer: torch.nn.Module, own_name: str, parameter: torch.nn.Parameter, is_drafter: bool) -> bool:
    """Whether a whole checkpoint may lack this parameter."""
    if isinstance(_quant_method_of(layer), BaseKVCacheMethod):  # These are the cache's scales.
        return True
    if is_drafter and isinstance(layer, VocabParallelEmbedding):  # It may take its embedding and head from its target.
        return True
    if isinstance(layer, RoutedExperts) and own_name in ("w13_bias", "w2_bias"):  # GPTQ registers them for any model.
        return not layer.moe_config.has_bias
    return parameter.numel() == 0 or own_name in _CONFIG_BUILT_PARAMS


def _without_placeholders(receipts: list[Receipt]) -> list[Receipt]:
    """A parameter with a placeholder's name is one if the checkpoint fills it in no layer of the same format."""
    filled_kinds = {receipt.kind() for receipt in receipts if receipt.was_loaded}
    return [receipt for receipt in receipts if not receipt.may_be_placeholder() or receipt.kind() in filled_kinds]


def _quant_method_of(layer: torch.nn.Module) -> Any:
    """None for a plain torch layer. The layers that have a method share no base class, so vLLM asks in this way too."""
    return getattr(layer, "quant_method", None)


def _without_lora_wrapper(name: str) -> str:
    return name.replace(".base_layer.", ".")
