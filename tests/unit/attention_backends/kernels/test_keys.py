import pytest
import torch

from attention_backends.kernels.keys import cpu, reference

from rig.tolerances import DTYPES, assert_close


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize(
    ("dtype", "tokens", "group", "size"), [*zip(DTYPES, (1, 5, 33), (2, 1, 3), (64, 80, 24), strict=True)]
)
def test_each_head_gets_its_own_matrices(kernel, dtype, tokens, group, size):
    torch.manual_seed(0)
    fused = torch.randn(tokens, 3 * (group + 2) * size).to(dtype)
    query, key, _ = (before := fused.clone()).split([3 * group * size, 3 * size, 3 * size], 1)
    mean, matrices = torch.randn(3, size).to(dtype), torch.randn(2, 3, size, size).to(dtype)
    queries = [part.double() @ matrices[0, head // group].double() for head, part in enumerate(query.split(size, 1))]
    keys = [(part.double() - mean[head]) @ matrices[1, head].double() for head, part in enumerate(key.split(size, 1))]
    for found, expected in zip(kernel.transform(query, key, mean, matrices), (queries, keys), strict=True):
        assert_close(found, torch.cat(expected, 1).to(dtype))
    assert torch.equal(before, fused)
