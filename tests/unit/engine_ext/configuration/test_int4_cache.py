"""What `--kv-cache-dtype snug_int4` asks of the rest of the configuration."""

import pytest
from vllm.config import KVTransferConfig

from engine_ext.cache_format.capacity import RequestBlocks
from engine_ext.loading.fit.choice import is_fitting

from rig.models.checkpoints import tiny_config

INT4 = {"kv_cache_dtype": "snug_int4"}
NIXL = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")


def test_cache_is_fitted_and_mla_keeps_vllms_fused_writer_out(configure):
    asks_for_fusion = {"pass_config": {"fuse_rope_kvcache_cat_mla": True}}
    config = configure(model=tiny_config("mla"), compilation_config=asks_for_fusion, **INT4)
    assert config.cache_config.cache_dtype == "snug_int4"
    assert is_fitting(config)
    assert not config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla


@pytest.mark.parametrize(("options", "arguments"), [({}, INT4), ({"decode_cache": "snug_int4"}, {})])
def test_prefill_pool_keeps_16_bits_and_hands_over_4(configure, options, arguments):
    config = configure({"role": "prefill"} | options, **arguments)
    assert config.cache_config.cache_dtype in ("auto", "bfloat16")
    assert config.additional_config["snug"]["decode_cache"] == "snug_int4"
    assert is_fitting(config)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("deepseek", "sparse MLA"), ("glm", "sparse MLA"), ("mamba", "recurrent layers"), ("gpt_oss", "sliding or")],
)
def test_model_that_it_cannot_serve_is_refused_by_name(configure, family, cause):
    with pytest.raises(ValueError, match=f"4-bit cache does not support {cause}.*use another --kv-cache-dtype"):
        configure(model=tiny_config(family), **INT4)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        (None, {"quantization": None}, "needs --quantization snug"),
        (None, {"quantization": "snug_guard"}, "needs --quantization snug"),
        ({"calibration": "off"}, {}, "needs the fit of the keys; remove"),
        (None, {"load_format": "dummy"}, "needs the fit of the keys, .* because the weights are random"),
        (None, {"block_size": 16}, "--block-size 16, which is no multiple of 64"),
        (None, {"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
        (None, {"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        (None, {"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "context parallelism"),
        (None, {"kv_transfer_config": NIXL}, "the connector NixlConnector"),
        ({"role": "prefill", "decode_cache": "fp8"}, {}, "cannot send fp8 blocks from a snug_int4 cache"),
        ({"role": "prefill", "decode_cache": "snug_int4"}, {"kv_cache_dtype": "fp8"}, "from a fp8 cache"),
    ],
)
def test_setting_that_would_undo_it_is_refused(configure, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(options, **INT4 | arguments)


def test_only_the_last_request_to_be_admitted_counts_at_its_peak():
    blocks = RequestBlocks(at_peak=40, in_decode=10)
    assert [blocks.requests_in(num_blocks) for num_blocks in (20, 40, 50, 135)] == [0.5, 1, 2, 10.5]
