"""KV stores that may outlive the engine, and so give its blocks to an engine that would read them differently."""

from typing import Any

from vllm.config import VllmConfig

from engine_ext.loading.calibration import digest_of
from engine_ext.loading.identity import hashed, served_weights, settings_of
from quant_methods.options import CALIBRATION_OFF, NAME

# These connectors of vLLM's keep nothing, or keep it only as long as the engine runs. Any other may be a store.
_TRANSIENT_CONNECTORS = (
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MooncakePullConnector",
    "SimpleCPUOffloadConnector",
)
# These find a block by its tokens alone, so no salt can tell two engines' blocks apart.
_CONNECTORS_BY_TOKENS = ("LMCacheConnectorV1", "FlexKVConnectorV1", "HF3FSKVConnector", "ExampleConnector")


def may_outlive_the_engine(config: VllmConfig) -> bool:
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return False
    return transfer.kv_connector not in _TRANSIENT_CONNECTORS


def goes_by_cache_salt(config: VllmConfig) -> bool:
    """Whether the store ignores vLLM's block hashes, but does keep apart the blocks of each `cache_salt`."""
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.has_connector("LMCacheMPConnector")


def refuse_calibration_by_tokens(config: VllmConfig) -> None:
    """To an engine with one calibration, keys that were cached under another are noise."""
    transfer = config.kv_transfer_config
    if transfer is None or not digest_of(config):
        return
    for connector in _CONNECTORS_BY_TOKENS:
        if transfer.has_connector(connector):
            raise ValueError(
                f"{connector} finds blocks by their tokens alone, so it would mix those of different calibrations; use "
                f"OffloadingConnector, MooncakeStoreConnector or LMCacheMPConnector, or pass {CALIBRATION_OFF}."
            )


def store_salt(worker: Any) -> str:
    """A hash of all that decides a block's bytes, given its tokens.

    It runs on a worker, since the checkpoint's files are on that node. Stores keep blocks under this hash, so any
    change to what is hashed, or to its order, makes all their blocks misses.
    """
    config = worker.vllm_config
    options = worker.options
    rounding = None
    if config.model_config.quantization == NAME and options.experts != "keep":
        rounding = (options.experts, options.group_size)
    calibration = digest_of(config) or worker.fit.digest
    cache = (config.cache_config.cache_dtype, config.cache_config.kv_cache_dtype_skip_layers, calibration)
    return hashed([served_weights(config), settings_of(config), rounding, cache])
