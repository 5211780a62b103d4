"""FP8 layers on the CPU. The checkpoint's own method, the source, loads them, and they stay FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from engine_ext.cpu.layers.experts import OnCpuKernel
from quant_methods.kernels.linear.cpu_fp8 import Fp8, linear
from quant_methods.kernels.simd.vectors import LANES


@register_weight_loader_v2_supported_method
class CpuFp8Linear(LinearMethodBase):
    """Every quantized linear layer gets this method, which refuses all but FP8."""

    def __init__(self, source: LinearMethodBase) -> None:
        self.source = source

    def create_weights(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        with skip_checkpoint_backend_selection():
            self.source.create_weights(layer, *args, **kwargs)
        weight = _parameters(layer).get("weight")  # INT4 has `weight_packed` instead.
        if weight is None or weight.dtype != torch.float8_e4m3fn or weight.shape[1] % LANES:
            raise ValueError(
                f"snug's CPU kernels run INT4 only in routed experts, and FP8 only in rows that {LANES} divides, "
                f"but {layer.prefix} is neither; serve this model on a GPU."
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = _scales(layer, "weight")
        if scales.ndim == 1:  # A fused layer has one scale for each of its shards. Each row gets its shard's.
            scales = scales.repeat_interleave(torch.tensor(layer.logical_widths))
        self.weight = _as_fp8(layer.weight.data[None], scales[None], layer.weight_block_size)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return linear(x, self.weight, bias)


class CpuFp8Experts(OnCpuKernel, FusedMoEMethodBase):
    def __init__(self, source: FusedMoEMethodBase) -> None:
        super().__init__(source.moe)
        self.source = source

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        with skip_checkpoint_backend_selection():
            self.source.create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        scale_block = layer.weight_block_size
        if isinstance(self.source, Fp8MoEMethod):  # It takes smaller scale blocks if a rank's share would cut them.
            scale_block = self.source.scale_block_size
        self.w13 = _as_fp8(layer.w13_weight.data, _scales(layer, "w13_weight"), scale_block)
        self.w2 = _as_fp8(layer.w2_weight.data, _scales(layer, "w2_weight"), scale_block)
        self.prepare(layer)

    def weights(self, layer: RoutedExperts) -> tuple[Fp8, Fp8]:
        return self.w13, self.w2


def _parameters(layer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return dict(layer.named_parameters(recurse=False))


def _scales(layer: torch.nn.Module, weight_name: str) -> torch.Tensor:
    """A weight's scales, in float32. The `fp8` format ends the name with `_inv` if they are for scale blocks."""
    parameters = _parameters(layer)
    name = f"{weight_name}_scale_inv"
    if name not in parameters:
        name = f"{weight_name}_scale"
    return parameters[name].data.float()


def _as_fp8(codes: torch.Tensor, scales: torch.Tensor, scale_block: Sequence[int] | None) -> Fp8:
    """`codes` is [matrices, width, depth]. With no `scale_block`, a matrix's scales cover equal runs of whole rows."""
    if scale_block:
        scale_width, scale_depth = scale_block
    else:
        num_matrices, width, depth = codes.shape
        scales = scales.view(num_matrices, -1, 1)
        scale_width = width // scales.shape[1]
        scale_depth = depth
    return Fp8(codes, scales.contiguous(), (scale_width, scale_depth))
