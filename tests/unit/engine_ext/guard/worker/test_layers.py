from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, KVCacheTensor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from attention_backends.guard.checksums.layout import pieces_of
from engine_ext.guard.worker.layers import has_checksums, layer_views

SPEC = AttentionSpec(block_size=32, num_kv_heads=2, head_size=8, dtype=torch.bfloat16)


def test_block_spans_all_its_kernel_blocks_and_leaves_out_the_drafter():
    names, size = ["target", "drafter"], SPEC.page_size_bytes
    group = KVCacheGroup.from_layers(dict.fromkeys(names, FullAttentionManager.layer_config(SPEC)))
    cache = KVCacheConfig(5, [KVCacheTensor(10 * size, names, 5 * size, size)], [group])
    views = allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout.LBNHC, kernel_block_sizes=[8])
    modules = SimpleNamespace(static_forward_context={"drafter": mock.Mock(AttentionLayerBase, is_draft_layer=True)})
    runner = SimpleNamespace(kv_cache_config=cache, kv_caches=list(views.values()), compilation_config=modules)
    assert len(views["target"]) == 5 * 4
    assert pieces_of({0: list(layer_views(runner, 0).values())}).tolist() == [
        [[views["target"].data_ptr(), size, size // 4]]
    ]


def test_layer_that_pools_tokens_has_no_checksums():
    assert (has_checksums(SPEC), has_checksums(replace(SPEC, tokens_per_state=4))) == (True, False)
