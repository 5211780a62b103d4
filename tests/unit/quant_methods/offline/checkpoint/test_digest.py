from unittest import mock

import pytest
import torch
from blake3 import blake3
from safetensors.torch import save_file

from quant_methods.offline.checkpoint import digest
from quant_methods.offline.checkpoint.digest import weights_digest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


def saved(folder, *shards):
    files = [folder / f"{index}.safetensors" for index in range(len(shards))]
    for shard, file in zip(shards, files, strict=True):
        save_file(shard, file)
    return files


def test_definition_is_the_one_that_stored_files_hold(tmp_path):
    tensors = {"a": torch.tensor([[1, 2, 3]], dtype=torch.uint8), "b": torch.tensor(1.0, dtype=torch.bfloat16)}
    parts = b"a U8 [1, 3]\n\1\2\3", b"b BF16 []\n\x80\x3f"
    total = sum(int.from_bytes(blake3(part).digest(16)) for part in parts)
    assert weights_digest(saved(tmp_path, tensors)) == f"{total % 2**128:032x}"


def test_sharding_changes_nothing_and_any_element_changes_it(tmp_path):
    tensors = {"a": torch.zeros(2, 3), "b": torch.ones(2, 3), "empty": torch.ones(0)}
    whole = weights_digest(saved(tmp_path, tensors))
    assert weights_digest(saved(tmp_path, *({name: tensor} for name, tensor in tensors.items()))) == whole
    assert weights_digest(saved(tmp_path, tensors | {"a": tensors["b"], "b": tensors["a"]})) != whole
    for index in range(6):
        changed = torch.zeros(6).index_fill_(0, torch.tensor(index), 1).view(2, 3)
        assert weights_digest(saved(tmp_path, tensors | {"a": changed})) != whole


def test_file_is_read_once_and_each_time_where_nothing_can_be_kept(tmp_path, cache, monkeypatch):
    files = saved(tmp_path, {"a": torch.ones(3)})
    read_file = mock.Mock(wraps=digest._sum_of_tensors)
    monkeypatch.setattr(digest, "_sum_of_tensors", read_file)
    first = weights_digest(files)
    assert (weights_digest(files), read_file.call_count) == (first, 1)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(files[0] / "under a file"))
    assert (weights_digest(files), read_file.call_count) == (first, 2)
