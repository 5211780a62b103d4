"""What the `role` option does to vLLM's configuration. Every vLLM process imports this module, so it imports little."""

from collections.abc import Iterator
from importlib.util import find_spec

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig

from engine_ext.extend.releases import has_kv_checksum
from engine_ext.handoff.secret import read_secret, require_secret_to_listen
from quant_methods.formats import HANDOFF_FORMATS
from quant_methods.options import Options

BLOCK_SIZE = 64  # A pool's default. Every default backend takes it, for either cache type.
CONNECTOR_MODULE = "engine_ext.handoff.connector"
_BLOCK_SIZE_MULTIPLE = 16  # The conversion kernels take so many rows at a time.
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def join_pool(config: VllmConfig, options: Options) -> None:
    """Makes this engine one of a prefill or a decode pool, or says why it cannot be."""
    if find_spec("nixl") is None:
        raise ValueError("""The snug option "role" needs NIXL; run: pip install 'vllm-snug[pools]'""")
    if config.kv_transfer_config is None:
        config.kv_transfer_config = KVTransferConfig()
    _refuse_unsupported(config, options.role)
    read_secret()  # A weak one is refused before any weight loads.
    if options.role == "prefill":
        require_secret_to_listen(envs.VLLM_NIXL_SIDE_CHANNEL_HOST)

    transfer = config.kv_transfer_config
    transfer.kv_connector = "NixlConnector"  # vLLM's rules for NIXL go by this name, so our class has the same one.
    transfer.kv_connector_module_path = CONNECTOR_MODULE
    transfer.kv_role = _KV_ROLES[options.role]
    if options.guard == "recompute":
        transfer.kv_load_failure_policy = "recompute"

    cache = config.cache_config
    if not cache.user_specified_block_size:
        cache.block_size = BLOCK_SIZE
        cache.user_specified_block_size = True  # Otherwise each pool's backend would choose a size of its own.


def _refuse_unsupported(config: VllmConfig, role: str) -> None:
    settings = _unsupported_transfer_settings(config.kv_transfer_config, role)
    unsupported = [f"{setting} in --kv-transfer-config" for setting in settings]
    unsupported += _unsupported_features(config, role)
    if unsupported:
        raise ValueError(f'A {role} pool does not support {unsupported[0]}; remove it, or the snug option "role".')
    if config.model_config.runner_type != "generate":
        raise ValueError('This model generates no text, so it has nothing to hand over; remove the snug option "role".')
    text_config = config.model_config.hf_text_config.to_dict()
    if text_config.get("compress_ratios") or (text_config.get("index_kpool") or 1) > 1:
        raise ValueError(
            "This model merges several tokens into one entry of its cache, which snug's pools cannot hand over; "
            """remove the snug option "role", and use vLLM's own NixlConnector."""
        )


def _unsupported_transfer_settings(transfer: KVTransferConfig, role: str) -> Iterator[str]:
    is_nixl = transfer.kv_connector in (None, "NixlConnector", "NixlPullConnector")
    if not is_nixl or transfer.kv_connector_module_path not in (None, CONNECTOR_MODULE):
        yield f'the connector "{transfer.kv_connector}"'
    if transfer.kv_role not in (None, "kv_both", _KV_ROLES[role]):
        yield f'"kv_role": "{transfer.kv_role}"'
    if transfer.kv_buffer_device != KVTransferConfig().kv_buffer_device:
        yield '"kv_buffer_device"'
    if transfer.enable_permute_local_kv:
        yield '"enable_permute_local_kv"'
    if transfer.get_from_extra_config("transfer_mode", "pull") != "pull":
        yield '"transfer_mode"'
    if transfer.get_from_extra_config("bidirectional_kv_xfer", False):
        yield '"bidirectional_kv_xfer"'
    if has_kv_checksum(transfer):  # vLLM would hash blocks that the prefill pool has not converted yet.
        yield '"enable_kv_checksum"'


def _unsupported_features(config: VllmConfig, role: str) -> Iterator[str]:
    cache = config.cache_config
    if cache.cache_dtype not in ("auto", *HANDOFF_FORMATS):
        yield f"--kv-cache-dtype {cache.cache_dtype}"
    if cache.user_specified_block_size and cache.block_size % _BLOCK_SIZE_MULTIPLE:
        yield f"--block-size {cache.block_size}"
    if cache.kv_cache_dtype_skip_layers:
        yield "--kv-cache-dtype-skip-layers"
    if cache.kv_offloading_size is not None:
        yield "--kv-offloading-size"
    if config.model_config.enable_sleep_mode:
        yield "--enable-sleep-mode"
    if config.speculative_config is not None and config.speculative_config.kv_cache_dtype:
        yield "a drafter's own kv_cache_dtype"

    parallel = config.parallel_config
    is_context_parallel = parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1
    if is_context_parallel and (role == "prefill" or config.model_config.is_hybrid):
        yield "context parallelism"
    if parallel.distributed_executor_backend == "external_launcher":
        yield "an external launcher"
