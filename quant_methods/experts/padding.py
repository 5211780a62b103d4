"""How many weights an expert has on one rank, and how many once one of vLLM's kernels for integers has padded it."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.utils.math_utils import round_up

MARLIN_BACKENDS = (WNA16MoEBackend.MARLIN, WNA16MoEBackend.BATCHED_MARLIN)


def num_weights(moe: FusedMoEConfig) -> int:
    return (moe.w13_num_shards + 1) * moe.hidden_dim * moe.intermediate_size_per_partition


def num_padded_weights(moe: FusedMoEConfig, backend: WNA16MoEBackend) -> int:
    """Humming pads a matrix to multiples of 256 rows and 128 columns. Marlin pads the intermediate size to 64."""
    hidden_size = moe.hidden_dim
    intermediate_size = moe.intermediate_size_per_partition
    if backend == WNA16MoEBackend.HUMMING:
        w13 = round_up(moe.w13_num_shards * intermediate_size, 256) * round_up(hidden_size, 128)
        w2 = round_up(hidden_size, 256) * round_up(intermediate_size, 128)
        return w13 + w2
    if backend in MARLIN_BACKENDS:
        return (moe.w13_num_shards + 1) * hidden_size * round_up(intermediate_size, 64)
    return num_weights(moe)
