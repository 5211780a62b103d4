"""What loading makes, what it costs in memory, and what it refuses."""

import re
from typing import NamedTuple

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe import RoutedExperts

from rig.engines import BLOCK_SIZE, TINY, on_the_cpu, scheduler_of, start
from rig.faults import StockWorker
from rig.logs import listening
from rig.models.checkpoints import save_tiny
from rig.processes import run_python


class Measurements(NamedTuple):
    """Of an engine that has since stopped."""

    num_tokens: int  # How many its cache holds.
    cache_bytes: int
    guard_bytes: int  # What the guard keeps for each block and slot, in the worker and in the scheduler.
    guard_block_tables: float  # What it keeps for each request, in multiples of vLLM's own block table.
    heads_are_contiguous: list[bool]  # For each head's part of one block.
    expert_bytes: list[int]  # By layer.
    log: str


def expert_bytes_of(worker):
    layers = [layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts)]
    return [sum(tensor.nbytes for tensor in layer.parameters()) for layer in layers]


def cache_bytes_of(worker):
    storages = [tensor.untyped_storage() for tensor in worker.model_runner.kv_caches]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}  # Layers may share one.
    return sum(sizes.values())


def heads_are_contiguous(worker):
    block = worker.model_runner.kv_caches[0][0]
    return [head.is_contiguous() for head in block]


def guard_memory_of(worker):
    (records,) = worker.inspector.records.by_group.values()
    (block_table,) = worker.model_runner.block_tables.input_block_tables
    bytes_for_requests = records.expected.nbytes + records.tile_sums.nbytes
    bytes_for_blocks = worker.inspector.records.nbytes - bytes_for_requests
    return bytes_for_blocks, bytes_for_requests / block_table.nbytes


def measure(checkpoint, **arguments):
    with listening() as log, start(checkpoint, **arguments) as llm:
        scheduler = scheduler_of(llm)
        ledger_bytes = 8 * sum(map(len, (scheduler.ledger.tags, scheduler.ledger.labels, scheduler.ledger.writers)))
        ((workers_guard_bytes, guard_block_tables),) = llm.collective_rpc(guard_memory_of)
        return Measurements(
            num_tokens=scheduler.kv_cache_config.num_blocks * BLOCK_SIZE,
            cache_bytes=llm.collective_rpc(cache_bytes_of)[0],
            guard_bytes=workers_guard_bytes + ledger_bytes,
            guard_block_tables=guard_block_tables,
            heads_are_contiguous=llm.collective_rpc(heads_are_contiguous)[0],
            expert_bytes=llm.collective_rpc(expert_bytes_of)[0],
            log=log.text,
        )


@pytest.fixture(scope="module")
def with_defaults(tiny):
    return measure(tiny())


def test_same_bytes_hold_twice_the_tokens_and_the_guard_stays_small(tiny, with_defaults):
    in_16_bits = measure(tiny(), kv_cache_dtype="bfloat16")
    for engine in (with_defaults, in_16_bits):
        assert engine.cache_bytes == TINY["kv_cache_memory_bytes"]
        assert engine.guard_bytes / engine.num_tokens == 18.5
        assert engine.guard_block_tables < 2.25
    assert with_defaults.num_tokens == 2 * in_16_bits.num_tokens


@on_the_cpu
def test_a_heads_part_of_a_block_is_one_run_of_bytes(with_defaults):
    assert len(with_defaults.heads_are_contiguous) > 1
    assert all(with_defaults.heads_are_contiguous)


def test_experts_take_four_and_a_half_bits_and_the_message_says_so(with_defaults):
    weights_per_layer = 4 * 3 * 128 * 256
    assert [8 * num_bytes / weights_per_layer for num_bytes in with_defaults.expert_bytes] == [4.5, 4.5]
    assert "experts: INT4 in groups of 32, 0.42 MiB on this rank, 1.08 MiB saved, on " in with_defaults.log
    assert re.search(r"cache:   fp8_e4m3, fitted \(\w{8}\), 8,1", with_defaults.log)
    assert "guard:   recompute, " in with_defaults.log


def storages_in(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once in the tensors that torch's operations allocated."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = {storage._cdata for storage in storages_in((args, kwargs))}
        for storage in storages_in(result):
            if storage._cdata not in inputs:
                self.live[StorageWeakRef(storage)] = storage.nbytes()
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


class MeasuredWorker(StockWorker):
    def load_model(self, **kwargs):
        with PeakMemory() as memory:
            super().load_model(**kwargs)
        self.peak_bytes = memory.peak


@pytest.mark.slow
def test_loading_holds_at_most_the_final_model_and_two_source_layers(tmp_path):
    checkpoint = save_tiny(tmp_path, num_hidden_layers=8, num_local_experts=16)
    source_layer = 16 * 3 * 128 * 256 * 2  # The bytes of one layer's experts in BF16.

    def sizes(worker):
        model = worker.get_model()
        return worker.peak_bytes, sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    with start(checkpoint, worker_cls=f"{__name__}.MeasuredWorker") as llm:
        ((peak, final),) = llm.collective_rpc(sizes)
    assert final < peak <= final + 2 * source_layer < 8 * source_layer


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("block_sparse_moe.experts.2.w2.weight", r"expert weights of model\.layers\.1\..* hold NaN or infinity"),
        ("self_attn.k_proj.weight", r"weight model\.layers\.1\.self_attn\.qkv_proj\.weight holds NaN"),
    ],
)
def test_nan_in_the_weights_names_the_layer_and_the_fix(tmp_path, name, message):
    checkpoint = save_tiny(tmp_path, edit=lambda tensors: tensors[f"model.layers.1.{name}"][3, 5].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{message}.*; download or export the checkpoint again"), start(checkpoint):
        pass


LAYERS_LEFT = """
import gc, sys, weakref
from rig.engines import score, start
with start(sys.argv[1], {"experts": "keep"}) as llm:
    score(llm, list(range(40)), 4)
    (layers,) = llm.apply_model(lambda model: weakref.WeakSet(model.modules()))
    assert layers
del llm
gc.unfreeze()
gc.collect()
print(f"{len(layers)} layers are left")
"""


@on_the_cpu
@pytest.mark.slow
def test_stopped_engine_frees_its_model(tiny):
    """In a process that no other test has used. The experts are kept, since vLLM holds any that it quantized."""
    assert "0 layers are left" in run_python("-c", LAYERS_LEFT, tiny()).stdout.splitlines()


def test_group_size_that_does_not_divide_is_refused(tiny):
    message = "group_size 128 does not divide the 192 intermediate columns per rank at tensor parallel 1; use 64 or 32"
    with pytest.raises(ValueError, match=message), start(tiny(intermediate_size=192), {"group_size": 128}):
        pass


@on_the_cpu
@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"head_dim": 20}, {}, r"\(head_size not supported\); serve this model on a GPU"),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, "use --kv-cache-dtype fp8 or auto"),
        ({}, {"attention_backend": "FLASH_ATTN"}, "FLASH_ATTN cannot run without a GPU; remove --attention-backend"),
    ],
)
def test_feature_that_the_cpu_lacks_is_refused(tiny, changes, arguments, message):
    with pytest.raises(ValueError, match=message), start(tiny(**changes), **arguments):
        pass
