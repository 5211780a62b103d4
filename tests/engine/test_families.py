"""Every cell of the table of families in docs/models.md."""

import json
import shutil

import pytest
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from engine_ext.cli.drill import session
from engine_ext.cli.drill.faults import FAULTS, NotStaged
from quant_methods.offline.calibration.file import read_calibration

from rig.commands import snug
from rig.compilations import compiling_nothing
from rig.engines import TINY, chosen_logprobs, fits_of, on_the_cpu, rounding_of, score, start
from rig.models.checkpoints import Reference, random_tokens
from rig.models.families import read, write
from rig.models.int4_cache import logprobs_in_4_bits
from rig.models.published import MODELS, assert_two_turns_agree
from rig.models.recent import FAMILIES, save_recent
from rig.models.table import TABLE, families
from rig.pools import decode, pair, start_pool
from rig.tolerances import assert_agrees, distance

pytestmark = on_the_cpu  # On a GPU, vLLM's kernels round activations to FP8 too, which the references do not.
TEXT = {"language_model_only": True, "max_model_len": 512}
PROMPT = random_tokens(0, 200)
FEW_TOKENS = ("--tokens", 1024, "--sample-length", 64)
# With four experts, a near tie of the router that falls otherwise in BF16 outweighs a small fault. vLLM has only BF16
# for MXFP4 and for hyper-connections, and a published FP8 checkpoint is tested as it is served.
IN_FLOAT32 = FAMILIES.keys() - {"gpt-oss", "GLM-5.3-Flash"}


def sharpest(name):
    return TEXT | {"dtype": "float32" if name in IN_FLOAT32 else "bfloat16"}


def formats(model):
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    caches = [layer for layer in model.modules() if hasattr(layer, "kv_cache_dtype") and hasattr(layer, "_k_scale")]
    return {layer.w2_weight.dtype for layer in layers}, {layer.kv_cache.dtype.itemsize for layer in caches}


def test_table_has_every_family_and_only_cells_that_a_test_reads():
    assert TABLE.keys() == MODELS.keys() | FAMILIES.keys()
    for row in TABLE.values():
        assert row["Experts"] in ("Made INT4", "INT4 already", "MXFP4, kept")
        assert row["Pools"] in ("Yes", "Refused")
        assert row["compress"] in ("Yes", "No need", "Refused")
        assert row["calibrate"] == "Yes"
        assert row["4-bit cache"] in ("Yes", "Refused")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.two_ranks])])
@pytest.mark.parametrize("name", families(quick=TABLE.keys() - {"DeepSeek-V3.2", "Mixtral", "MiniMax M2"}))
def test_family_agrees_with_a_reference_that_rounds_alike(family, name, ranks):
    model = family(name)
    with start(model.path, tensor_parallel_size=ranks, **sharpest(name)) as llm:
        status = "partial" if name == "Kimi Linear" else "passed"  # Its MLA layer writes the cache itself.
        assert {facts["self_check"] for facts in llm.collective_rpc("snug_facts")} == {status}
        with compiling_nothing():
            assert_two_turns_agree(llm, model._replace(cache_scales=rounding_of(llm)), model.group_size)
        if ranks == 1:
            experts = torch.uint8 if TABLE[name]["Experts"] == "MXFP4, kept" else torch.int32
            assert llm.apply_model(formats) == [({experts}, {1})]
            assert (model.group_size is not None) == (TABLE[name]["Experts"] == "Made INT4")


@pytest.mark.parametrize("name", families("4-bit cache", "Yes"))
def test_family_loses_no_more_to_the_4_bit_cache_than_its_format_does(family, name):
    model = family(name)
    with start(model.path, {"experts": "keep"}, kv_cache_dtype="snug_int4", block_size=None, **TEXT) as llm:
        tokens, logprobs = score(llm, PROMPT, 20)
        rounded = logprobs_in_4_bits(model.twin, tokens, fits_of(llm)[0], "cpu")
    exact, narrow = (Reference(model.twin, dtype).logprobs(tokens) for dtype in (torch.float32, torch.bfloat16))
    assert distance(logprobs, exact) < 1.25 * distance(rounded, exact) + distance(narrow, exact)


@pytest.mark.parametrize("name", families("4-bit cache", "Refused"))
def test_4_bit_cache_says_why_it_refuses_a_family(family, name):
    with (
        pytest.raises(ValueError, match=r"does not support (sparse MLA|recurrent layers|sliding or chunked)"),
        start(family(name).path, kv_cache_dtype="snug_int4", block_size=None, **TEXT),
    ):
        pass


@pytest.mark.parametrize("name", families("compress", "Yes", quick=["Qwen3.5"]))
def test_compressed_family_is_about_as_close_to_its_source_as_plain_rounding(family, name, tmp_path):
    """A random model has little for GPTQ to gain, but a matrix in the wrong place would show."""
    model = family(name)
    result = json.loads(snug("compress", model.path, tmp_path / "out", *FEW_TOKENS, "--json"))
    assert result["tokens"] == 1024, result["plain_because"]
    with start(str(tmp_path / "out"), kv_cache_dtype="bfloat16", **TEXT) as llm:
        tokens, logprobs = score(llm, PROMPT, 10)
    exact, plain = (Reference(model.twin, torch.float32, size).logprobs(tokens) for size in (None, 32))
    narrow = Reference(model.twin, torch.bfloat16).logprobs(tokens)
    assert distance(logprobs, exact) < 1.25 * distance(plain, exact) + distance(narrow, exact)


DEEP = {"num_hidden_layers": 16}
DEEP_CHANGES = {
    "Qwen3.5": DEEP | {"layer_types": ["linear_attention", "full_attention"] * 8},
    "Nemotron 3": {"hybrid_override_pattern": "ME*E" * 4},
    "Gemma 4": DEEP | {"layer_types": ["sliding_attention", "full_attention"] * 8},
    "Llama 4": DEEP | {"no_rope_layers": [1, 0] * 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEEP_CHANGES)
def test_deep_family_keeps_a_layer_and_serves_as_its_source_does_under_the_flag(name, tmp_path):
    source = save_recent(tmp_path, name, **DEEP_CHANGES[name]).path
    assert json.loads(snug("compress", source, tmp_path / "out", "--plain", "--json"))["kept_layers"] == [15]
    scores = []
    for checkpoint in (source, str(tmp_path / "out")):
        with start(checkpoint, kv_cache_memory_bytes=64 << 20, **TEXT) as llm:
            scores.append(score(llm, PROMPT, 4)[1])
    assert torch.equal(*scores)


@pytest.mark.parametrize("name", families("compress", "No need", "Refused", quick=TABLE))
def test_compress_says_why_it_refuses_a_family(family, name, tmp_path):
    cause = "already; serve it as it is" if TABLE[name]["compress"] == "No need" else "_bias is none of those"
    with pytest.raises(SystemExit, match=cause):
        snug("compress", family(name).path, tmp_path / "out")


@pytest.mark.parametrize("name", families(quick=["Llama 4", "Kimi Linear"]))
def test_calibrated_family_agrees_with_a_reference_that_rounds_alike(family, name, tmp_path):
    model = family(name)
    file = tmp_path / "calibration.safetensors"
    snug("calibrate", model.path, "--output", file, *FEW_TOKENS)
    with start(model.path, {"calibration": str(file)}, **sharpest(name)) as llm:
        scored = score(llm, PROMPT, 10)
        dtype = llm.llm_engine.model_config.dtype
    assert_agrees(model.twin, *scored, model.group_size, read_calibration(file).layers, dtype)


def test_llama_4_is_calibrated_in_the_order_in_which_vllm_holds_its_keys(recent, tmp_path):
    """The engine's own fit sees those keys. A random model's keys have a mean only where the tokens' embeddings do."""
    model = shutil.copytree(recent("Llama 4").path, tmp_path / "model")
    config, tensors = read(model)
    tensors["language_model.model.embed_tokens.weight"] += 0.3
    write(model, config, tensors)
    snug("calibrate", model, "--output", tmp_path / "file", *FEW_TOKENS)
    with start(str(model), **TEXT) as llm:
        fitted = rounding_of(llm)[1].key_mean
    calibrated = read_calibration(tmp_path / "file").layers[1].key_mean
    assert torch.cosine_similarity(calibrated, fitted).min() > 0.95


@pytest.mark.parametrize("name", families("Pools", "Yes"))
def test_family_crosses_the_pools(prefiller, family, name):
    model = family(name)
    exact = TEXT | {"kv_cache_dtype": "bfloat16"}
    prefill = exact | {"options": {"decode_cache": "bfloat16"}}
    with pair(prefiller, model.path, {"experts": "keep"}, prefill=prefill, **exact) as traffic:
        stats = decode(traffic, "request", PROMPT, prefiller.prefill(PROMPT), tokens=100).prefill_stats
        result = traffic.finish()["request"]
    assert stats.num_external_cached_tokens >= len(PROMPT) - 1  # A hybrid computes its last token again.
    logprobs = chosen_logprobs(result.token_ids, result.logprobs)
    assert_agrees(model.twin, [*PROMPT, *result.token_ids], logprobs, scales=(None, None))  # An indexer's keys are FP8.


@pytest.mark.parametrize("name", families("Pools", "Refused", quick=TABLE))
def test_pools_say_why_they_refuse_a_family(family, name):
    cause = "merges several tokens|blocks of different lengths"
    with pytest.raises(ValueError, match=cause), start_pool("decode", family(name).path, **TEXT):
        pass


@pytest.mark.parametrize("name", families(quick=["Qwen3-Next"]))
def test_family_passes_the_drill(family, name):
    skipped = set()
    roomy = TINY | {"kv_cache_memory_bytes": 32 << 20, "max_num_batched_tokens": 512}
    with start(family(name).path, None, roomy, **TEXT) as llm:
        for fault_name, fault in FAULTS.items():
            try:
                assert not session.try_guarded(llm.llm_engine, fault)["missed"], fault_name
            except NotStaged:
                skipped.add(fault_name)
    # A tiny model may have one layer in a group, and a hybrid hits no prefix for which it has no state.
    assert all(fault.endswith(("two_layers_swapped", "never_written")) for fault in skipped), skipped
