"""The key transform in Triton, against its reference in float64."""

from unittest import mock

import torch

from attention_backends.kernels.keys import cuda, reference
from engine_ext.tuning.cases.tolerances import TENSOR_CORES, assert_close

# Tokens, key heads, query heads for each, the head's size, and the dtype.
KEY_SHAPES = [
    (1, 4, 8, 128, torch.bfloat16),
    (45, 3, 2, 80, torch.float16),
    (33, 2, 1, 24, torch.float32),
    (5, 1, 3, 512, torch.bfloat16),
]


class KeysCase:
    def __init__(self, device, num_tokens, kv_heads, group, size, dtype):
        # As in a model, the query and the key are views of one projection's output.
        self.fused = torch.empty(num_tokens, kv_heads * (group + 2) * size, dtype=dtype, device=device)
        query, key, _ = self.fused.split([kv_heads * group * size, kv_heads * size, kv_heads * size], 1)
        mean = self.fused.new_empty(kv_heads, size)
        matrices = self.fused.new_empty(2, kv_heads, size, size)
        self.operands = (query, key.unflatten(1, (kv_heads, size)), mean, matrices)
        self.results = cuda.empty_results(*self.operands)

    def fill(self):
        for tensor in (self.fused, *self.operands[2:]):
            tensor.normal_()

    def launch(self):
        """Always into the same results, since a graph's own are not written until it is replayed."""
        with mock.patch.object(cuda, "empty_results", return_value=self.results):
            cuda.transform(*self.operands)

    def check(self):
        expected = reference.transform(*(tensor.double() for tensor in self.operands))
        for found, exact in zip(self.results, expected, strict=True):
            assert_close(found, exact.to(found.dtype), slack=TENSOR_CORES)
