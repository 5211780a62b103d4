"""INT4 experts on a GPU: snug's kernel, or one of vLLM's (Humming, Marlin or Triton on Hopper)."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import (
    WNA16MoEBackend,
    WNA16MoEKernelOracle,
    WNA16WeightFormat,
    select_wna16_moe_backend,
)
from vllm.model_executor.layers.quantization.online.int4 import Int4PerGroup32OnlineMoEMethod
from vllm.model_executor.layers.quantization.utils.marlin_utils import check_moe_marlin_supports_config
from vllm.model_executor.layers.quantization.utils.quant_utils import kInt4Static, kInt4Static32
from vllm.utils.math_utils import round_up

from quant_methods.experts.int4 import KEEP_EXPERTS, Int4Experts, beyond_plain_silu
from quant_methods.experts.triton_kernel import TritonInt4Experts, obstacle_to_triton, shape_of
from quant_methods.kernel_choice import takes_snugs_kernel
from quant_methods.kernels.int4 import Int4

_MARLINS = (WNA16MoEBackend.MARLIN, WNA16MoEBackend.BATCHED_MARLIN)
# These keep each expert as one slice of every tensor, which is all that load balancing moves.
_MOVABLE = (WNA16MoEBackend.TRITON, *_MARLINS)


class _Kernel(NamedTuple):
    backend: WNA16MoEBackend
    experts_cls: type


def int4_on_cuda(moe: FusedMoEConfig, group_size: int) -> Int4Experts:
    shape, obstacle = shape_of(moe, group_size), obstacle_to_triton(moe)
    ours = takes_snugs_kernel("expert_kernels", shape, obstacle, lambda: CudaInt4Experts(moe, group_size).kernel_name)
    return (TritonInt4Experts if ours else CudaInt4Experts)(moe, group_size)


def require_routed_scale(model: torch.nn.Module) -> None:
    """For the experts of a checkpoint that snug does not convert, which `CudaInt4Experts` cannot put right."""
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and not isinstance(layer.quant_method, Int4Experts):
            is_flashinfer = vars(layer.quant_method).get("wna16_backend") == WNA16MoEBackend.FLASHINFER_TRTLLM
            if is_flashinfer and (layer.routed_scaling_factor != 1.0 or _has_more_than_silu(layer.moe_config)):
                raise ValueError(_FLASHINFER_REFUSAL)


_FLASHINFER_REFUSAL = (
    "FlashInfer's INT4 kernel would leave out this model's routed_scaling_factor or a part of its activation; "
    "unset VLLM_USE_FLASHINFER_MOE_INT4, and name no --moe-backend."
)


def _has_more_than_silu(moe: FusedMoEConfig) -> bool:
    return any(beyond_plain_silu(moe).values())


def _humming_pads_more_than_marlin(moe: FusedMoEConfig) -> bool:
    """Humming pads a matrix to multiples of 256 rows and 128 columns. Marlin pads the intermediate size to 64."""
    hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
    gate_up = round_up(moe.w13_num_shards * inner, 256) * round_up(hidden, 128)
    down = round_up(hidden, 256) * round_up(inner, 128)
    return gate_up + down > (moe.w13_num_shards + 1) * round_up(inner, 64) * hidden


def _better_backends(moe: FusedMoEConfig, vllms: WNA16MoEBackend) -> tuple[WNA16MoEBackend, ...]:
    """Those to try, in order, before the one that vLLM ranks first."""
    if moe.moe_backend != "auto":
        return ()
    if moe.moe_parallel_config.enable_eplb:  # vLLM itself moves INT4 experts only on its Triton kernel.
        return _MARLINS if moe.has_bias else _MOVABLE
    if vllms == WNA16MoEBackend.HUMMING and _humming_pads_more_than_marlin(moe):
        return _MARLINS
    if vllms == WNA16MoEBackend.FLASHINFER_TRTLLM and _has_more_than_silu(moe):
        return _MARLINS
    return ()


class CudaInt4Experts(Int4Experts, Int4PerGroup32OnlineMoEMethod):
    """vLLM's method lends its kernel set-up, which follows `weight_format` to any group size."""

    def __init__(self, moe: FusedMoEConfig, group_size: int) -> None:
        super().__init__(moe, group_size)
        if moe.is_lora_enabled and moe.moe_parallel_config.enable_eplb:
            raise ValueError("vLLM moves experts without their LoRA weights; remove --enable-eplb or --enable-lora.")
        self.weight_format = WNA16WeightFormat(num_bits=4, group_size=group_size)
        self._weight_key = kInt4Static32 if group_size == 32 else kInt4Static
        self._vllms = _Kernel(
            *select_wna16_moe_backend(
                config=moe,
                weight_key=self._weight_key,
                quant_config=self.weight_format,
                may_have_zp=False,
                may_have_bias=moe.has_bias,
                allow_tile_padding=True,
            )
        )
        self.wna16_backend, self.experts_cls = self._better_kernel() or self._vllms
        self.kernel_name = self.experts_cls.__name__
        if moe.is_lora_enabled and self.wna16_backend == WNA16MoEBackend.TRITON:
            raise ValueError(
                "vLLM's Triton INT4 kernel accepts LoRA but leaves it out of the experts; serve with --moe-backend "
                f"marlin. Unless the checkpoint is INT4, you can also pass {KEEP_EXPERTS}."
            )
        if self.wna16_backend == WNA16MoEBackend.FLASHINFER_TRTLLM and _has_more_than_silu(moe):
            raise ValueError(_FLASHINFER_REFUSAL)

    def _better_kernel(self) -> _Kernel | None:
        oracle = WNA16MoEKernelOracle(self.moe, self._weight_key, None)
        fits_marlin = check_moe_marlin_supports_config(self.moe, self.group_size, allow_tile_padding=True)
        for backend in _better_backends(self.moe, self._vllms.backend):
            experts_cls, _ = oracle.try_backend(backend)
            if experts_cls is not None and (fits_marlin or backend not in _MARLINS):
                return _Kernel(backend, experts_cls)
        return None

    @property
    def supports_eplb(self) -> bool:
        return self.wna16_backend in _MOVABLE

    def loading_as_is(self, source: Any) -> Int4Experts | None:
        """The checkpoint's own method serves wherever it would do the same."""
        differs = (
            self.wna16_backend != self._vllms.backend
            or self.wna16_backend == WNA16MoEBackend.FLASHINFER_TRTLLM
            or self.moe.moe_parallel_config.enable_eplb
        )
        return super().loading_as_is(source) if differs else None

    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        self.replace_weights(layer, w13, w2)
        self._setup_kernel(layer)

    def apply_monolithic(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> torch.Tensor:
        """FlashInfer's kernel, which routes too. vLLM does not pass it the factor of the routing weights."""
        output = super().apply_monolithic(layer, *args, **kwargs)
        return output if layer.routed_scaling_factor == 1.0 else output.mul_(layer.routed_scaling_factor)
