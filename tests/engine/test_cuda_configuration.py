"""vLLM's CUDA configuration and backend selection for an H100, on a stub driver. No kernel runs."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest
import vllm
from transformers import DeepseekV3Config

from engine_ext.cli.architectures import describe, text_config
from engine_ext.cli.configs import Config, read_config
from engine_ext.cli.sizes import Weights
from quant_methods.compression.job import compress

from checkpoints import tiny_config
from full_size import CONFIGS, save_config
from processes import run_python
from published import MODELS, save_published

SUPPORT = Path(__file__).parents[1] / "support"
NO_DEVICE = 100
COMPRESSED = {
    "compressed_granite": {"family": "granite"},
    "compressed_qwen": MODELS["Qwen3-MoE"],
    "compressed_glm": MODELS["GLM-5.2"],
}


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
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    tiny_config("moe", **sizes, quantization_config=gptq).save_pretrained(folder / "gptq")
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], num_nextn_predict_layers=1, quantization_config=fp8, dtype="bfloat16"
    ).save_pretrained(folder / "mtp")
    snug = {"model": str(folder / "bf16"), "quantization": "snug"}
    tiny_config("mla", num_attention_heads=8, num_key_value_heads=8).save_pretrained(folder / "mla")
    tiny_config("moe", **sizes | {"head_dim": 72}).save_pretrained(folder / "odd")
    ours = snug | {"additional_config": {"snug": {"expert_kernels": "snug", "attention_kernels": "snug"}}}
    shapes = "experts 1024x512 in groups of 32", "gqa 64 with 2 heads to a key"
    won = snug | {"beats": dict(zip(shapes, (["HummingIndexedExperts"], ["FlashAttentionBackend"]), strict=True))}
    cases = {
        "ours": ours,
        "ours_mla": ours | {"model": str(folder / "mla")},
        "won": won,
        "won_against_others": snug
        | {"beats": dict(zip(shapes, (["MarlinExperts"], ["TritonAttentionBackend"]), strict=True))},
        "won_at_another_group": won | {"additional_config": {"snug": {"group_size": 64}}},
        "won_but_stock": won
        | {"additional_config": {"snug": {"expert_kernels": "stock", "attention_kernels": "stock"}}},
        "won_but_named": won | {"moe_backend": "humming", "attention_backend": "FLASH_ATTN"},
        "won_but_bf16": won | {"kv_cache_dtype": "bfloat16"},
        "won_but_guard_alone": won | {"quantization": None, "kv_cache_dtype": "fp8", "additional_config": {"snug": {}}},
        "won_but_no_snug": won | {"quantization": None, "kv_cache_dtype": "fp8"},
        "ours_and_marlin": ours | {"moe_backend": "marlin"},
        "ours_and_flash": ours | {"attention_backend": "FLASH_ATTN"},
        "ours_and_bf16": ours | {"kv_cache_dtype": "bfloat16"},
        "ours_and_lora": ours | {"enable_lora": True},
        "ours_and_odd_heads": ours | {"model": str(folder / "odd")},
        "stock": snug | {"quantization": None},
        "defaults": snug,
        "group_128": snug | {"additional_config": {"snug": {"group_size": 128}}},
        "marlin": snug | {"moe_backend": "marlin"},
        "keep": snug | {"additional_config": {"snug": {"experts": "keep"}}},
        "mtp": snug
        | {"model": str(folder / "mtp"), "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        "fp8": snug | {"model": str(folder / "fp8")},
        "fp8_kept": snug | {"model": str(folder / "fp8"), "additional_config": {"snug": {"experts": "keep"}}},
        "gptq": snug | {"model": str(folder / "gptq")},
        "lora": snug | {"enable_lora": True},
        "lora_on_triton": snug | {"enable_lora": True, "moe_backend": "triton"},
    }
    for name in CONFIGS:
        cases[name] = snug | {"model": save_config(folder, name), "tensor_parallel_size": 4 if name == "qwen" else 8}
        cases[name] |= {"detailed": True, "language_model_only": True}
        cases[name]["attention_config"] = {"sparse_mla_shard_q": False}  # Its buffers need a driver.
    cases["glm_ds_mla"] = cases["glm"] | {"kv_cache_dtype": "fp8_ds_mla"}
    cases["kimi_ours"] = cases["kimi"] | {"additional_config": ours["additional_config"]}
    for name, role in itertools.product(("kimi", "glm"), ("prefill", "decode")):
        cases[f"{name}_{role}"] = cases[name] | {"additional_config": {"snug": {"role": role}}, "detailed": False}
    for name, source in COMPRESSED.items():
        model = save_published(folder / name, **source).path
        compress(model, read_config(model), out := folder / name / "out", 32)
        cases[name] = {"model": str(out), "schemes": True}
    environment = {"LD_LIBRARY_PATH": str(folder), "TRITON_INTERPRET": "0", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}
    result = run_python(SUPPORT / "on_stub_h100.py", json.dumps(cases), **environment)
    return json.loads(result.stdout.splitlines()[-1])


def test_flag_gets_tuned_kernels_and_keeps_vllms_fast_paths(chosen):
    assert chosen["defaults"] == {
        "platform": "NvmlCudaPlatform",
        "quantization": "snug",
        "worker": "engine_ext.subclasses.GuardedWorker+vllm/v1/worker/gpu_worker/Worker",
        "scheduler": "engine_ext.subclasses.GuardedScheduler+vllm/v1/core/sched/async_scheduler/AsyncScheduler",
        "graphs": chosen["stock"]["graphs"],
        "extensible": True,
        "attention": ["FlashAttentionBackend", "fp8_e4m3"],
        "experts": ["CudaInt4Experts", "HummingIndexedExperts"],
    }
    assert chosen["stock"]["graphs"] != "NONE"


def test_options_and_vllms_own_flags_choose_the_experts(chosen):
    assert chosen["group_128"]["experts"] == chosen["defaults"]["experts"]
    assert chosen["marlin"]["experts"] == ["CudaInt4Experts", "MarlinExperts"]
    assert chosen["keep"]["experts"] == chosen["stock"]["experts"]


def test_fp8_experts_become_int4_in_the_model_and_in_its_mtp_drafter(chosen):
    assert chosen["fp8"] == chosen["defaults"]
    assert chosen["mtp"] == ["snug", "snug"]


@pytest.mark.parametrize(("case", "method"), [("fp8_kept", "fp8"), ("gptq", "gptq")])
def test_checkpoint_with_nothing_to_convert_keeps_its_method_and_gets_the_cache_and_the_guard(chosen, case, method):
    assert method in chosen[case]["quantization"]
    assert chosen[case]["experts"][1] is None
    assert all(chosen[case][part] == chosen["defaults"][part] for part in ("worker", "scheduler", "attention"))


@pytest.mark.parametrize("name", ["kimi", "glm"])
def test_pools_differ_in_precision_and_keep_the_fast_paths(chosen, name):
    alone, prefill, decode = (chosen[name + role] for role in ("", "_prefill", "_decode"))
    assert (decode["attention"], decode["experts"]) == (alone["attention"], alone["experts"])
    assert prefill["attention"][1] == "auto"
    assert (prefill["experts"] == alone["experts"]) == (name == "kimi")  # Kimi's experts are INT4 already.
    for pool in (prefill, decode):
        assert pool["graphs"] == alone["graphs"]
        assert pool["scheduler"].endswith("AsyncScheduler")


def test_lora_gets_a_kernel_that_applies_it(chosen):
    assert chosen["lora"]["experts"] == ["CudaInt4Experts", "MarlinExperts"]
    assert "accepts LoRA but leaves it out" in chosen["lora_on_triton"]


PLAIN, FP8 = ["UnquantizedLinearMethod"], ["Fp8LinearMethod", "UnquantizedLinearMethod"]
SPARSE = ["DequantLinearMethod", *FP8], "CudaInt4Experts"
INDEXER = "DeepseekV32IndexerBackend"


@pytest.mark.parametrize(
    ("name", "linear", "experts", "backends"),
    [
        ("kimi", PLAIN, "CompressedTensorsWNA16MoEMethod", ["FlashMLABackend"]),
        ("kimi_ours", PLAIN, "TritonInt4Experts", ["SnugMlaBackend"]),
        ("glm", *SPARSE, [INDEXER, "FlashInferMLASparseSM90Backend"]),
        ("glm_ds_mla", *SPARSE, [INDEXER, "FlashMLASparseBackend"]),
        ("deepseek", *SPARSE, [INDEXER, "FlashInferMLASparseSM90Backend"]),
        ("qwen", FP8, "CudaInt4Experts", ["FlashAttentionBackend"]),
        ("mixtral", PLAIN, "CudaInt4Experts", ["FlashAttentionBackend"]),
    ],
)
def test_every_layer_of_a_full_size_model_gets_its_method_and_backend(chosen, name, linear, experts, backends):
    found = chosen[name]
    assert isinstance(found, dict), found
    assert (found["linear"], found["all_experts"], found["backends"]) == (linear, [experts], backends)
    assert found["finds_scale"]
    assert found["attention"][1] == ("fp8_ds_mla" if "ds_mla" in name else "fp8_e4m3")


def test_start_up_says_what_the_other_sparse_format_would_hold(chosen):
    assert re.fullmatch(f"; .*fp8_ds_mla, .* would hold {10**6 * 47700 // 53940:,}", chosen["glm"]["other_format"])
    assert re.fullmatch(f"; .*fp8_e4m3, .* would hold {10**6 * 53940 // 47700:,}", chosen["glm_ds_mla"]["other_format"])
    assert not chosen["kimi"]["other_format"]


@pytest.mark.parametrize("name", CONFIGS)
def test_plan_counts_the_bytes_that_vllm_sets_aside_for_a_ranks_weights(chosen, name):
    config = Config(CONFIGS[name])
    weights = Weights(describe(config, with_vision=False), text_config(config).get("quantization_config"))
    assert weights.on_a_rank(4 if name == "qwen" else 8) == pytest.approx(chosen[name]["bytes"], rel=0.02)


def test_without_the_flag_nothing_changes(chosen):
    stock = chosen["stock"]
    assert (stock["worker"], stock["scheduler"]) == ("vllm.v1.worker.gpu_worker.Worker", None)
    assert stock["attention"] == ["FlashAttentionBackend", "auto"]


def kernels(outcome):
    assert isinstance(outcome, dict), outcome
    return outcome["experts"][0], outcome["attention"][0]


OURS, STOCK = ("TritonInt4Experts", "SnugGqaBackend"), ("CudaInt4Experts", "FlashAttentionBackend")


def test_options_choose_snugs_kernels_and_keep_the_graphs(chosen):
    assert kernels(chosen["ours"]) == OURS
    assert kernels(chosen["ours_mla"]) == ("TritonInt4Experts", "SnugMlaBackend")
    assert chosen["ours"]["graphs"] == chosen["stock"]["graphs"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("won", OURS),
        ("won_against_others", STOCK),
        ("won_at_another_group", (STOCK[0], OURS[1])),
        ("won_but_stock", STOCK),
        ("won_but_named", STOCK),
        ("won_but_bf16", (OURS[0], STOCK[1])),
        ("won_but_guard_alone", ("UnquantizedFusedMoEMethod", STOCK[1])),
        ("won_but_no_snug", ("UnquantizedFusedMoEMethod", STOCK[1])),
    ],
)
def test_auto_takes_snugs_kernel_only_where_it_beat_vllms_choice(chosen, case, expected):
    assert kernels(chosen[case]) == expected


@pytest.mark.parametrize(
    ("case", "cause", "option"),
    [
        ("ours_and_marlin", "--moe-backend asks for marlin", "expert_kernels"),
        ("ours_and_lora", "LoRA", "expert_kernels"),
        ("ours_and_flash", "asks for FLASH_ATTN", "attention_kernels"),
        ("ours_and_bf16", "--kv-cache-dtype is bfloat16", "attention_kernels"),
        ("ours_and_odd_heads", "head_size not supported", "attention_kernels"),
    ],
)
def test_kernel_that_cannot_serve_is_refused_with_the_fix(chosen, case, cause, option):
    assert re.search(f'{cause}.* set "{option}" to "stock"', chosen[case])


@pytest.mark.parametrize(
    ("name", "fp8", "plain"),
    [
        ("compressed_granite", "", "gate o_proj qkv_proj"),
        ("compressed_qwen", "o_proj qkv_proj", "gate"),
        (
            "compressed_glm",
            "down_proj fused_qkv_a_proj gate_up_proj kv_b_proj o_proj q_b_proj wk wq_b",
            "gate weights_proj wk_weights_proj",
        ),
    ],
)
def test_stock_vllm_gives_each_layer_of_a_compressed_checkpoint_its_scheme(chosen, name, fp8, plain):
    schemes = {"CompressedTensorsWNA16MoEMethod": ["routed_experts"], "UnquantizedLinearMethod": plain.split()}
    assert chosen[name] == schemes | ({"CompressedTensorsW8A8Fp8": fp8.split()} if fp8 else {})
