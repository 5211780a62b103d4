"""`snug tune`, and what engines take from it. Without a GPU: SNUG_TEST_DEVICE=pretend."""

import json
import os
import subprocess

import pytest
import torch
from vllm.platforms import current_platform

from engine_ext.loading import tuned
from engine_ext.loading.kernels_in_use import kernels_of
from quant_methods.kernels.tuning import tiles

import rig
from rig.engines import TINY, slow, start
from rig.servers import PROGRAMS

pytestmark = pytest.mark.skipif(not current_platform.is_cuda(), reason="needs a GPU, or a pretend one")

LIMITS = TINY | {"max_num_seqs": 2, "max_model_len": 64, "enforce_eager": True}
TILING = {"block": 16, "gate_up": [2, 128, 2, 2], "down": [2, 128, 2, 2]}


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(tuned, "folder", lambda: tmp_path / "cache/snug/tuning")  # An engine freezes vLLM's variables.


def own_shape(model):
    from engine_ext.cli.tune.subjects import find_subjects

    subjects, _ = find_subjects(model, has_int4_cache=False)
    return {subject.option: (subject.shape.name, subject.rival) for subject in subjects}


def expert_tiles(model):
    methods = [module.quant_method for module in model.modules() if hasattr(module, "w13_weight")]
    return {tuple(method.moe_kernel.fused_experts.tiers.tiles) for method in methods}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.two_ranks])])
def test_auto_takes_the_stored_winner_with_its_tiles_on_every_rank(tiny, ranks):
    arguments = {"load_format": "dummy", "tensor_parallel_size": ranks, "enable_expert_parallel": ranks > 1}
    with start(tiny("qwen"), {}, LIMITS, **arguments) as llm:
        shapes = llm.apply_model(own_shape)[0]
    gpu = tiles.gpu_of(torch.device("cuda", 0)).name
    experts, rival = shapes["expert_kernels"]
    attention, stock_attention = shapes["attention_kernels"]
    tuned.store(tuned.Tuning(gpu, tuned.versions(), experts, [TILING], [rival]))
    tuned.store(tuned.Tuning(gpu, tuned.versions(), attention, [], ["SomeOtherBackend"]))

    with start(tiny("qwen"), {}, LIMITS, **arguments) as llm:
        assert llm.apply_model(kernels_of) == [(["snug's Triton kernel"], [stock_attention])] * ranks
        assert llm.apply_model(expert_tiles) == [{((16, (2, 128, 2, 2), (2, 128, 2, 2)),)}] * ranks
        assert llm.llm_engine.collective_rpc("snug_facts")[0]["expert_kernel"] == "snug's Triton kernel"


@pytest.mark.parametrize(("family", "flags"), slow(("qwen", []), ("mla", ["--kv-cache-dtype", "snug_int4"])))
def test_installed_command_tunes_and_the_next_engine_takes_its_choice(tiny, tmp_path, family, flags):
    model = tiny(family)
    command = [PROGRAMS / "snug", "tune", model, "--json", "--minutes", "0.1", "--layers", "2", *flags]
    command += ["--max-num-seqs", "2", "--max-model-len", "64", "--kv-cache-memory-bytes", "1M", "--api-key", "s3cret"]
    # Its processes get the pretend GPU from rig/pretend/site/sitecustomize.py, and nothing else from the clone.
    variables = os.environ | {"PYTHONPATH": f"{rig.TESTS}/rig/pretend/site:{rig.TESTS}"}
    finished = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-6000:]
    assert "timing an engine on snug's expert_kernels" in finished.stderr
    result = json.loads(finished.stdout)
    attention, experts = result["shapes"].values()
    assert attention["passed"]
    assert experts["passed"]
    assert (attention["rival"] is None) == bool(flags)
    assert experts["step_ratio"] > 0
    report = (tmp_path / result["report"]).read_text("utf-8")
    assert "## Tiles" in report
    assert "s3cret" not in report

    with start(model, {}, LIMITS) as llm:
        (kernels,) = llm.apply_model(kernels_of)
    assert (kernels.experts == ["snug's Triton kernel"]) == experts["won"]
    assert kernels.attention[0].startswith("Snug") == attention["won"]
    assert tiles.table_of(result["gpu"])["tiles"].keys() >= result["shapes"].keys()
