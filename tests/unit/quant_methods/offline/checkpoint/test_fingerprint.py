import hashlib

import torch
from safetensors.torch import save_file

from quant_methods.offline.checkpoint.fingerprint import fingerprint


def test_sample_ignores_the_sharding_and_sees_a_change_in_any_kind_of_tensor(tmp_path):
    def sample(*shards):
        for index, shard in enumerate(shards):
            save_file(shard, tmp_path / f"{index}.safetensors")
        return fingerprint([str(tmp_path / f"{index}.safetensors") for index in range(len(shards))])

    torch.manual_seed(0)
    tensors = {f"layers.{layer}.{kind}": torch.randn(4, 8).bfloat16() for layer in range(5) for kind in ("q", "k")}
    tensors |= {"norm": torch.ones(8), "k_scale": torch.tensor(0.5)}
    items = list(tensors.items())
    whole = sample(tensors)
    assert sample(dict(items[1::2]), dict(items[::2])) == whole
    for name in ("layers.0.q", "layers.2.k", "layers.4.k", "norm", "k_scale"):
        assert sample(tensors | {name: tensors[name] * 2}) != whole


def test_definition_is_the_one_that_stored_checkpoints_hold(tmp_path):
    tensors = {f"a.{index}": torch.full((2, 5000), index, dtype=torch.uint8) for index in (1, 2, 3, 10)}
    save_file(tensors, tmp_path / "model.safetensors")
    sampled = b"a.1" + b"\1" * 4096 + b"a.2" + b"\2" * 4096 + b"a.3" + b"\3" * 4096  # Names sort as text.
    assert fingerprint([tmp_path / "model.safetensors"]) == hashlib.sha256(sampled).hexdigest()[:32]
