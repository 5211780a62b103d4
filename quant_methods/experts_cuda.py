"""INT4 experts on a GPU: snug's kernel, or the one that vLLM ranks first (Humming, Marlin or Triton on Hopper)."""

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import (
    WNA16MoEBackend,
    WNA16WeightFormat,
    select_wna16_moe_backend,
)
from vllm.model_executor.layers.quantization.online.int4 import Int4PerGroup32OnlineMoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kInt4Static, kInt4Static32

from quant_methods.choice import takes_snugs_kernel
from quant_methods.experts import KEEP_EXPERTS, Int4Experts
from quant_methods.experts_triton import TritonInt4Experts, obstacle_to_triton, shape_of
from quant_methods.kernels.int4 import Int4


def int4_on_cuda(moe: FusedMoEConfig, group_size: int) -> Int4Experts:
    shape, obstacle = shape_of(moe, group_size), obstacle_to_triton(moe)
    ours = takes_snugs_kernel("expert_kernels", shape, obstacle, lambda: CudaInt4Experts(moe, group_size).kernel_name)
    if not ours and moe.moe_parallel_config.enable_eplb and moe.moe_backend == "auto":
        moe.moe_backend = "triton"  # The only one of vLLM's INT4 kernels whose experts can move between ranks.
    return (TritonInt4Experts if ours else CudaInt4Experts)(moe, group_size)


class CudaInt4Experts(Int4Experts, Int4PerGroup32OnlineMoEMethod):
    """vLLM's method lends its kernel set-up, which follows `weight_format` to any group size."""

    def __init__(self, moe: FusedMoEConfig, group_size: int) -> None:
        super().__init__(moe, group_size)
        self.weight_format = WNA16WeightFormat(num_bits=4, group_size=group_size)
        self.wna16_backend, self.experts_cls = select_wna16_moe_backend(
            config=moe,
            weight_key=kInt4Static32 if group_size == 32 else kInt4Static,
            quant_config=self.weight_format,
            may_have_zp=False,
            may_have_bias=moe.has_bias,
            allow_tile_padding=True,
        )
        if moe.is_lora_enabled and self.wna16_backend == WNA16MoEBackend.TRITON:
            raise ValueError(
                "vLLM's Triton INT4 kernel accepts LoRA but leaves it out of the experts, and --enable-eplb needs that "
                "kernel; serve with --moe-backend marlin and without --enable-eplb. Unless the checkpoint is INT4, "
                f"you can also pass {KEEP_EXPERTS}."
            )
        self.kernel_name = self.experts_cls.__name__

    def loading_as_is(self, source: object) -> None:
        return None

    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        self.replace_weights(layer, w13, w2)
        self._setup_kernel(layer)
