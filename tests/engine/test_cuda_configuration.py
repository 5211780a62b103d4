"""vLLM's CUDA configuration and backend selection for an H100, on a stub driver. No kernel runs."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import vllm
from transformers import DeepseekV3Config

from checkpoints import tiny_config
from processes import run_python

SUPPORT = Path(__file__).parents[1] / "support"
NO_DEVICE = 100


def build_driver(folder):
    libraries = Path(vllm.__file__).parent.rglob("*.so")
    symbols = set(re.findall(r"U (cu[A-Z]\w+)", subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)))
    (folder / "cuda.c").write_text("".join(f"int {symbol}(void) {{ return {NO_DEVICE}; }}\n" for symbol in symbols))
    for source, library in ((folder / "cuda.c", "libcuda.so.1"), (SUPPORT / "h100.c", "libnvidia-ml.so.1")):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / library], check=True)


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h100")
    build_driver(folder)
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 1}
    tiny_config("moe", **sizes).save_pretrained(folder / "bf16")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    tiny_config("moe", **sizes, quantization_config=fp8).save_pretrained(folder / "fp8")
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], num_nextn_predict_layers=1, quantization_config=fp8, dtype="bfloat16"
    ).save_pretrained(folder / "mtp")
    snug = {"model": str(folder / "bf16"), "quantization": "snug"}
    cases = {
        "stock": snug | {"quantization": None},
        "defaults": snug,
        "group_128": snug | {"additional_config": {"snug": {"group_size": 128}}},
        "marlin": snug | {"moe_backend": "marlin"},
        "keep": snug | {"additional_config": {"snug": {"experts": "keep"}}},
        "mtp": snug
        | {"model": str(folder / "mtp"), "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        "fp8": snug | {"model": str(folder / "fp8")},
    }
    result = run_python(
        SUPPORT / "on_stub_h100.py", json.dumps(cases), LD_LIBRARY_PATH=str(folder), TRITON_INTERPRET="0"
    )
    return json.loads(result.stdout.splitlines()[-1])


def test_flag_gets_tuned_kernels_and_keeps_vllms_fast_paths(chosen):
    assert chosen["defaults"] == {
        "platform": "NvmlCudaPlatform",
        "quantization": "snug",
        "worker": "engine_ext.subclasses.GuardedWorker+vllm/v1/worker/gpu_worker/Worker",
        "scheduler": "engine_ext.subclasses.GuardedScheduler+vllm/v1/core/sched/async_scheduler/AsyncScheduler",
        "graphs": chosen["stock"]["graphs"],
        "extensible": True,
        "attention": ["FLASH_ATTN", "fp8_e4m3"],
        "experts": ["CudaInt4Experts", "HummingIndexedExperts"],
    }
    assert chosen["stock"]["graphs"] != "NONE"


def test_options_and_vllms_own_flags_choose_the_experts(chosen):
    assert chosen["group_128"]["experts"] == chosen["defaults"]["experts"]
    assert chosen["marlin"]["experts"] == ["CudaInt4Experts", "MarlinExperts"]
    assert chosen["keep"]["experts"] == chosen["stock"]["experts"]


def test_quantized_checkpoint_keeps_its_method_and_gets_the_cache_and_the_guard(chosen):
    assert chosen["fp8"] == chosen["defaults"] | {"quantization": "fp8", "experts": ["Fp8MoEMethod", None]}


def test_mtp_drafter_of_a_quantized_checkpoint_keeps_its_method_too(chosen):
    assert chosen["mtp"] == ["fp8", "fp8"]


def test_without_the_flag_nothing_changes(chosen):
    stock = chosen["stock"]
    assert (stock["worker"], stock["scheduler"]) == ("vllm.v1.worker.gpu_worker.Worker", None)
    assert stock["attention"] == ["FLASH_ATTN", "auto"]
