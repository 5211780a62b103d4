"""`snug plan` beside what an engine allocates."""

import json

import pytest
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from rig.commands import snug
from rig.engines import TINY, on_the_cpu, slow, start
from rig.models.checkpoints import GRANITE
from rig.models.published import MODELS

pytestmark = on_the_cpu
CACHE_BYTES = 256 << 20
# docs/planning.md states these two limits.
WEIGHTS_TOLERANCE = 0.002
TOKENS_TOLERANCE = 0.01


def allocated(worker):
    """The bytes of the weights, with a tied one counted once, and the tokens that the cache holds."""
    bytes_by_address = {}
    for parameter in worker.get_model().parameters():
        storage = parameter.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
    num_tokens = get_kv_cache_capacity(worker.vllm_config, worker.model_runner.kv_cache_config)[0]
    return sum(bytes_by_address.values()), num_tokens


@pytest.mark.parametrize("name", ["GLM-5.2", *slow(*sorted(MODELS.keys() - {"GLM-5.2"}), GRANITE)])
def test_plan_is_as_close_to_the_engine_as_documented(published, name):
    path = published(**MODELS[name]).path if name in MODELS else name
    limits = TINY | {"kv_cache_memory_bytes": CACHE_BYTES}
    with start(path, None, limits, max_model_len=512, language_model_only=True) as llm:
        ((weight_bytes, num_tokens),) = llm.collective_rpc(allocated)

    gpu_gib = (weight_bytes + CACHE_BYTES) / 2**30
    flags = ["--gpu", gpu_gib, "--utilization", 1, "--reserve", 0, "--language-model-only", "--json"]
    planned = json.loads(snug("plan", path, *flags))["pools"]["snug"]
    weights_error = planned["weight_bytes_per_gpu"] / weight_bytes - 1
    tokens_error = planned["tokens"] / num_tokens - 1
    print(f"{name}: the plan is off by {weights_error:+.3%} in the weights, and by {tokens_error:+.3%} in the tokens")
    assert abs(weights_error) <= WEIGHTS_TOLERANCE
    assert abs(tokens_error) <= TOKENS_TOLERANCE
