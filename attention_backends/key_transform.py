"""The key transform's kernel for each device."""

import functools
from collections.abc import Callable

import torch
from vllm.utils.torch_utils import direct_register_custom_op

Transform = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@functools.cache
def transform_for(is_cpu: bool) -> Transform:
    """The imports are late, so that a GPU's worker never imports numba."""
    if is_cpu:
        from attention_backends.kernels.keys import cpu

        return cpu.transform

    from attention_backends.kernels.keys import cuda

    # As an operation of its own, it is one node of the layer's compiled graph.
    direct_register_custom_op("snug_transform_keys", cuda.transform, fake_impl=cuda.empty_results)
    return torch.ops.vllm.snug_transform_keys
