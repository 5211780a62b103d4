"""KV stores that may outlive the engine, and give its blocks to one that would read them differently."""

from typing import Any

from vllm.config import VllmConfig

from engine_ext.hashing.identity import hashed, own_weights, settings_of
from engine_ext.loading.calibration import digest_of
from quant_methods.options import CALIBRATION_OFF, NAME, read_options

# vLLM's connectors that keep nothing, or keep it only as long as the engine runs.
_TRANSIENT = (
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MooncakePullConnector",
    "SimpleCPUOffloadConnector",
)
# These find a block by its tokens alone, so nothing can tell two engines' blocks apart.
_BY_TOKENS = ("LMCacheConnectorV1", "FlexKVConnectorV1", "HF3FSKVConnector", "ExampleConnector")


def may_outlive_the_engine(config: VllmConfig) -> bool:
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector not in (None, *_TRANSIENT)


def goes_by_cache_salt(config: VllmConfig) -> bool:
    """This store does not use vLLM's block hashes, but does keep apart the blocks of each `cache_salt`."""
    return config.kv_transfer_config is not None and config.kv_transfer_config.has_connector("LMCacheMPConnector")


def refuse_calibration_by_tokens(config: VllmConfig) -> None:
    """Keys that were cached under another calibration are noise."""
    if not digest_of(config) or config.kv_transfer_config is None:
        return
    for connector in _BY_TOKENS:
        if config.kv_transfer_config.has_connector(connector):
            raise ValueError(
                f"{connector} finds blocks by their tokens alone, so it would mix those of different calibrations; use "
                f"OffloadingConnector, MooncakeStoreConnector or LMCacheMPConnector, or pass {CALIBRATION_OFF}."
            )


def blocks_version(worker: Any) -> str:
    """Of all that decides a block's bytes, given its tokens. It runs on a worker, where the checkpoint's files are."""
    config = worker.vllm_config
    options = read_options(config.additional_config)
    is_rounded = config.model_config.quantization == NAME and options.experts != "keep"
    rounding = (options.experts, options.group_size) if is_rounded else None
    cache = (config.cache_config.cache_dtype, config.cache_config.kv_cache_dtype_skip_layers, digest_of(config))
    return hashed([own_weights(config), settings_of(config), rounding, cache])
