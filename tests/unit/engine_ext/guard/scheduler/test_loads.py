"""vLLM's own checksums between peers, as snug counts them. Their kernels need a GPU, so the sums here are made up."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.scheduler.loads import CountingKVChecksums

stock = pytest.importorskip("vllm.distributed.kv_transfer.kv_checksum.scheduler", reason="they came with vLLM 0.36")


@pytest.mark.parametrize(
    ("sent", "is_lenient", "is_used", "is_verified"),
    [
        (7, True, True, True),
        (8, True, False, False),
        (None, True, True, False),  # The other engine does not have them on.
        (None, False, False, False),
    ],
)
def test_load_is_used_unless_it_differs_or_the_user_asked_for_checksums(sent, is_lenient, is_used, is_verified):
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
    checksums = object.__new__(stock.KVChecksumScheduler)
    checksums._num_workers = 1
    checksums._groups = {0: (KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)}), 16)}
    extend_instance(checksums, CountingKVChecksums)
    checksums.loads = SimpleNamespace(verified_ids=set())
    checksums.is_lenient = is_lenient

    pending = stock._Pending(stock.KVChecksumBlocks(16, {0: (0, [3])}))
    received = {0: stock.KVChecksumGroup(0, [(1, 0)], np.array([[7]], np.uint64))}
    pending.reports[0, 0, 0] = (received, stock.KVChecksumRecord((0, 0, 0), {}, frozenset(), {0: 1}))
    if sent is not None:
        pending.expected = stock.KVChecksumPayload(1, 16, {0: (1, 16, 0, np.array([sent], np.uint64))})
    assert checksums._verify("request", pending) == is_used
    assert ("request" in checksums.loads.verified_ids) == is_verified
