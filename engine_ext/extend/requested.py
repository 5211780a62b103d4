"""What a configuration has asked of snug. One process may hold engines with snug and engines without it."""

from vllm.config import VllmConfig

from quant_methods.options import GUARD_ALONE, NAME, Options, given_options, read_options

# This key of `additional_config` holds the value of --quantization, which the model's configuration does not keep.
QUANTIZATION_KEY = f"{NAME}_quantization"


def is_requested(config: VllmConfig) -> bool:
    """Whether this is an engine's own configuration, and has a value of the flag or the key for snug's options."""
    model = config.model_config
    if model is None or model.is_submodel_config or _is_drafters(config):
        return False
    if model.quantization in (NAME, GUARD_ALONE):
        return True
    return given_options(config.additional_config) is not None


def requested_options(config: VllmConfig) -> Options | None:
    """For a wrapper to which vLLM hands any engine's configuration. None if that engine has not asked for snug."""
    if not is_requested(config):
        return None
    return read_options(config.additional_config)


def has_flag(config: VllmConfig) -> bool:
    """Whether the engine has `--quantization snug`, not the guard alone. `choose_formats` must have run."""
    return config.additional_config[QUANTIZATION_KEY] == NAME


def is_guarded(config: VllmConfig) -> bool:
    options = requested_options(config)
    return options is not None and options.guard != "off"


def can_stop_requests(options: Options) -> bool:
    """Even with the guard off, a pool refuses a handoff from a pool that differs from it."""
    return options.guard != "off" or options.role != "both"


def _is_drafters(config: VllmConfig) -> bool:
    """vLLM makes a drafter's configuration from its target's, which snug has already been through."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is speculation.target_model_config:
        return False
    return config.model_config is speculation.draft_model_config
