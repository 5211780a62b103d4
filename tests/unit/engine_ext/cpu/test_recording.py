import pytest
import torch

from engine_ext.cpu import elementwise
from engine_ext.cpu.recording import Recording
from quant_methods.kernels.linear.cpu import linear


@torch.inference_mode()
def test_replay_follows_new_inputs_through_kernels_views_and_writes_in_place():
    def forward():
        y = linear(x[:, :32], weight).float().mul_(2)
        values, chosen = y.topk(3)
        return torch.zeros_like(y).scatter_add_(1, chosen, values.softmax(-1)).T.reshape(-1) * 0.5 + y.flatten()

    torch.manual_seed(0)
    x = torch.randn(2, 64).bfloat16()
    weight = torch.randn(8, 32).bfloat16()
    recording = Recording(torch.bfloat16)
    with recording.capture():
        output = forward()
    first = output.clone()
    x.normal_()
    recording.replay()
    assert recording.is_complete
    assert torch.equal(output, forward())
    assert not torch.equal(output, first)


@pytest.mark.parametrize(
    "read", [torch.Tensor.numpy, torch.Tensor.tolist, torch.nonzero, bool, int, lambda x: x[x > 0]]
)
@torch.inference_mode()
def test_call_that_python_may_have_steered_is_not_complete(read):
    recording = Recording(torch.bfloat16)
    with recording.capture():
        read(torch.ones(1))
    assert not recording.is_complete


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.inference_mode()
def test_replayed_sums_and_products_have_torchs_own_bits(dtype):
    def forward():
        return [a + b * 0.22, a + b[0], a * b, a.add(b, alpha=3), a.T + b.T, a[0, :7] * 0.3, a + b.float(), a * 3]

    torch.manual_seed(0)
    a, b = torch.zeros(2, 32, 32, dtype=dtype)
    recording = Recording(dtype)
    with recording.capture():
        outputs = forward()
    a.normal_()
    b.normal_()
    recording.replay()
    assert all(map(torch.equal, outputs, forward()))
    assert sum(call.func.__module__ == elementwise.__name__ for call in recording.calls) == 2
