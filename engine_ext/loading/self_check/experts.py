"""Runs a loaded layer's INT4 kernel, and compares it with float64 on the weights as they were before its layout."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_ep_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep, no_dp_ep
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)

from engine_ext.extend.replacing import replacing
from engine_ext.loading.self_check.outcomes import Outcome, Unchecked, relative_error
from quant_methods.experts.activation import SUPPORTED, activation_of, biases_of
from quant_methods.experts.int4 import Int4Experts, int4_kernel_name, packed_weights
from quant_methods.kernels.experts import reference
from quant_methods.kernels.experts.form import Biases
from quant_methods.kernels.int4 import Int4, dequantize

_TOLERANCE = 0.1  # A sound kernel is within 0.01, or 0.05 if it rounds its inputs to 8 bits.
_BATCH_SIZES = (1, 24)  # Kernels treat a few tokens and many in different ways.
_GATE_RMS = 2.0  # Near zero an activation is all but linear, and a gate could pass for an up.
_CHOSEN_LOGIT = 2.0
_OTHER_LOGIT = -10.0  # So far below, that no rounding of a router's scores changes its choice.

_ON_ONE_RANK = (no_dp_ep.MoEPrepareAndFinalizeNoDPEPModular, no_dp_ep.MoEPrepareAndFinalizeNoDPEPMonolithic)
_BY_ALL_GATHER = (
    naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular,
    naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPMonolithic,
)


class Sample(NamedTuple):
    """One layer, with a copy on the host of what its kernel was given."""

    layer: RoutedExperts
    w13: Int4
    w2: Int4
    biases: Biases | None


@contextlib.contextmanager
def sampling() -> Iterator[dict[str, Sample]]:
    """Goes around the loading of a model. It yields the first layer of each kernel, by the kernel's name."""
    samples: dict[str, Sample] = {}
    stock_method = wna16.CompressedTensorsWNA16MoEMethod
    process = stock_method.process_weights_after_loading
    take_weights = Int4Experts.take_weights

    def keep(layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        name = int4_kernel_name(layer)
        if name is None or name in samples:
            return
        biases = biases_of(layer)
        samples[name] = Sample(layer, _on_host(w13), _on_host(w2), biases and _on_host(biases))

    def take_and_keep(method: Int4Experts, layer: RoutedExperts) -> tuple[Int4, Int4]:
        weights = take_weights(method, layer)
        keep(layer, *weights)
        return weights

    def keep_and_process(method: Any, layer: RoutedExperts) -> None:
        keep(layer, packed_weights(layer, "w13"), packed_weights(layer, "w2"))
        process(method, layer)

    with (
        replacing(Int4Experts, "take_weights", take_and_keep),
        replacing(stock_method, "process_weights_after_loading", keep_and_process),
    ):
        yield samples


def _on_host(tensors: Any) -> Any:
    """A kernel may rearrange its weights in place, so even the CPU's are copied."""
    return tensors._make(tensor.detach().to("cpu", copy=True) for tensor in tensors)


def refuse_zeros(sample: Sample) -> None:
    """A kernel would agree with torch about them, and the model would answer without its experts."""
    for weights in (sample.w13, sample.w2):
        if not any(dequantize(Int4(packed, scales)).any() for packed, scales in zip(*weights, strict=True)):
            raise ValueError(
                f"All the experts of {sample.layer.layer_name} are zeros; download or export the checkpoint again."
            )


def check_experts(config: VllmConfig, name: str, sample: Sample, device: torch.device) -> list[Outcome]:
    """Every rank must call it, since a kernel may send its tokens to the others. They all have the same inputs."""
    layer = sample.layer
    moe = layer.moe_config
    if moe.activation not in SUPPORTED:
        raise Unchecked(f"snug has no reference for the {moe.activation.value} activation")
    runner = config.compilation_config.static_forward_context[layer.layer_name]
    ranks = _ranks_that_are_summed(layer)
    generator = torch.Generator().manual_seed(0)
    rms = _input_rms(sample)

    outcomes = []
    for batch_size in _BATCH_SIZES:
        num_tokens = min(batch_size, config.scheduler_config.max_num_batched_tokens // moe.sp_size or 1)
        x = (torch.randn(num_tokens, moe.hidden_dim, generator=generator) * rms).to(device, moe.in_dtype)
        logits = _router_logits(moe, num_tokens, generator).to(device, moe.router_logits_dtype or moe.in_dtype)
        # Under sequence parallelism, vLLM counts the tokens of all the ranks among which they are split.
        counts = torch.full((config.parallel_config.data_parallel_size,), num_tokens * moe.sp_size, dtype=torch.int32)
        with set_forward_context(None, config, int(counts[0]), counts), runner._sequence_parallel_context():
            layer._ensure_moe_quant_config_init()
            topk_weights, topk_ids = runner.router.select_experts(x, logits, layer.quant_method.topk_indices_dtype)
            expected = _expected(sample, x, topk_weights, topk_ids.long())
            if layer.quant_method.is_monolithic:
                output = layer.forward_monolithic(x, runner.router.prepare_monolithic_logits(logits))
            else:
                output = layer.forward_modular(x, topk_weights, topk_ids)
        # A model's routed_scaling_factor is in the router's weights, or else the runner applies it.
        _, output = runner._maybe_apply_routed_scale_to_output(None, output)
        expected *= runner.routed_scaling_factor
        if ranks is not None:
            expected = ranks.all_reduce(expected)
        error = relative_error(output, expected[:, : output.shape[1]])  # A kernel may leave out the padding.
        outcomes.append(Outcome("experts", name, f"a batch of {num_tokens}", error, _TOLERANCE))
    return outcomes


def _ranks_that_are_summed(layer: RoutedExperts) -> Any:
    """The group of the ranks whose experts are all in the kernel's output, or None if only this rank's are."""
    kernel = layer.quant_method.moe_kernel
    if kernel is None or isinstance(kernel.prepare_finalize, _ON_ONE_RANK):
        return None
    if isinstance(kernel.prepare_finalize, _BY_ALL_GATHER):
        return get_ep_group() if layer.moe_config.is_sequence_parallel else get_dp_group()
    if kernel.output_is_reduced():
        return get_ep_group()
    raise Unchecked(f"snug does not know what {type(kernel.prepare_finalize).__name__} sums")


def _input_rms(sample: Sample) -> float:
    """That which gives the gates `_GATE_RMS`. All ranks take the smallest of theirs."""
    first_expert = dequantize(Int4(sample.w13.packed[0], sample.w13.scales[0])).float()
    row_norm = first_expert.square().sum(1).mean().sqrt()
    rms = (_GATE_RMS / row_norm).clamp(max=64)
    torch.distributed.all_reduce(rms, torch.distributed.ReduceOp.MIN, get_ep_group().cpu_group)
    return float(rms)


def _router_logits(moe: Any, num_tokens: int, generator: torch.Generator) -> torch.Tensor:
    """A token chooses the first experts of one rank, so each rank has work, and the reference reads only a few."""
    num_experts = moe.num_logical_experts
    first_experts = torch.arange(num_tokens) % moe.ep_size * (num_experts // moe.ep_size)
    chosen = (first_experts[:, None] + torch.arange(moe.experts_per_token)) % num_experts
    chosen_logits = _CHOSEN_LOGIT * torch.rand(chosen.shape, generator=generator)
    return torch.full((num_tokens, num_experts), _OTHER_LOGIT).scatter(1, chosen, chosen_logits)


def _expected(sample: Sample, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
    """The share of this rank's experts. Only those that a token chose go to the device."""
    layer = sample.layer
    if layer.apply_router_weight_on_input:
        x = x * topk_weights.to(x.dtype)
        topk_weights = torch.ones_like(topk_weights)
    local_ids = topk_ids if layer.expert_map is None else torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
    used = local_ids[local_ids >= 0].unique()
    places = torch.where(local_ids < 0, -1, torch.searchsorted(used, local_ids))

    def used_part(tensors: Any) -> Any:
        return tensors._make(tensor[used.cpu()].to(x.device) for tensor in tensors)

    weights = (used_part(sample.w13), used_part(sample.w2))
    biases = sample.biases and used_part(sample.biases)
    return reference.experts(x.float(), topk_weights, places, *weights, None, activation_of(layer.moe_config), biases)
