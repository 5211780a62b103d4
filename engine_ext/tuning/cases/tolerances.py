"""How near a kernel must come to its reference."""

import torch

# Relative error against float64: the output's own rounding, and for float32 the kernels' 16-bit activations.
RELATIVE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-4}
# Matrix units also want 16 bits for the weights, the activations between two products, and the probabilities.
TENSOR_CORES = 2.5


def assert_close(actual: torch.Tensor, expected: torch.Tensor, slack: float = 1) -> None:
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < slack * RELATIVE[actual.dtype], f"relative error {error:.2g}"
