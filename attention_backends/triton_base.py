"""What snug's two Triton backends, for GQA and for MLA, share."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from quant_methods.formats import FP8_CACHES


class TritonFp8Backend(AttentionBackend):
    """Tells vLLM what the Triton kernels can serve."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = [*FP8_CACHES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # The host's longest query sizes the launch.
