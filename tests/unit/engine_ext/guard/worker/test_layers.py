from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
    KVQuantMode,
    MLAAttentionSpec,
    SparseCacheRole,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from attention_backends.guard.checksums.layout import pieces_of
from attention_backends.kernels.indexer import cpu as indexer
from engine_ext.guard.worker.layers import has_checksums, layers_of

SPEC = AttentionSpec(block_size=32, num_kv_heads=2, head_size=8, dtype=torch.bfloat16)


def runner_of(specs, modules, kernel_block_size=8):
    size = next(iter(specs.values())).page_size_bytes
    group = KVCacheGroup.from_layers({name: FullAttentionManager.layer_config(spec) for name, spec in specs.items()})
    cache = KVCacheConfig(5, [KVCacheTensor(5 * len(specs) * size, list(specs), 5 * size, size)], [group])
    views = allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout.LBNHC, kernel_block_sizes=[kernel_block_size])
    compilation = SimpleNamespace(static_forward_context=modules)
    return SimpleNamespace(kv_cache_config=cache, kv_caches=list(views.values()), compilation_config=compilation)


def test_block_spans_all_its_kernel_blocks_and_leaves_out_the_drafter():
    drafter = mock.Mock(AttentionLayerBase, is_draft_layer=True)
    runner = runner_of(dict.fromkeys(["target", "drafter"], SPEC), {"drafter": drafter})
    assert len(runner.kv_caches[0]) == 5 * 4
    size = SPEC.page_size_bytes
    slot_bytes = size // 32
    assert pieces_of(layers_of(runner, 0)).tolist() == [
        [runner.kv_caches[0].data_ptr(), size, size // 4, 8, slot_bytes, slot_bytes // 4, 1]
    ]


def test_write_to_the_sparse_indexer_changes_only_its_own_slot():
    """Its block has all the keys and then all the scales, so a slot is not a row of vLLM's view."""
    spec = MLAAttentionSpec(
        block_size=32, num_kv_heads=1, head_size=132, dtype=torch.uint8, cache_role=SparseCacheRole.INDEXER
    )
    runner = runner_of({"indexer": spec}, {"indexer": object.__new__(DeepseekV32IndexerCache)}, kernel_block_size=16)
    indexer.write(runner.kv_caches[0].squeeze(1), torch.randn(1, 128), torch.tensor([3 * 32 + 21]))
    ((keys, scales), is_by_slot, _), *_ = layers_of(runner, 0)
    assert is_by_slot
    for tensor in (keys, scales):
        assert tensor.any(-1).nonzero().tolist() == [[3, 1, 0, 5]]


@pytest.mark.parametrize(
    ("changes", "is_by_slot"),
    [
        ({}, True),
        ({"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}, True),
        ({"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR, "state_content_bytes": 656}, True),
        ({"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR, "state_content_bytes": 584}, False),
        ({"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.NVFP4}, False),
        ({"dtype": torch.uint8}, False),
        ({"num_head_slots": 2, "state_content_bytes": 32}, False),
        ({"cache_role": SparseCacheRole.INDEXER}, False),
    ],
)
def test_format_that_may_keep_its_scales_apart_is_summed_by_block(changes, is_by_slot):
    (layer,) = layers_of(runner_of({"layer": replace(SPEC, **changes)}, {}), 0)
    assert layer.is_by_slot == is_by_slot


def test_deepseek_v4_entry_has_its_values_and_its_scales():
    """vLLM's writer puts a block's 576 bytes of values for each entry first, and then 8 bytes of scales for each."""
    spec = MLAAttentionSpec(
        block_size=32, num_kv_heads=1, head_size=512, dtype=torch.uint8, tokens_per_state=4, state_content_bytes=584
    )
    runner = runner_of({"layer": spec}, {"layer": type("DeepseekV4Attention", (), {})()}, kernel_block_size=32)
    block = runner.kv_caches[0][3].view(-1)
    block[5 * 576 : 6 * 576] = block[8 * 576 + 5 * 8 : 8 * 576 + 6 * 8] = 1
    ((tensors, is_by_slot, slots_per_entry),) = layers_of(runner, 0)
    assert (is_by_slot, slots_per_entry) == (True, 4)
    for tensor in tensors:
        assert tensor.any(-1).nonzero().tolist() == tensor.all(-1).nonzero().tolist() == [[3, 0, 0, 5]]


def test_compressed_layer_has_checksums_unless_its_blocks_are_sharded():
    compressed = replace(SPEC, tokens_per_state=4)
    assert has_checksums(compressed)
    assert has_checksums(SPEC, is_sharded=True)
    assert not has_checksums(compressed, is_sharded=True)
