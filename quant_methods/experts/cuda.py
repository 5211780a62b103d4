"""INT4 experts on a GPU: the choice of a method, and the method that runs on one of vLLM's kernels.

On Hopper those are Humming, Marlin and vLLM's Triton kernel.
"""

import contextlib
import copy
from collections.abc import Sequence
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

from quant_methods.experts.activation import is_plain_swiglu
from quant_methods.experts.int4 import KEEP_EXPERTS, Int4Experts
from quant_methods.experts.padding import MARLIN_BACKENDS, num_padded_weights
from quant_methods.experts.triton_kernel import TritonInt4Experts, obstacle_to_triton, shape_of
from quant_methods.kernel_choice import OwnKernel, takes_snugs_kernel
from quant_methods.kernels.int4 import Int4
from quant_methods.options import Options

# These keep each expert as one slice of every tensor, which is all that expert load balancing (EPLB) moves.
_EPLB_BACKENDS = (WNA16MoEBackend.TRITON, *MARLIN_BACKENDS)

_BACKEND_NAMES = ("marlin", "humming", "triton")  # As --moe-backend has them, in the order to fall back on.

_FLASHINFER_REFUSAL = (
    "FlashInfer's INT4 kernel would leave out this model's routed_scaling_factor or a part of its activation; "
    "unset VLLM_USE_FLASHINFER_MOE_INT4, and name no --moe-backend."
)


class _Kernel(NamedTuple):
    backend: WNA16MoEBackend
    experts_cls: type


class _NoKernelLeft(Exception):
    """Each of vLLM's kernels for the layer is to be avoided."""


def int4_on_cuda(moe: FusedMoEConfig, options: Options, group_size: int) -> Int4Experts:
    """The method for one layer: on snug's Triton kernels, or on one of vLLM's."""
    avoided = options.avoid_kernels

    def stock_kernel_name() -> str | None:
        try:
            return CudaInt4Experts(moe, group_size, avoided).kernel_name
        except _NoKernelLeft:
            return None

    ours = OwnKernel(TritonInt4Experts.kernel_name, shape_of(moe, group_size), obstacle_to_triton(moe))
    if takes_snugs_kernel("expert_kernels", options.expert_kernels, avoided, ours, stock_kernel_name):
        return TritonInt4Experts(moe, group_size)
    return CudaInt4Experts(moe, group_size, avoided)


class CudaInt4Experts(Int4Experts, Int4PerGroup32OnlineMoEMethod):
    """Runs on one of vLLM's kernels.

    vLLM's own INT4 method lends `_setup_kernel`. In spite of that class's name, it follows `weight_format` to any group
    size. It also reads `wna16_backend` and `experts_cls`.
    """

    def __init__(self, moe: FusedMoEConfig, group_size: int, avoided: Sequence[str] = ()) -> None:
        super().__init__(moe, group_size)
        if moe.is_lora_enabled and moe.moe_parallel_config.enable_eplb:
            raise ValueError("vLLM moves experts without their LoRA weights; remove --enable-eplb or --enable-lora.")
        self.weight_format = WNA16WeightFormat(num_bits=4, group_size=group_size)
        self._weight_key = kInt4Static32 if group_size == 32 else kInt4Static

        self._stock_kernel = self._select_stock_kernel(moe)
        kernel = self._select_better_kernel() or self._stock_kernel
        if kernel.experts_cls.__name__ in avoided:
            kernel = self._select_next_kernel(avoided)
        self.wna16_backend = kernel.backend
        self.experts_cls = kernel.experts_cls
        self.kernel_name = kernel.experts_cls.__name__

        if moe.is_lora_enabled and kernel.backend == WNA16MoEBackend.TRITON:
            raise ValueError(
                "vLLM's Triton INT4 kernel accepts LoRA but leaves it out of the experts; serve with --moe-backend "
                f"marlin. Unless the checkpoint is INT4, you can also pass {KEEP_EXPERTS}."
            )
        if kernel.backend == WNA16MoEBackend.FLASHINFER_TRTLLM and not is_plain_swiglu(moe):
            raise ValueError(_FLASHINFER_REFUSAL)

    def _select_stock_kernel(self, moe: FusedMoEConfig) -> _Kernel:
        """The kernel that vLLM ranks first, or the one that `moe` names."""
        backend, experts_cls = select_wna16_moe_backend(
            config=moe,
            weight_key=self._weight_key,
            quant_config=self.weight_format,
            may_have_zp=False,
            may_have_bias=self.moe.has_bias,
            allow_tile_padding=True,
        )
        return _Kernel(backend, experts_cls)

    def _select_better_kernel(self) -> _Kernel | None:
        """The first of the better backends that can run this layer, if there is one."""
        oracle = WNA16MoEKernelOracle(self.moe, self._weight_key, None)
        fits_marlin = check_moe_marlin_supports_config(self.moe, self.group_size, allow_tile_padding=True)
        for backend in _better_backends(self.moe, self._stock_kernel.backend):
            experts_cls, _ = oracle.try_backend(backend)
            if experts_cls is not None and (fits_marlin or backend not in MARLIN_BACKENDS):
                return _Kernel(backend, experts_cls)
        return None

    def _select_next_kernel(self, avoided: Sequence[str]) -> _Kernel:
        """vLLM gives only the first of its ranking, so this asks for each backend by name."""
        names = _BACKEND_NAMES if self.moe.moe_backend == "auto" else ()
        for name in names:
            moe = copy.copy(self.moe)
            moe.moe_backend = name
            with contextlib.suppress(ValueError):  # That backend cannot run the layer.
                kernel = self._select_stock_kernel(moe)
                if kernel.experts_cls.__name__ not in avoided:
                    return kernel
        raise _NoKernelLeft

    @property
    def supports_eplb(self) -> bool:
        return self.wna16_backend in _EPLB_BACKENDS

    def is_same_as_stock(self) -> bool:
        return (
            self.wna16_backend == self._stock_kernel.backend
            and self.wna16_backend != WNA16MoEBackend.FLASHINFER_TRTLLM  # That one needs `apply_monolithic` below.
            and not self.moe.moe_parallel_config.enable_eplb
        )

    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        self.replace_weights(layer, w13, w2)
        self._setup_kernel(layer)

    def apply_monolithic(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run FlashInfer's kernel, which also routes. vLLM does not pass it the factor of the routing weights."""
        output = super().apply_monolithic(layer, *args, **kwargs)
        if layer.routed_scaling_factor != 1.0:
            output.mul_(layer.routed_scaling_factor)
        return output


def _better_backends(moe: FusedMoEConfig, stock_backend: WNA16MoEBackend) -> tuple[WNA16MoEBackend, ...]:
    """The backends to try, in order, before the one that vLLM ranks first."""
    if moe.moe_backend != "auto":
        return ()
    if moe.moe_parallel_config.enable_eplb:  # vLLM itself moves INT4 experts only on its Triton kernel.
        return MARLIN_BACKENDS if moe.has_bias else _EPLB_BACKENDS
    if stock_backend == WNA16MoEBackend.HUMMING and _humming_pads_more_than_marlin(moe):
        return MARLIN_BACKENDS
    if stock_backend == WNA16MoEBackend.FLASHINFER_TRTLLM and not is_plain_swiglu(moe):
        return MARLIN_BACKENDS
    return ()


def _humming_pads_more_than_marlin(moe: FusedMoEConfig) -> bool:
    return num_padded_weights(moe, WNA16MoEBackend.HUMMING) > num_padded_weights(moe, WNA16MoEBackend.MARLIN)


def require_routed_scale(model: torch.nn.Module) -> None:
    """Refuse experts that FlashInfer's INT4 kernel would get wrong, under a method that is not snug's.

    Those are the experts of a checkpoint that snug does not convert, so `CudaInt4Experts` cannot put them right.
    """
    for layer in model.modules():
        if not isinstance(layer, RoutedExperts) or isinstance(layer.quant_method, Int4Experts):
            continue
        # Several of vLLM's methods for integer weights have this attribute, and they share no base class that does.
        backend = vars(layer.quant_method).get("wna16_backend")
        if backend != WNA16MoEBackend.FLASHINFER_TRTLLM:
            continue
        if layer.routed_scaling_factor != 1.0 or not is_plain_swiglu(layer.moe_config):
            raise ValueError(_FLASHINFER_REFUSAL)
