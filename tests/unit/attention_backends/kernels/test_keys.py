import pytest
import torch

from attention_backends.kernels.keys import cpu, reference
from engine_ext.tuning.cases.tolerances import assert_close

KV_HEADS = 3


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize(
    ("dtype", "num_tokens", "group", "size"),
    [(torch.bfloat16, 1, 2, 64), (torch.float16, 5, 1, 80), (torch.float32, 33, 3, 24)],
)
def test_each_head_gets_its_own_matrices(kernel, dtype, num_tokens, group, size):
    torch.manual_seed(0)
    # As in a model, the query and the key are views of one projection's output.
    fused = torch.randn(num_tokens, KV_HEADS * (group + 2) * size).to(dtype)
    untouched = fused.clone()
    query, key, _ = fused.split([KV_HEADS * group * size, KV_HEADS * size, KV_HEADS * size], 1)
    mean = torch.randn(KV_HEADS, size).to(dtype)
    matrices = torch.randn(2, KV_HEADS, size, size).to(dtype)
    query_matrices, key_matrices = matrices.double()
    queries = [part.double() @ query_matrices[head // group] for head, part in enumerate(query.split(size, 1))]
    keys = [(part.double() - mean[head]) @ key_matrices[head] for head, part in enumerate(key.split(size, 1))]

    new_query, new_key = kernel.transform(query, key, mean, matrices)
    assert_close(new_query, torch.cat(queries, 1).to(dtype))
    assert_close(new_key, torch.cat(keys, 1).to(dtype))
    assert torch.equal(fused, untouched)
