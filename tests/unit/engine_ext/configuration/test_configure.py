"""The flag and the options, through vLLM's own configuration. No weight is loaded."""

import pickle
import pkgutil
import sys

import pytest
from transformers import BertConfig, DeepseekV4Config
from vllm.config import KVTransferConfig
from vllm.config.utils import replace
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor.abstract import Executor

from engine_ext.configuration.class_choice import choose_classes
from engine_ext.loading.identity import settings_of
from quant_methods.options import Options, read_options

from rig.engines import on_the_cpu
from rig.models.checkpoints import tiny_config
from rig.models.published import FORMATS


def extended_parts(config):
    """The mixin over the worker, the scheduler and the executor, for those that have one."""
    worker = pkgutil.resolve_name(config.parallel_config.worker_cls)
    scheduler = config.scheduler_config.get_scheduler_cls()
    executor = Executor.get_class(config)
    mixins = "GuardedWorker", "ReportingWorker", "GuardedScheduler", "GatheringExecutor"
    outermost = []
    for cls in (worker, scheduler, executor):
        names = [base.__name__ for base in cls.__mro__ if base.__name__ in mixins]
        if names:
            outermost.append(names[0])
    return outermost


def test_flag_turns_on_the_cache_and_the_guard(configure):
    config = configure(tensor_parallel_size=2, distributed_executor_backend="mp")
    assert config.cache_config.cache_dtype == "fp8_e4m3"
    assert extended_parts(config) == ["GuardedWorker", "GuardedScheduler", "GatheringExecutor"]
    assert config.parallel_config.distributed_executor_backend == "mp"
    assert pickle.loads(pickle.dumps(Executor.get_class(config))) is Executor.get_class(config)
    assert replace(config).parallel_config.worker_cls == config.parallel_config.worker_cls


def test_win_in_a_table_changes_the_key_of_the_compile_cache(configure, tmp_path, monkeypatch):
    tables = tmp_path / "tables"
    tables.mkdir()
    monkeypatch.setattr("quant_methods.kernels.tuning.tiles.TABLES", tables)
    before = configure().compile_factors()
    assert configure().compile_factors() == before
    (tables / "NVIDIA_H200.json").write_text('{"beats": {"mla with 8 heads": ["TritonMLABackend"]}}')
    assert configure().compile_factors() != before


def test_pools_compare_the_settings_that_they_were_given(configure):
    """MiniMax-M2, for one, writes the engine's context into its configuration as it is built."""
    config = configure({"role": "decode"})
    config.model_config.hf_config.max_model_len = 128
    assert settings_of(config) == settings_of(configure({"role": "prefill"}, max_model_len=256))
    assert settings_of(config) != settings_of(configure({"role": "prefill"}, hf_overrides={"rms_norm_eps": 0.1}))


def test_explicit_cache_type_wins(configure):
    assert configure(kv_cache_dtype="bfloat16").cache_config.cache_dtype == "bfloat16"


def test_16_bit_cache_stays_so_where_vllm_renames_it(configure):
    config = configure(model=tiny_config("deepseek"), kv_cache_dtype="bfloat16")
    assert config.cache_config.cache_dtype == replace(config).cache_config.cache_dtype == "auto"


def test_encoder_has_no_cache_to_make_fp8(configure):
    assert configure(model=BertConfig(architectures=["BertModel"])).cache_config.cache_dtype == "auto"


def test_guard_off_installs_only_the_message(configure):
    config = configure({"guard": "off"}, tensor_parallel_size=2, distributed_executor_backend="mp")
    assert extended_parts(config) == ["ReportingWorker"]


def test_guard_alone_rounds_nothing(configure):
    config = configure(quantization="snug_guard")
    for copy in (config, replace(config)):
        assert copy.cache_config.cache_dtype == "auto"
        assert copy.quant_config is None
        assert copy.model_config.quantization is None
        assert extended_parts(copy) == ["GuardedWorker", "GuardedScheduler"]


@pytest.mark.parametrize("options", [{}, {"guard": "log"}])
def test_key_by_itself_is_refused_with_the_spelling_that_fails_closed(configure, options):
    with pytest.raises(ValueError, match="or --quantization snug_guard for the guard alone"):
        configure(options, quantization=None)


def test_nothing_changes_without_the_flag_or_the_key(configure):
    config = configure(quantization=None, tensor_parallel_size=2, distributed_executor_backend="mp")
    assert config.cache_config.cache_dtype == "auto"
    assert config.additional_config == {}
    assert extended_parts(config) == []


class UsersScheduler(Scheduler):
    pass


def test_users_own_scheduler_is_extended(configure):
    extended = configure(scheduler_cls=UsersScheduler).scheduler_config.get_scheduler_cls()
    assert [base.__name__ for base in extended.__bases__] == ["GuardedScheduler", "UsersScheduler"]
    assert extended.__name__ == "GuardedScheduler"
    assert pickle.loads(pickle.dumps(extended)) is extended


FP8_CHECKPOINT = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
STATIC_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}


@pytest.mark.parametrize(
    ("options", "model", "arguments", "message"),
    [
        ({"guard": "retry"}, {}, {}, "'guard' cannot be 'retry'"),
        ({"experts": "int4"}, {}, {"quantization": "snug_guard"}, "only the guard is on; use --quantization snug"),
        ({"experts": "keep", "group_size": 64}, {}, {}, '"group_size" cannot apply: "experts" is "keep"'),
        ({"experts": "int4"}, {"family": "hybrid"}, {}, "no routed experts; remove the option"),
        (
            {"expert_kernels": "snug"},
            {"family": "hybrid"},
            {},
            '"expert_kernels": "snug" cannot apply: the model has no',
        ),
        ({"experts": "int4"}, STATIC_FP8, {}, "does not convert this fp8 checkpoint; remove the option"),
        (
            {"group_size": 64},
            {"quantization_config": FORMATS["compressed_int4"][0]},
            {},
            "INT4 already, in groups of 32",
        ),
    ],
)
def test_option_that_cannot_be_honoured_is_refused(configure, options, model, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(options, tiny_config(**{"family": "moe"} | model), **arguments)


@on_the_cpu
@pytest.mark.parametrize("option", ["expert_kernels", "attention_kernels"])
def test_cpu_has_only_snugs_kernels(configure, option):
    assert configure({option: "snug"}).additional_config["snug"] == {option: "snug"}
    with pytest.raises(ValueError, match=f'need a GPU; remove the snug option "{option}": "stock"'):
        configure({option: "stock"})


@pytest.mark.parametrize(
    ("part", "name", "value", "feature"),
    [
        ("attention_config", "hisparse_config", object(), "HiSparse"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("model_config", "is_diffusion", True, "diffusion models"),
    ],
)
def test_feature_that_would_run_unguarded_is_refused(configure, part, name, value, feature):
    config = configure()
    setattr(getattr(config, part), name, value)  # Afterwards, because vLLM itself refuses these without a GPU.
    with pytest.raises(ValueError, match=f'does not support {feature}; to serve unguarded, pass .*"guard": "off"'):
        choose_classes(config, Options())


def test_executor_that_cannot_gather_verdicts_is_refused(configure):
    arguments = {"tensor_parallel_size": 2, "distributed_executor_backend": "vllm.v1.executor.UniProcExecutor"}
    with pytest.raises(ValueError, match=r'does not support a custom executor .*"guard": "off"'):
        configure(**arguments)
    assert extended_parts(configure({"guard": "off"}, **arguments)) == ["ReportingWorker"]


@on_the_cpu
@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (STATIC_FP8, {}, "does not support this fp8 checkpoint; serve this model on a GPU"),
        (FP8_CHECKPOINT, {"quantization": None}, "only snug's kernels run this checkpoint; use --quantization snug"),
        (FP8_CHECKPOINT, {"quantization": "snug_guard"}, "only snug's kernels run this checkpoint; use --quantization"),
        ({}, {"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN cannot run without a GPU; remove --attention-backend"),
        ({}, {"compilation_config": {"mode": 3}}, "eager mode only; remove the mode"),
    ],
)
def test_cpu_refuses_what_it_cannot_run(configure, model, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(model=tiny_config("moe", **model), **arguments)


@on_the_cpu
@pytest.mark.parametrize("quantization", ["snug", None])
def test_cpu_gives_no_advice_that_cannot_help(configure, quantization):
    model = DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"], **FP8_CHECKPOINT)
    with pytest.raises(ValueError, match="does not support this deepseek_v4_fp8 checkpoint; serve this model on a GPU"):
        configure(model=model, quantization=quantization)


@on_the_cpu
def test_cpu_cache_is_modest_unless_sized(configure):
    assert configure().cache_config.kv_cache_memory_bytes == 2 << 30
    assert configure(kv_cache_memory_bytes=123456).cache_config.kv_cache_memory_bytes == 123456
    assert configure(gpu_memory_utilization=0.5).cache_config.kv_cache_memory_bytes is None


def test_unsupported_vllm_names_the_version_to_install(configure, tmp_path, monkeypatch):
    configure()
    (tmp_path / "vllm-0.37.0.dist-info").mkdir()
    (tmp_path / "vllm-0.37.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.37.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"vLLM 0.37.0 is installed; run: pip install 'vllm==0.36.\*'"):
        configure()
    assert configure(quantization=None).quant_config is None


@pytest.mark.parametrize(
    ("role", "cache", "experts", "kv_role"),
    [("prefill", "auto", "keep", "kv_producer"), ("decode", "fp8_e4m3", "auto", "kv_consumer")],
)
def test_role_sets_the_precision_the_blocks_and_the_connector(configure, role, cache, experts, kv_role):
    config = configure({"role": role})
    transfer = config.kv_transfer_config
    assert (config.cache_config.cache_dtype, config.cache_config.block_size) == (cache, 64)
    assert read_options(config.additional_config).experts == experts
    assert (transfer.kv_role, transfer.kv_load_failure_policy) == (kv_role, "recompute")
    assert KVConnectorFactory.get_connector_class(transfer).__module__ == "engine_ext.handoff.connector"
    assert replace(config).kv_transfer_config == transfer
    recomputing = configure({"role": role, "guard": "recompute"}, **nixl())
    assert recomputing.kv_transfer_config.kv_load_failure_policy == "recompute"


def nixl(**changes):
    return {"kv_transfer_config": KVTransferConfig(**{"kv_connector": "NixlConnector", "kv_role": "kv_both"} | changes)}


def test_users_settings_carry_over_to_a_pool(configure):
    settings = nixl(engine_id="ours", kv_connector_extra_config={"num_threads": 2}, kv_load_failure_policy="recompute")
    config = configure({"role": "prefill", "experts": "int4"}, block_size=32, kv_cache_dtype="fp8", **settings)
    transfer = config.kv_transfer_config
    assert (transfer.engine_id, transfer.kv_connector_extra_config) == ("ours", {"num_threads": 2})
    assert (transfer.kv_role, transfer.kv_load_failure_policy) == ("kv_producer", "recompute")
    assert (config.cache_config.block_size, config.cache_config.cache_dtype) == (32, "fp8")
    assert read_options(config.additional_config).experts == "int4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (nixl(kv_connector="OffloadingConnector"), 'the connector "OffloadingConnector" in --kv-transfer-config'),
        (nixl(kv_connector_module_path="rig.offloading"), "the connector"),
        (nixl(kv_role="kv_producer"), '"kv_role": "kv_producer"'),
        (nixl(kv_connector_extra_config={"transfer_mode": "push"}), '"transfer_mode"'),
        (nixl(kv_connector_extra_config={"bidirectional_kv_xfer": True}), '"bidirectional_kv_xfer"'),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2; remove it"),
        ({"block_size": 8}, "--block-size 8"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"runner": "pooling"}, "generates no text"),
        ({"quantization": "snug_guard"}, "only the guard is on; use --quantization snug"),
    ],
)
def test_pool_refuses_what_it_cannot_hand_over(configure, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure({"role": "decode"}, **arguments)


def test_pool_without_nixl_names_the_extra(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(ValueError, match=r"pip install 'vllm-snug\[pools\]'"):
        configure({"role": "decode"})
