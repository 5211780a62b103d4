import torch

# Relative error against float64: the output's own rounding, and for float32 the kernels' 16-bit activations.
RELATIVE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-4}
DTYPES = list(RELATIVE)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < RELATIVE[actual.dtype]
