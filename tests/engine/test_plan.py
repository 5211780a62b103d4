"""`snug plan` beside what an engine allocates."""

from typing import NamedTuple

import pytest
import torch
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from rig.engines import TINY, on_the_cpu, start
from rig.models.checkpoints import GRANITE
from rig.models.table import TABLE
from rig.plans import plans_on

pytestmark = on_the_cpu
CACHE_BYTES = 256 << 20
TOLERANCE = 0.01  # docs/planning.md states it.


class Allocated(NamedTuple):
    weight_bytes: int
    total_bytes: int  # With the cache, and the guard's records of it.
    num_tokens: int


def allocated(worker):
    """A tensor that several layers share counts once."""
    bytes_by_address = {}
    for module in worker.get_model().modules():
        own = [value for name, value in vars(module).items() if torch.is_tensor(value) and name != "kv_cache"]
        for tensor in [*own, *module.parameters(recurse=False), *module.buffers(recurse=False)]:
            storage = tensor.untyped_storage()
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
    weight_bytes = sum(bytes_by_address.values())
    num_tokens = get_kv_cache_capacity(worker.vllm_config, worker.model_runner.kv_cache_config)[0]
    return Allocated(weight_bytes, weight_bytes + CACHE_BYTES + worker.inspector.records.nbytes, num_tokens)


def assert_plans_are_as_close_as_documented(paths, folder):
    measured = {}
    cases = {}
    for name, path in paths.items():
        limits = TINY | {"kv_cache_memory_bytes": CACHE_BYTES}
        with start(path, None, limits, max_model_len=512, language_model_only=True) as llm:
            (measured[name],) = llm.collective_rpc(allocated)
        memory = ["--memory", measured[name].total_bytes / 2**30, "--utilization", 1, "--reserve", 0]
        engine = [f"--{key}={TINY[key]}" for key in ("block_size", "max_num_seqs", "max_num_batched_tokens")]
        cases[name] = [path, *memory, *engine, "--max-model-len", 512, "--language-model-only"]

    errors = {}
    for name, plan in plans_on("cpu", cases, folder).items():
        assert isinstance(plan, dict), plan
        weights_error = plan["pools"]["snug"]["weight_bytes_per_gpu"] / measured[name].weight_bytes - 1
        tokens_error = plan["pools"]["snug"]["tokens"] / measured[name].num_tokens - 1
        print(f"{name}: off by {weights_error:+.3%} in the weights, and by {tokens_error:+.3%} in the tokens")
        errors[name] = max(abs(weights_error), abs(tokens_error))
    assert {name: error for name, error in errors.items() if error > TOLERANCE} == {}


def test_plan_of_gqa_and_of_a_sparse_hybrid(family, tmp_path):
    assert_plans_are_as_close_as_documented(
        {name: family(name).path for name in ("Qwen3-MoE", "GLM-5.3-Flash")}, tmp_path
    )


@pytest.mark.slow
def test_plan_of_every_family(family, tmp_path):
    paths = {name: family(name).path for name in TABLE}
    assert_plans_are_as_close_as_documented(paths | {"Granite": GRANITE}, tmp_path)
