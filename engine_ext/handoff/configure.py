"""What a `role` does to vLLM's configuration. Every vLLM process imports this module."""

from importlib.util import find_spec

from vllm.config import KVTransferConfig, VllmConfig

from engine_ext.extend.releases import has_kv_checksum
from quant_methods.formats import HANDOFF_FORMATS
from quant_methods.options import Options

BLOCK_SIZE = 64  # What every default backend takes, for either cache type.
CONNECTOR_MODULE = "engine_ext.handoff.connector"
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def join_pool(config: VllmConfig, options: Options) -> None:
    if find_spec("nixl") is None:
        raise ValueError("""The snug option "role" needs NIXL; run: pip install 'vllm-snug[pools]'""")
    config.kv_transfer_config = config.kv_transfer_config or KVTransferConfig()
    transfer, cache = config.kv_transfer_config, config.cache_config
    _refuse_unsupported(config, options)
    # vLLM's rules for NIXL go by the connector's name, so ours has the same one.
    transfer.kv_connector, transfer.kv_connector_module_path = "NixlConnector", CONNECTOR_MODULE
    transfer.kv_role = _KV_ROLES[options.role]
    if options.guard == "recompute":
        transfer.kv_load_failure_policy = "recompute"
    if not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = BLOCK_SIZE, True


def _refuse_unsupported(config: VllmConfig, options: Options) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    transfer, extra = config.kv_transfer_config, config.kv_transfer_config.get_from_extra_config
    is_nixl = transfer.kv_connector in (None, "NixlConnector", "NixlPullConnector")
    settings = {
        f'the connector "{transfer.kv_connector}"': not is_nixl
        or transfer.kv_connector_module_path not in (None, CONNECTOR_MODULE),
        f'"kv_role": "{transfer.kv_role}"': transfer.kv_role not in (None, "kv_both", _KV_ROLES[options.role]),
        '"kv_buffer_device"': transfer.kv_buffer_device != KVTransferConfig().kv_buffer_device,
        '"enable_permute_local_kv"': transfer.enable_permute_local_kv,
        '"transfer_mode"': extra("transfer_mode", "pull") != "pull",
        '"bidirectional_kv_xfer"': extra("bidirectional_kv_xfer", False),
        '"enable_kv_checksum"': has_kv_checksum(transfer),  # It would hash blocks that a pool has not yet converted.
    }
    shards = max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size)
    flags = {
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in ("auto", *HANDOFF_FORMATS),
        f"--block-size {cache.block_size}": cache.user_specified_block_size and cache.block_size % 16,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "a drafter's own kv_cache_dtype": getattr(config.speculative_config, "kv_cache_dtype", None),
        "context parallelism": options.role == "prefill" and shards > 1,
        "an external launcher": parallel.distributed_executor_backend == "external_launcher",
    }
    for feature, present in ({f"{key} in --kv-transfer-config": settings[key] for key in settings} | flags).items():
        if present:
            raise ValueError(f'A {options.role} pool does not support {feature}; remove it, or the snug option "role".')
    if model.runner_type != "generate":
        raise ValueError('This model generates no text, so it has nothing to hand over; remove the snug option "role".')
