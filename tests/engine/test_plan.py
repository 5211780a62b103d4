"""`snug plan` beside what an engine allocates."""

import json
import subprocess

import pytest
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from rig.engines import TINY, on_the_cpu, slow, start
from rig.models.checkpoints import GRANITE
from rig.models.published import MODELS
from rig.servers import PROGRAMS

pytestmark = on_the_cpu
CACHE_BYTES = 256 << 20


def allocated(worker):
    storages = (parameter.untyped_storage() for parameter in worker.get_model().parameters())
    weights = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return weights, get_kv_cache_capacity(worker.vllm_config, worker.model_runner.kv_cache_config)[0]


@pytest.mark.parametrize("name", ["GLM-5.2", *slow(*sorted(MODELS.keys() - {"GLM-5.2"}), GRANITE)])
def test_plan_is_within_two_percent(published, name):
    path = published(**MODELS[name]).path if name in MODELS else name
    with start(
        path, None, TINY | {"kv_cache_memory_bytes": CACHE_BYTES}, max_model_len=512, language_model_only=True
    ) as llm:
        ((weights, tokens),) = llm.collective_rpc(allocated)
    flags = ["--gpu", str((weights + CACHE_BYTES) / 2**30), "--utilization", "1", "--reserve", "0", "--json"]
    planned = json.loads(subprocess.check_output([PROGRAMS / "snug", "plan", path, "--language-model-only", *flags]))[
        "pools"
    ]["snug"]
    print(f"{planned['weight_bytes_per_gpu'] / weights:.4f} of the weights, {planned['tokens'] / tokens:.4f} of tokens")
    assert planned["weight_bytes_per_gpu"] == pytest.approx(weights, rel=0.02)
    assert planned["tokens"] == pytest.approx(tokens, rel=0.02)
