"""gpt-oss's MXFP4 experts on the CPU. vLLM's own method loads them, and they stay as they are."""

from typing import Any

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod
from vllm.utils.math_utils import round_up

from engine_ext.cpu.layers.experts import OnCpuKernel
from quant_methods.kernels.linear.cpu_mxfp4 import GROUP_SIZE, Mxfp4


class CpuMxfp4Experts(OnCpuKernel, GptOssMxfp4MoEMethod):
    weight_dtype = "gpt_oss_mxfp4"  # The model's loader goes by this.
    supports_eplb = False
    skip_forward_padding = False
    has_unpadded_output = False
    is_monolithic = False

    def __init__(self, moe: FusedMoEConfig) -> None:
        # This skips the base's constructor, which looks for CPU kernels that vLLM's CUDA wheel lacks.
        FusedMoEMethodBase.__init__(self, moe)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any, **named: Any
    ) -> tuple[int, int]:
        """A rank gets whole groups."""
        return hidden_size, round_up(intermediate_size_per_partition, GROUP_SIZE)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.prepare(layer)

    def weights(self, layer: RoutedExperts) -> tuple[Mxfp4, Mxfp4]:
        return Mxfp4(layer.w13_weight, layer.w13_weight_scale), Mxfp4(layer.w2_weight, layer.w2_weight_scale)


def install() -> None:
    GptOssMxfp4Config._make_moe_method = lambda config, moe: CpuMxfp4Experts(moe)
