"""Other kernels for the same experts. Each is imported only when it is tried.

A peer takes the bench and a stack for its cleanup. It returns a launcher, which makes a case's launch.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from quant_methods.kernels.int4 import Int4, dequantize

Launch = Callable[[], torch.Tensor]


def _widened(weights: Int4) -> torch.Tensor:
    """The weights in BF16. They are widened one expert at a time, so that the float32 copy stays small."""
    matrices = []
    for packed, scales in zip(weights.packed, weights.scales, strict=True):
        matrices.append(dequantize(Int4(packed, scales)).bfloat16())
    return torch.stack(matrices)


def _torch_peer(bench: Any, stack: contextlib.ExitStack) -> Callable[[Any], Launch]:
    """torch's two grouped products alone: the sorting and the activation are not timed, and neither is the sum."""
    transposed = {}
    for weights in bench.layers:
        w13, w2 = weights.int4
        transposed[weights] = (_widened(w13).mT, _widened(w2).mT)

    def launcher(case: Any) -> Launch:
        w13, w2 = transposed[case.weights]
        expert_ids = case.topk_ids.flatten()
        assignments = expert_ids.argsort()  # By expert.
        expert_ends = expert_ids.bincount(minlength=len(w13)).cumsum(0).int()
        x = case.x[assignments // bench.shape.topk]
        router_weights = case.topk_weights.flatten()[assignments, None]

        gate, up = torch._grouped_mm(x, w13, expert_ends).chunk(2, -1)
        activated = (torch.nn.functional.silu(gate) * up * router_weights).bfloat16()
        expert_outputs = torch._grouped_mm(activated, w2, expert_ends)
        out = expert_outputs[assignments.argsort()].unflatten(0, case.topk_ids.shape).sum(1)

        def launch() -> torch.Tensor:
            torch._grouped_mm(x, w13, expert_ends)
            torch._grouped_mm(activated, w2, expert_ends)
            return out

        return launch

    return launcher


@functools.cache
def _start_one_rank() -> Any:
    """Start what vLLM's layers need of a worker. The cache keeps the returned folder, which holds the ranks' store."""
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.v1.worker.workspace import init_workspace_manager

    folder = tempfile.TemporaryDirectory()
    init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    init_workspace_manager(torch.device("cuda", 0))
    return folder


def _vllm_layer(weights: Any, prefix: str, is_int4: bool) -> Any:
    """vLLM's own layer of routed experts, with these weights in INT4 or widened to BF16."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.utils.torch_utils import set_default_torch_dtype

    from quant_methods.config import SnugConfig

    shape = weights.shape
    with set_default_torch_dtype(torch.bfloat16), torch.device("cuda"):
        runner = FusedMoEFactory(
            shape.experts,
            shape.topk,
            shape.hidden,
            shape.intermediate,
            params_dtype=torch.bfloat16,
            quant_config=SnugConfig() if is_int4 else None,
            prefix=prefix,
        )
    layer = runner.routed_experts
    w13, w2 = weights.int4
    if is_int4:
        # These are copies, because a kernel's set-up may rearrange its weights in place.
        own_w13 = Int4(w13.packed.clone(), w13.scales.clone())
        own_w2 = Int4(w2.packed.clone(), w2.scales.clone())
        layer.quant_method.install(layer, own_w13, own_w2)
    else:
        layer.w13_weight.data = _widened(w13)
        layer.w2_weight.data = _widened(w2)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _vllm_peer(bench: Any, stack: contextlib.ExitStack, backend: str, is_int4: bool) -> Callable[[Any], Launch]:
    """vLLM's own kernel, set up as `--moe-backend` would."""
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    config = VllmConfig(kernel_config=KernelConfig(moe_backend=backend))
    stack.enter_context(set_current_vllm_config(config))
    _start_one_rank()
    stack.enter_context(set_forward_context(None, config))
    layers = {weights: _vllm_layer(weights, f"layers.{index}", is_int4) for index, weights in enumerate(bench.layers)}

    def launcher(case: Any) -> Launch:
        layer = layers[case.weights]
        return lambda: layer.quant_method.apply(layer, case.x, case.topk_weights, case.topk_ids, None, None)

    return launcher


IN_TORCH = {"torch BF16": _torch_peer}
IN_VLLM = {
    "Triton BF16": functools.partial(_vllm_peer, backend="triton", is_int4=False),
    "Triton INT4": functools.partial(_vllm_peer, backend="triton", is_int4=True),
    "Marlin": functools.partial(_vllm_peer, backend="marlin", is_int4=True),
    "Humming": functools.partial(_vllm_peer, backend="humming", is_int4=True),
}
