"""The activations for which vLLM's layers call a compiled operation on the CPU. Each writes to `out`."""

import torch


def gelu_new(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


def gelu_fast(out: torch.Tensor, x: torch.Tensor) -> None:
    gelu_new(out, x)


def gelu_quick(out: torch.Tensor, x: torch.Tensor) -> None:
    torch.mul(x, torch.sigmoid(1.702 * x), out=out)


OPERATIONS = (gelu_new, gelu_fast, gelu_quick)
