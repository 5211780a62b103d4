"""The bytes of a model whose layers have been built, but not loaded."""

from collections.abc import Iterable, Iterator

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from quant_methods.experts.int4 import Int4Experts
from quant_methods.experts.padding import num_padded_weights, num_weights
from quant_methods.kept_layer import index_of_layer


def stored_bytes(model: torch.nn.Module) -> int:
    """As a checkpoint would store it, once the experts have been rounded."""
    total = _distinct_bytes(model.parameters())
    for layer in expert_layers(model):
        total += _stored_expert_bytes(layer) - _distinct_bytes(_expert_weights(layer))
    return total


def held_bytes(model: torch.nn.Module) -> int:
    """As a worker holds it: with its buffers, a kernel's padding, and MLA's second copy of `kv_b_proj`."""
    total = stored_bytes(model) + _distinct_bytes(_tensors_of(model)) - _distinct_bytes(model.parameters())
    for layer in expert_layers(model):
        backend = vars(layer.quant_method).get("wna16_backend")  # Only methods for integer weights have one.
        if backend is not None:
            padding = num_padded_weights(layer.moe_config, backend) - num_weights(layer.moe_config)
            total += _stored_expert_bytes(layer) * padding // num_weights(layer.moe_config)
    for name, layer in model.named_modules():
        if name.endswith("kv_b_proj") and isinstance(layer, LinearBase) and _is_quantized(layer):
            total += layer.output_size_per_partition * layer.input_size * layer.params_dtype.itemsize
    return total


def expert_layers(model: torch.nn.Module) -> list[RoutedExperts]:
    return [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]


def int4_group_size(layer: RoutedExperts) -> int | None:
    """None unless its experts are INT4, by snug's rounding or in the checkpoint."""
    method = layer.quant_method
    is_int4 = isinstance(method, Int4Experts) or ("wna16_backend" in vars(method) and vars(method).get("num_bits") == 4)
    return method.group_size if is_int4 else None


def kept_layers(model: torch.nn.Module) -> list[int]:
    """The layers whose experts are not INT4, in a model where others' are."""
    layers = expert_layers(model)
    wide = [layer for layer in layers if int4_group_size(layer) is None]
    return [] if len(wide) == len(layers) else sorted({index_of_layer(layer.layer_name) for layer in wide})


def _stored_expert_bytes(layer: RoutedExperts) -> int:
    method = layer.quant_method
    if not isinstance(method, Int4Experts) or method.packed_source is not None:
        return _distinct_bytes(_expert_weights(layer))
    count = layer.local_num_experts * num_weights(layer.moe_config)
    return count // 2 + count // method.group_size * layer.moe_config.in_dtype.itemsize


def _expert_weights(layer: RoutedExperts) -> list[torch.Tensor]:
    """With their scales, and without any bias."""
    parameters = layer.named_parameters(recurse=False)
    return [parameter for name, parameter in parameters if name.startswith(("w13_weight", "w2_weight"))]


def _is_quantized(layer: LinearBase) -> bool:
    return not any(name == "weight" and tensor.dtype == layer.params_dtype for name, tensor in layer.named_parameters())


def _tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        for value in vars(module).values():
            if torch.is_tensor(value) and (value.is_meta or current_platform.is_cpu()):  # Not the host's, beside a GPU.
                yield value


def _distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Tied weights, and views of one buffer, count once."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
