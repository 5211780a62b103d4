"""vLLM's CUDA configuration and backend selection for an A100, an H100 and a B200, on a stub driver. No kernel runs."""

import functools
import itertools
import re
from typing import NamedTuple

import pytest

from engine_ext.cli.configs import read_config
from engine_ext.extend.releases import HAS_KV_CHECKSUMS
from quant_methods.offline.calibration.file import Calibration
from quant_methods.offline.compression.job import Recipe, compress

from rig.models.checkpoints import tiny_config
from rig.models.full_size import CONFIGS, save_config
from rig.models.published import FORMATS, MODELS, save_published
from rig.stub.stub_gpus import GPUS, choices_on

COMPRESSED = {
    "compressed_granite": {"family": "granite"},
    "compressed_qwen": MODELS["Qwen3-MoE"],
    "compressed_glm": MODELS["GLM-5.2"],
}
SIZES = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 1}
FP8_CHECKPOINT = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT4_CHECKPOINT = FORMATS["compressed_int4"][0]
OUR_KERNELS = {"expert_kernels": "snug", "attention_kernels": "snug"}
EXPERT_PARALLEL = {"data_parallel_size": 2, "enable_expert_parallel": True}
NO_FLAG = {"quantization": None}


def options(**given):
    return {"additional_config": {"snug": given}}


def beats(experts, attention):
    """A table which says that, at the tiny model's shapes, snug's kernels beat these two of vLLM's."""
    return {"beats": {"experts 1024x512 in groups of 32": [experts], "gqa 64 with 2 heads to a key": [attention]}}


def tiny(folder, name, family="moe", **changes):
    tiny_config(family, **SIZES | changes).save_pretrained(folder / name)
    return {"model": str(folder / name), "quantization": "snug"}


def full_width(folder, name, **changes):
    """Four layers make the same choices as all of them, and are quicker to build."""
    four_layers = {"num_hidden_layers": 4}
    if name == "kimi":
        changes = {"text_config": CONFIGS[name]["text_config"] | four_layers} | changes
    elif name in CONFIGS:
        changes = four_layers | changes
    model = save_config(folder, name, **changes)
    return {"model": model, "quantization": "snug", "tensor_parallel_size": 8, "max_model_len": 8192}


def cases_for_every_gpu(folder):
    cases = {"defaults": tiny(folder, "bf16")}
    cases["stock"] = cases["defaults"] | NO_FLAG
    cases["ours"] = cases["defaults"] | options(**OUR_KERNELS)
    mla = tiny(folder, "mla", "mla", num_attention_heads=8, num_key_value_heads=8)
    cases["ours_mla"] = mla | options(**OUR_KERNELS)
    cases |= {name: full_width(folder, name) for name in ("kimi", "glm", "kimi_linear", "gpt_oss")}
    for name, role in itertools.product(("kimi", "glm"), ("prefill", "decode")):
        cases[f"{name}_{role}"] = cases[name] | options(role=role)
    Calibration("any", "any", {}).write(folder / "calibration")
    for name in ("kimi", "glm"):
        cases[f"{name}_calibrated"] = cases[name] | options(calibration=str(folder / "calibration"))
    balancing = cases["defaults"] | EXPERT_PARALLEL | {"enable_eplb": True}
    cases["deep_fp8"] = tiny(folder, "deep_fp8", num_hidden_layers=16, quantization_config=FP8_CHECKPOINT)
    cases["deep_fp8_apart"] = cases["deep_fp8"] | EXPERT_PARALLEL
    cases["balancing_batched"] = balancing | {"all2all_backend": "deepep_low_latency"}
    return cases


def cases_for_hopper(folder, cases):
    snug = cases["defaults"]
    ours = cases["ours"]
    fp8 = tiny(folder, "fp8", quantization_config=FP8_CHECKPOINT)
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    won = snug | beats("HummingIndexedExperts", "FlashAttentionBackend")
    int4 = tiny(
        folder, "int4", intermediate_size=192, quantization_config=INT4_CHECKPOINT | {"ignore": ["re:.*_attn.*"]}
    )
    drafter = tiny(folder, "drafter", vocab_size=154880, max_position_embeddings=8192, num_attention_heads=8)["model"]
    more = {
        "won": won,
        "won_against_others": snug | beats("MarlinExperts", "TritonAttentionBackend"),
        "won_at_another_group": won | options(group_size=64),
        "won_but_stock": won | options(expert_kernels="stock", attention_kernels="stock"),
        "won_but_named": won | {"moe_backend": "humming", "attention_backend": "FLASH_ATTN"},
        "won_but_bf16": won | {"kv_cache_dtype": "bfloat16"},
        "won_but_guard_alone": won | {"quantization": "snug_guard", "kv_cache_dtype": "fp8"},
        "won_but_no_snug": won | NO_FLAG | {"kv_cache_dtype": "fp8"},
        "ours_and_marlin": ours | {"moe_backend": "marlin"},
        "ours_and_flash": ours | {"attention_backend": "FLASH_ATTN"},
        "ours_and_bf16": ours | {"kv_cache_dtype": "bfloat16"},
        "ours_and_lora": ours | {"enable_lora": True},
        "ours_and_odd_heads": ours | tiny(folder, "odd", head_dim=72),
        "plain_nixl": snug | {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}},
        "group_128": snug | options(group_size=128),
        "marlin": snug | {"moe_backend": "marlin"},
        "keep": snug | options(experts="keep"),
        "flex": snug | {"attention_backend": "FLEX_ATTENTION"},
        "fp8": fp8,
        "fp8_kept": fp8 | options(experts="keep"),
        "gptq": tiny(folder, "gptq", quantization_config=gptq),
        "lora": snug | {"enable_lora": True},
        "lora_on_triton": snug | {"enable_lora": True, "moe_backend": "triton"},
        "narrow": tiny(folder, "narrow", intermediate_size=192),
        "narrow_int4": int4,
        "deep_on_marlin": cases["deep_fp8"] | {"moe_backend": "marlin"},
        "deep_balancing": cases["deep_fp8_apart"] | {"enable_eplb": True},
        "balancing": snug | EXPERT_PARALLEL | {"enable_eplb": True},
        "balancing_lora": snug | EXPERT_PARALLEL | {"enable_eplb": True, "enable_lora": True},
        "balancing_batched_int4": cases["balancing_batched"] | int4,
        "glm_mtp": cases["glm"] | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        "glm_gqa_drafter": cases["glm"]
        | {"speculative_config": {"method": "draft_model", "model": drafter, "num_speculative_tokens": 1}},
        "glm_e4m3": cases["glm"] | {"kv_cache_dtype": "fp8_e4m3"},
        "kimi_ours": cases["kimi"] | options(**OUR_KERNELS),
    }
    for name in CONFIGS:
        model = save_config(folder / "whole", name)
        more[f"whole_{name}"] = snug | {"model": model, "tensor_parallel_size": 4 if name == "qwen" else 8}
    for name, source in COMPRESSED.items():
        model = save_published(folder / name, **source).path
        out = folder / name / "out"
        compress(model, read_config(model), out, Recipe(32))
        more[name] = {"model": str(out)}
    return more


def cases_for_blackwell(folder, cases):
    flashinfer = {"environment": {"VLLM_USE_FLASHINFER_MOE_INT4": "1"}}
    scaled = {"routed_scaling_factor": 2.5}
    one_sided = cases["defaults"] | EXPERT_PARALLEL
    return {
        "flashinfer": full_width(folder / "fp8", "glm", **scaled) | flashinfer,
        "flashinfer_int4": full_width(folder / "int4", "glm", **scaled, quantization_config=INT4_CHECKPOINT)
        | flashinfer,
        "kimi_linear_fp8_prefill": cases["kimi_linear"]
        | {"attention_config": {"mla_prefill_backend": "TRTLLM_RAGGED"}},
        "one_sided_stock": one_sided | NO_FLAG,
        "one_sided": one_sided,
        "one_sided_kept": one_sided | options(experts="keep"),
        "one_sided_prefill": cases["glm_prefill"] | {"enable_expert_parallel": True},
        "one_sided_balancing": one_sided | {"enable_eplb": True},
        "one_sided_lora": one_sided | {"enable_lora": True},
    }


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """What vLLM chose on a GPU, by case. Each GPU has one process."""

    @functools.cache
    def choices(gpu):
        folder = tmp_path_factory.mktemp(gpu)
        cases = cases_for_every_gpu(folder)
        if gpu == "sm_90":
            cases |= cases_for_hopper(folder, cases)
        if gpu == "sm_100":
            cases |= cases_for_blackwell(folder, cases)
        return choices_on(gpu, cases, folder)

    return choices


@pytest.fixture
def chosen(on):
    """What vLLM chose on an H100."""
    return on("sm_90")


def built(outcome):
    """Fails with the case's error, if it has one."""
    assert isinstance(outcome, dict), outcome
    return outcome


def obstacle_to_fp8(outcome):
    return outcome["additional_config"]["snug_cache"]["obstacle"]


@pytest.mark.parametrize(
    ("gpu", "attention", "experts"),
    [
        ("sm_80", "FlashInferBackend", "MarlinExperts"),
        ("sm_90", "FlashAttentionBackend", "HummingIndexedExperts"),
        ("sm_100", "FlashInferBackend", "MarlinExperts"),
    ],
)
def test_flag_gets_tuned_kernels_and_keeps_vllms_fast_paths(on, gpu, attention, experts):
    expected = {
        "platform": "NvmlCudaPlatform",
        "quantization": "snug",
        "worker": "engine_ext.cuda.extended_workers.GuardedCudaWorker",
        "scheduler": "engine_ext.guard.scheduler.scheduler.GuardedAsyncScheduler",
        "graphs": on(gpu)["stock"]["graphs"],
        "extensible": True,
        "backends_imported": False,  # That would start CUDA in the front end.
        "attention": [attention, "fp8_e4m3"],
        "experts": ["CudaInt4Experts", experts],
    }
    assert {part: built(on(gpu)["defaults"])[part] for part in expected} == expected
    assert expected["graphs"] != "NONE"


@pytest.mark.parametrize(
    ("gpu", "case", "attention"),
    [
        ("sm_90", "glm", ["FlashMLASparseBackend", "fp8_ds_mla"]),
        ("sm_90", "glm_mtp", ["FlashMLASparseBackend", "fp8_ds_mla"]),
        ("sm_100", "glm", ["FlashInferMLASparseTRTLLMBackend", "fp8_e4m3"]),
    ],
)
def test_sparse_mla_gets_the_format_of_vllms_best_backend(on, gpu, case, attention):
    assert built(on(gpu)[case])["attention"] == attention
    assert on(gpu)[case]["shards_queries"]


def test_sparse_mla_gets_a_format_that_its_drafter_can_share(chosen):
    assert built(chosen["glm_gqa_drafter"])["attention"][1] == "fp8_e4m3"


@pytest.mark.parametrize(
    ("gpu", "case", "cause"),
    [
        ("sm_80", "kimi", "needs the backend TRITON_MLA, and Triton has no FP8 on NVIDIA A100"),
        ("sm_80", "gpt_oss", "needs the backend TRITON_ATTN, and Triton has no FP8 on NVIDIA A100"),
        ("sm_90", "kimi_linear", "needs FP8 prefill, which its prefill backend lacks on NVIDIA H100"),
        ("sm_100", "kimi_linear", "needs FP8 prefill, which its prefill backend lacks on NVIDIA B200"),
        ("sm_90", "flex", "the backend FLEX_ATTENTION cannot read it"),
    ],
)
def test_cache_has_16_bits_where_it_cannot_be_fp8(on, gpu, case, cause):
    assert built(on(gpu)[case])["attention"][1] == "auto"
    assert cause in obstacle_to_fp8(on(gpu)[case])


@pytest.mark.parametrize(
    ("gpu", "case"),
    [*itertools.product(("sm_90", "sm_100"), ("kimi", "gpt_oss")), ("sm_100", "kimi_linear_fp8_prefill")],
)
def test_cache_is_fp8_where_it_can_be(on, gpu, case):
    assert built(on(gpu)[case])["attention"][1] == "fp8_e4m3"
    assert on(gpu)[case]["fp8_prefill"] == (case == "kimi_linear_fp8_prefill")


@pytest.mark.parametrize(("gpu", "name"), [("sm_80", "kimi"), ("sm_90", "glm")])
def test_default_format_refuses_no_calibration(on, gpu, name):
    assert built(on(gpu)[f"{name}_calibrated"])["attention"] == on(gpu)[name]["attention"]


@pytest.mark.parametrize(("gpu", "name"), [("sm_80", "kimi"), *itertools.product(("sm_90", "sm_100"), ("kimi", "glm"))])
def test_pools_pair_with_their_defaults_and_keep_the_fast_paths(on, gpu, name):
    alone, prefill, decode = (built(on(gpu)[name + role]) for role in ("", "_prefill", "_decode"))
    assert (decode["attention"], decode["experts"]) == (alone["attention"], alone["experts"])
    sent = prefill["additional_config"]["snug"].get("decode_cache", "fp8_e4m3")
    assert sent == decode["attention"][1].replace("auto", "bfloat16")
    assert (prefill["attention"][1] == "auto") == ((gpu, name) != ("sm_100", "glm"))  # vLLM's own default there is FP8.
    assert (prefill["experts"] == alone["experts"]) == (name == "kimi")  # Kimi's experts are INT4 already.
    for pool in (prefill, decode):
        assert pool["finds_scale"]
        assert pool["graphs"] == alone["graphs"]
        assert pool["scheduler"].endswith("AsyncScheduler")


def test_options_and_vllms_own_flags_choose_the_experts(chosen):
    assert chosen["group_128"]["experts"] == chosen["defaults"]["experts"]
    assert chosen["marlin"]["experts"] == ["CudaInt4Experts", "MarlinExperts"]
    assert chosen["keep"]["experts"] == chosen["stock"]["experts"]


def test_fp8_experts_become_int4_in_the_model_and_in_its_mtp_drafter(chosen):
    assert all(chosen["fp8"][part] == chosen["defaults"][part] for part in ("quantization", "attention", "experts"))
    assert chosen["glm_mtp"]["drafters_quantization"] == "snug"


@pytest.mark.parametrize(("case", "method"), [("fp8_kept", "fp8"), ("gptq", "gptq")])
def test_checkpoint_with_nothing_to_convert_keeps_its_method_and_gets_the_cache_and_the_guard(chosen, case, method):
    assert method in chosen[case]["quantization"]
    assert method in chosen[case]["experts"][0].lower()
    assert all(chosen[case][part] == chosen["defaults"][part] for part in ("worker", "scheduler", "attention"))


def test_lora_gets_a_kernel_that_applies_it(chosen):
    assert built(chosen["lora"])["experts"] == ["CudaInt4Experts", "MarlinExperts"]
    assert "--enable-eplb or --enable-lora" in chosen["balancing_lora"]
    assert "accepts LoRA but leaves it out" in chosen["lora_on_triton"]


@pytest.mark.parametrize(
    ("gpu", "case", "kernel"),
    [
        *((gpu, "balancing_batched", "BatchedMarlinExperts") for gpu in GPUS),
        ("sm_90", "balancing_batched_int4", "BatchedMarlinExperts"),
        ("sm_90", "balancing", "TritonWNA16Experts"),
    ],
)
def test_load_balancing_gets_a_kernel_for_its_all_to_all(on, gpu, case, kernel):
    assert built(on(gpu)[case])["experts"][1] == kernel


@pytest.mark.parametrize("case", ["narrow", "narrow_int4"])
def test_192_columns_get_a_kernel_that_does_not_pad_them(chosen, case):
    assert built(chosen[case])["experts"][1] == "MarlinExperts"


@pytest.mark.parametrize("case", ["flashinfer", "flashinfer_int4"])
def test_flashinfers_int4_kernel_keeps_the_routed_scaling_factor(on, case):
    assert built(on("sm_100")[case])["flashinfers_output"] == 2.5


@pytest.mark.parametrize("case", ["one_sided", "one_sided_kept", "one_sided_prefill", "one_sided_balancing"])
def test_flag_keeps_the_one_sided_all_to_all(on, case):
    found = on("sm_100")
    assert built(found[case])["all2all"] == found["one_sided_stock"]["all2all"] == "flashinfer_nvlink_one_sided"
    assert found[case]["quantization"] == "snug"
    assert found[case]["quant_config"].startswith("Snug")
    assert built(found["one_sided_lora"])["all2all"] == "allgather_reducescatter"  # vLLM's other reasons still count.


PLAIN = ["UnquantizedLinearMethod"]
FP8 = ["Fp8LinearMethod", *PLAIN]
SPARSE = ["DequantLinearMethod", *FP8]
LAST_IN_FP8 = ["CudaInt4Experts", "Fp8MoEMethod"]
INDEXER = "DeepseekV32IndexerBackend"


@pytest.mark.parametrize(
    ("name", "linear", "experts", "backends"),
    [
        ("whole_kimi", PLAIN, ["CompressedTensorsWNA16MoEMethod"], ["FlashMLABackend"]),
        ("kimi_ours", PLAIN, ["TritonInt4Experts"], ["SnugMlaBackend"]),
        ("whole_glm", SPARSE, LAST_IN_FP8, [INDEXER, "FlashMLASparseBackend"]),
        ("glm_e4m3", SPARSE, ["CudaInt4Experts"], [INDEXER, "FlashInferMLASparseSM90Backend"]),
        ("whole_deepseek", SPARSE, LAST_IN_FP8, [INDEXER, "FlashMLASparseBackend"]),
        ("whole_qwen", FP8, LAST_IN_FP8, ["FlashAttentionBackend"]),
        ("whole_mixtral", PLAIN, ["CudaInt4Experts", "UnquantizedFusedMoEMethod"], ["FlashAttentionBackend"]),
    ],
)
def test_every_layer_of_a_full_size_model_gets_its_method_and_backend(chosen, name, linear, experts, backends):
    found = built(chosen[name])
    assert (found["linear"], found["experts"][:-1], found["backends"]) == (linear, experts, backends)
    assert found["finds_scale"]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("case", ["deep_fp8", "deep_fp8_apart"])
def test_last_layer_of_a_deep_model_gets_a_kernel_for_its_own_format(on, gpu, case):
    assert built(on(gpu)[case])["experts"][:-1] == LAST_IN_FP8


@pytest.mark.parametrize("case", ["deep_on_marlin", "deep_balancing"])
def test_no_layer_is_kept_where_all_must_have_one_format(chosen, case):
    assert built(chosen[case])["experts"][:-1] == ["CudaInt4Experts"]


def test_start_up_says_what_the_other_sparse_format_would_hold(chosen):
    assert re.fullmatch(f"; .*fp8_e4m3, .* would hold {10**6 * 53940 // 47700:,}", chosen["whole_glm"]["other_format"])
    assert re.fullmatch("; .*fp8_ds_mla, .* would hold 8..,...", chosen["glm_e4m3"]["other_format"])
    assert not chosen["kimi"]["other_format"]


def test_without_the_flag_nothing_changes(chosen):
    stock = chosen["stock"]
    assert (stock["worker"], stock["scheduler"]) == ("vllm.v1.worker.gpu_worker.Worker", None)
    assert stock["attention"] == ["FlashAttentionBackend", "auto"]


class Kernels(NamedTuple):
    experts: str
    attention: str


def kernels(outcome):
    return Kernels(built(outcome)["experts"][0], outcome["attention"][0])


OURS = Kernels("TritonInt4Experts", "SnugGqaBackend")
STOCK = Kernels("CudaInt4Experts", "FlashAttentionBackend")


@pytest.mark.parametrize("gpu", GPUS)
def test_options_choose_snugs_kernels_and_keep_the_graphs(on, gpu):
    chosen = on(gpu)
    assert kernels(chosen["ours"]) == OURS
    assert kernels(chosen["ours_mla"]) == ("TritonInt4Experts", "SnugMlaBackend")
    assert chosen["ours"]["graphs"] == chosen["stock"]["graphs"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("won", OURS),
        ("won_against_others", STOCK),
        ("won_at_another_group", (STOCK.experts, OURS.attention)),
        ("won_but_stock", STOCK),
        ("won_but_named", STOCK),
        ("won_but_bf16", (OURS.experts, STOCK.attention)),
        ("won_but_guard_alone", ("UnquantizedFusedMoEMethod", STOCK.attention)),
        ("won_but_no_snug", ("UnquantizedFusedMoEMethod", STOCK.attention)),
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
    if fp8:
        schemes["CompressedTensorsW8A8Fp8"] = fp8.split()
    assert built(chosen[name])["schemes"] == schemes


def test_plain_nixl_gets_vllms_own_checksums_and_a_pool_does_not(chosen):
    assert built(chosen["plain_nixl"])["kv_checksum"] == HAS_KV_CHECKSUMS
    assert not built(chosen["kimi_decode"])["kv_checksum"]


@pytest.mark.parametrize("case", ["defaults", "ours", "ours_mla", "kimi", "kimi_prefill", "glm", "glm_e4m3"])
def test_guard_knows_where_each_slot_of_the_cache_lies(chosen, case):
    assert built(chosen[case])["is_by_slot"]
