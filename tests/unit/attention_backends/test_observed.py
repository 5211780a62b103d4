from types import SimpleNamespace

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from attention_backends import observed

ONE_RANK = SimpleNamespace(world_size=1, rank_in_group=0, all_gather=lambda tensor, _axis: tensor)


def test_sinks_and_a_window_agree_with_transformers_and_leave_the_keys_uncentred(monkeypatch):
    """No engine without a GPU runs sinks."""
    monkeypatch.setattr(observed, "get_tp_group", lambda: ONE_RANK)
    torch.manual_seed(0)
    query, key, value = (torch.randn(40, heads, 16) for heads in (4, 2, 2))
    sinks = 2 * torch.randn(4)
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "head_size_v": 16}
    impl = SimpleNamespace(scale=0.25, sinks=sinks)
    layer = SimpleNamespace(layer_name="layers.3.attn", sliding_window=9, has_sink=True, impl=impl, **sizes)
    attention = observed.ObservedAttention(layer, 40, total_num_kv_heads=2)
    steps = zip(query.split(25), key.split(25), value.split(25), strict=True)
    found = torch.cat([attention.forward(*step) for step in steps])

    distances = torch.arange(40)[:, None] - torch.arange(40)
    mask = ((distances >= 0) & (distances < 9)).float().log()[None, None]
    module = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
    by_head = (part.transpose(0, 1)[None] for part in (query, key, value))
    expected, _ = eager_attention_forward(module, *by_head, mask, scaling=0.25)
    torch.testing.assert_close(found, expected.reshape(40, 64))
    assert not attention.fit().key_mean.any()
