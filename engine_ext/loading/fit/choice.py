"""Whether an engine fits its cache. Every vLLM process imports this module, so it imports little."""

from vllm.config import KVTransferConfig, VllmConfig

from engine_ext.cache_format.choice import decoding_format
from engine_ext.extend.releases import shares_its_weights
from engine_ext.loading.calibration import digest_of
from quant_methods.formats import FITTED_CACHES, INT4_CACHE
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
    if options.calibration == "auto" and not digest_of(config) and decoding_format(config) in FITTED_CACHES:
        config.additional_config[_CHOICE_KEY] = {"version": VERSION, "obstacle": _obstacle(config, options)}
    require_fit_for_int4(config, options, obstacle_to_fit(config))


def require_fit_for_int4(config: VllmConfig, options: Options, obstacle: str) -> None:
    """Without the key transform, four bits ruin GQA's keys. MLA's latent is rotated in any case."""
    if decoding_format(config) != INT4_CACHE or config.model_config.use_mla or digest_of(config):
        return
    if options.calibration == "off":
        raise ValueError('The 4-bit cache needs the fit of the keys; remove the snug option "calibration": "off".')
    if obstacle:
        raise ValueError(
            f"The 4-bit cache needs the fit of the keys, which cannot be made here, because {obstacle}; "
            "use another --kv-cache-dtype."
        )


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
