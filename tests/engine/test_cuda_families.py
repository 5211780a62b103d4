"""The hybrids and the models with other experts, at their published sizes, on a stub H100. No kernel runs."""

import pytest

from rig.models.full_size import RECENT, save_config
from rig.stub.stub_gpus import choices_on


@pytest.fixture(scope="module")
def recent_families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recent")
    arguments = {"quantization": "snug", "tensor_parallel_size": 2, "max_model_len": 8192, "language_model_only": True}
    return choices_on("sm_90", {name: arguments | {"model": save_config(folder, name)} for name in RECENT}, folder)


LAST_IN_FP8 = ["CudaInt4Experts", "Fp8MoEMethod"]
LAST_IN_BF16 = ["CudaInt4Experts", "UnquantizedFusedMoEMethod"]
FLASH = ["FlashAttentionBackend", "fp8_e4m3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "experts", "attention"),
    [
        ("Qwen3-Next", LAST_IN_BF16, FLASH),
        ("Qwen3.5", LAST_IN_BF16, FLASH),
        ("Nemotron 3", LAST_IN_BF16, FLASH),
        ("Kimi Linear", LAST_IN_BF16, ["FlashAttnMLABackend", "auto"]),
        ("GLM-5.3-Flash", LAST_IN_FP8, ["FlashInferMLASparseSM90Backend", "fp8_e4m3"]),
        ("gpt-oss", ["GptOssMxfp4MoEMethod"], FLASH),
        ("Gemma 4", LAST_IN_BF16, FLASH),
        ("Llama 4", LAST_IN_BF16, ["ChunkedLocalAttention_8192_FlashAttentionBackend", "fp8_e4m3"]),
        ("MiniMax M2", LAST_IN_FP8, FLASH),
    ],
)
def test_recent_family_gets_its_methods_and_backend_at_full_size(recent_families, name, experts, attention):
    found = recent_families[name]
    assert isinstance(found, dict), found
    assert (found["experts"][:-1], found["attention"]) == (experts, attention)
