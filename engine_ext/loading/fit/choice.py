"""Whether an engine fits its cache. Every vLLM process imports this module, so it imports little."""

from vllm.config import KVTransferConfig, VllmConfig

from engine_ext.extend.releases import shares_its_weights
from engine_ext.loading.calibration import digest_of
from quant_methods.formats import FP8_CACHES
from quant_methods.options import NAME, Options

VERSION = 1  # Raise this with any change to the tokens or to the arithmetic of the fit, so that kept ones are not used.

# This key of `additional_config` reaches every rank. It is also in the key of torch.compile's cache, as it must be,
# because a fitted layer has another graph. It holds "version" and "obstacle", and is absent if no fit is called for.
_CHOICE_KEY = f"{NAME}_fit"

# Two engines' fits may differ. These connectors never leave the engine, or find blocks by a hash that has the fit.
_CONNECTORS_THAT_TELL_FITS_APART = (
    "SimpleCPUOffloadConnector",
    "OffloadingConnector",
    "MooncakeStoreConnector",
    "LMCacheMPConnector",
)


def choose_fit(config: VllmConfig, options: Options) -> None:
    """The cache's format and the calibration must be chosen."""
    # A pool's blocks must be in the basis of the format in which they travel, whatever its own cache.
    is_prefill = options.role == "prefill"
    cache_dtype = config.additional_config[NAME].get("decode_cache") if is_prefill else config.cache_config.cache_dtype
    if options.calibration == "auto" and not digest_of(config) and cache_dtype in FP8_CACHES:
        config.additional_config[_CHOICE_KEY] = {"version": VERSION, "obstacle": _obstacle(config, options)}


def is_fitting(config: VllmConfig) -> bool:
    return _CHOICE_KEY in config.additional_config and not obstacle_to_fit(config)


def obstacle_to_fit(config: VllmConfig) -> str:
    """Why a fit that is called for cannot be made, as far as the configuration tells. Otherwise it is empty."""
    if _CHOICE_KEY not in config.additional_config:
        return ""
    return config.additional_config[_CHOICE_KEY]["obstacle"]


def _obstacle(config: VllmConfig, options: Options) -> str:
    if config.load_config.load_format == "dummy":  # Real weights may be sent later, and would overflow such a fit.
        return "the weights are random"
    if shares_its_weights(config):  # A fit writes to the layers' scales, and for MLA to their weights.
        return "the weights are shared with other processes"
    if config.parallel_config.enable_elastic_ep:
        return "ranks that join later could not take part"
    if config.model_config.is_diffusion:
        return "the model does not predict one token after another"
    if options.role == "both" and config.kv_transfer_config is not None:
        for connector in _connectors(config.kv_transfer_config):
            if connector is not None and connector not in _CONNECTORS_THAT_TELL_FITS_APART:
                return f"{connector} would mix the blocks of engines whose fits differ"
    return ""


def _connectors(transfer: KVTransferConfig) -> list[str | None]:
    if transfer.kv_connector != "MultiConnector":
        return [transfer.kv_connector]
    return [child.get("kv_connector") for child in transfer.get_from_extra_config("connectors", [])]
