"""FP8 layers on the CPU. The checkpoint's own method loads them, and they stay FP8."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from engine_ext.cpu.layers.experts import OnCpuKernel
from quant_methods.kernels.linear.cpu_fp8 import Fp8, linear
from quant_methods.kernels.simd.vectors import LANES


def _matrices(layer: torch.nn.Module, name: str, block: Any, shards: list[int] | None = None) -> Fp8:
    """The scales are for blocks, for rows, or for the shards of a fused layer."""
    codes = getattr(layer, name).data
    scales = getattr(
        layer, f"{name}_scale_inv" if hasattr(layer, f"{name}_scale_inv") else f"{name}_scale"
    ).data.float()
    if shards:
        codes = codes[None]
        scales = (scales.repeat_interleave(torch.tensor(shards)) if scales.ndim == 1 else scales)[None]
    if not block:
        scales = scales.view(len(codes), -1, 1)
        block = codes.shape[1] // scales.shape[1], codes.shape[2]
    return Fp8(codes, scales.contiguous(), (block[0], block[1]))


@register_weight_loader_v2_supported_method
class CpuFp8Linear(LinearMethodBase):
    def __init__(self, source: LinearMethodBase) -> None:
        self.source, self.quant_config = source, getattr(source, "quant_config", None)

    def create_weights(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        with skip_checkpoint_backend_selection():
            self.source.create_weights(layer, *args, **kwargs)
        weight = getattr(layer, "weight", None)
        if weight is None or weight.dtype != torch.float8_e4m3fn or weight.shape[1] % LANES:
            raise ValueError(
                f"snug's CPU kernels run INT4 only in routed experts, and FP8 only in rows that {LANES} divides, "
                f"but {layer.prefix} is neither; serve this model on a GPU."
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weight = _matrices(layer, "weight", getattr(layer, "weight_block_size", None), layer.logical_widths)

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
        block = getattr(self.source, "scale_block_size", layer.weight_block_size)
        self.matrices = _matrices(layer, "w13_weight", block), _matrices(layer, "w2_weight", block)
        self.prepare(layer)

    def weights(self, layer: RoutedExperts) -> tuple[Fp8, Fp8]:
        return self.matrices
