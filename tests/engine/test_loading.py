"""What loading makes, what it costs in memory, and what it refuses."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe import RoutedExperts

from rig.engines import BLOCK_SIZE, TINY, on_the_cpu, scheduler_of, start
from rig.faults import StockWorker
from rig.models.checkpoints import save_tiny
from rig.processes import run_python


def expert_tensors(worker):
    layers = [layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts)]
    return [{name: tensor.data.cpu() for name, tensor in layer.named_parameters()} for layer in layers]


def memory_of(worker):
    runner = worker.model_runner
    cache = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in runner.kv_caches}
    (records,), (table,) = worker.inspector.records.values(), runner.block_tables.input_block_tables
    assert worker.inspector.nbytes == sum(tensor.nbytes for tensor in records)
    return (
        sum(cache.values()),
        records.owners.nbytes + records.stamps.nbytes,
        (records.expected.nbytes + records.verified.nbytes) / table.nbytes,
    )


def test_same_bytes_hold_twice_the_tokens_and_the_guard_stays_small(tiny):
    tokens = {}
    for dtype in ("auto", "bfloat16"):
        with start(tiny(), kv_cache_dtype=dtype) as llm:
            ledger = scheduler_of(llm).ledger
            tokens[dtype] = scheduler_of(llm).kv_cache_config.num_blocks * BLOCK_SIZE
            ((cache_bytes, guard_bytes, block_tables),) = llm.collective_rpc(memory_of)
        assert cache_bytes == TINY["kv_cache_memory_bytes"]
        assert (guard_bytes + 8 * (len(ledger.tags) + len(ledger._published))) / tokens[dtype] == 5.5
        assert block_tables < 2.25
    assert tokens["auto"] == 2 * tokens["bfloat16"]


@on_the_cpu
def test_a_heads_part_of_a_block_is_one_run_of_bytes(tiny):
    with start(tiny()) as llm:
        (block,) = llm.collective_rpc(lambda worker: worker.model_runner.kv_caches[0][0])
    assert len(block) > 1
    assert block[0].is_contiguous()


def test_experts_take_four_and_a_half_bits_and_the_message_says_so(tiny, log):
    with start(tiny()) as llm:
        (layers,) = llm.collective_rpc(expert_tensors)
    assert [8 * sum(t.nbytes for t in layer.values()) / (4 * 3 * 128 * 256) for layer in layers] == [4.5, 4.5]
    assert "experts: INT4 in groups of 32, 0.42 MiB on this rank, 1.08 MiB saved, on " in log.text
    assert "cache:   fp8_e4m3, 8,1" in log.text
    assert "guard:   abort, " in log.text


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once in the tensors that torch's operations allocated."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs = {t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and not tensor.is_meta
                and tensor.untyped_storage()._cdata not in inputs
            ):
                self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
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
    checkpoint, source_layer = save_tiny(tmp_path, num_hidden_layers=8, num_local_experts=16), 16 * 3 * 128 * 256 * 2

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
