"""Other kernels for the same experts. Each is imported only when it is tried."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from quant_methods.kernels.int4 import Int4, dequantize

Launch = Callable[[], torch.Tensor]


def _widened(weights: Int4) -> torch.Tensor:
    return torch.stack([dequantize(Int4(*expert)).bfloat16() for expert in zip(*weights, strict=True)])


def _grouped(bench: Any, stack: contextlib.ExitStack) -> Callable[[Any], Launch]:
    """torch's two grouped products alone: the sorting and the activation are not timed, and neither is the sum."""
    wide = {weights: [_widened(matrix).mT for matrix in weights.int4] for weights in bench.layers}

    def launcher(case: Any) -> Launch:
        (w13, w2), ids = wide[case.weights], case.topk_ids.flatten()
        order, ends = ids.argsort(), ids.bincount(minlength=len(w13)).cumsum(0).int()
        x = case.x[order // bench.shape.topk]
        gate, up = torch._grouped_mm(x, w13, ends).chunk(2, -1)
        inner = (torch.nn.functional.silu(gate) * up * case.topk_weights.flatten()[order, None]).bfloat16()
        out = torch._grouped_mm(inner, w2, ends)[order.argsort()].unflatten(0, case.topk_ids.shape).sum(1)

        def launch() -> torch.Tensor:
            torch._grouped_mm(x, w13, ends)
            torch._grouped_mm(inner, w2, ends)
            return out

        return launch

    return launcher


@functools.cache
def _start_one_rank() -> Any:
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.v1.worker.workspace import init_workspace_manager

    folder = tempfile.TemporaryDirectory()
    init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    init_workspace_manager(torch.device("cuda", 0))
    return folder


def _vllm(backend: str, int4: bool, bench: Any, stack: contextlib.ExitStack) -> Callable[[Any], Launch]:
    """vLLM's own layer, set up as `--moe-backend` would."""
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.utils.torch_utils import set_default_torch_dtype

    from quant_methods.config import SnugConfig

    config, shape, layers = VllmConfig(kernel_config=KernelConfig(moe_backend=backend)), bench.shape, {}
    sizes, quantization = (shape.experts, shape.topk, shape.hidden, shape.intermediate), SnugConfig() if int4 else None
    stack.enter_context(set_current_vllm_config(config))
    _start_one_rank()
    stack.enter_context(set_forward_context(None, config))
    for index, weights in enumerate(bench.layers):
        with set_default_torch_dtype(torch.bfloat16), torch.device("cuda"):
            runner = FusedMoEFactory(
                *sizes, params_dtype=torch.bfloat16, quant_config=quantization, prefix=f"layers.{index}"
            )
        layers[weights] = layer = runner.routed_experts
        if int4:
            layer.quant_method.install(layer, *(Int4(*map(torch.clone, matrix)) for matrix in weights.int4))
        else:
            layer.w13_weight.data, layer.w2_weight.data = map(_widened, weights.int4)
            layer.quant_method.process_weights_after_loading(layer)

    def launcher(case: Any) -> Launch:
        layer = layers[case.weights]
        return lambda: layer.quant_method.apply(layer, case.x, case.topk_weights, case.topk_ids, None, None)

    return launcher


IN_TORCH = {"torch BF16": _grouped}
IN_VLLM = {
    "Triton BF16": functools.partial(_vllm, "triton", False),
    "Triton INT4": functools.partial(_vllm, "triton", True),
    "Marlin": functools.partial(_vllm, "marlin", True),
    "Humming": functools.partial(_vllm, "humming", True),
}
