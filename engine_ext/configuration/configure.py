"""What the flag and the options do to vLLM's configuration before vLLM checks it.

vLLM copies and rebuilds a configuration as it goes, so `choose_formats` is safe to repeat.
"""

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from engine_ext.cache_format.choice import choose_cache_format
from engine_ext.cache_format.int4 import refuse_int4_without_the_flag
from engine_ext.configuration.idle_options import refuse_idle_options
from engine_ext.configuration.method_names import has_int4_experts
from engine_ext.extend.requested import QUANTIZATION_KEY, has_flag
from engine_ext.extend.subclasses import is_extended
from engine_ext.guard.connectors import use_kv_checksums
from engine_ext.handoff.configure import join_pool
from engine_ext.hashing.stores import refuse_calibration_by_tokens
from engine_ext.loading.calibration import choose_calibration
from engine_ext.loading.fit.choice import choose_fit
from engine_ext.loading.identity import note_settings
from quant_methods.formats import source_of
from quant_methods.kernels.tuning.tiles import all_wins
from quant_methods.options import GUARD_ALONE, NAME, Options, given_options

# This key of `additional_config` holds the shapes at which snug's Triton kernels beat vLLM's.
_WINS_KEY = f"{NAME}_wins"


def choose_formats(config: VllmConfig, options: Options) -> None:
    """Runs before vLLM's own checks, which then treat the FP8 cache as if the user had asked for it."""
    _require_supported_device()
    if is_extended(config.parallel_config.worker_cls):  # This is a copy of a finished configuration.
        return

    model = config.model_config
    quantization = _requested_quantization(config)
    given = dict(given_options(config.additional_config) or {})
    _settle_method(model, options)
    refuse_idle_options(model, options, given, has_flag=quantization == NAME)

    # These two keys keep snug on where the model has gone back to its own method. The dictionaries are new, since
    # the steps below write to them and the user may pass the same ones to another engine.
    config.additional_config = {**config.additional_config, NAME: given, QUANTIZATION_KEY: quantization}
    if has_flag(config):
        _choose_for_the_flag(config, options)
    else:
        _choose_for_the_guard_alone(config, options)
    _settle_drafters_method(config, options)
    use_kv_checksums(config, options)


def _require_supported_device() -> None:
    if current_platform.device_type not in ("cuda", "cpu") or current_platform.is_rocm():
        raise ValueError(
            f"snug runs on NVIDIA GPUs and on the CPU, not on {current_platform.device_name}; "
            'remove --quantization snug and "snug" from --additional-config.'
        )


def _requested_quantization(config: VllmConfig) -> str:
    """The user's value of --quantization, which must be one of snug's two."""
    quantization = config.additional_config.get(QUANTIZATION_KEY, config.model_config.quantization)
    if quantization not in (NAME, GUARD_ALONE):
        raise ValueError(
            f'The "snug" key of --additional-config needs --quantization {NAME}, or --quantization {GUARD_ALONE} for '
            "the guard alone. With the key by itself, a vLLM that lacks the plugin would serve unguarded."
        )
    return quantization


def _choose_for_the_flag(config: VllmConfig, options: Options) -> None:
    wins = all_wins()
    if wins:  # A win changes what torch.compile traces, and `additional_config` is in the key of its cache.
        config.additional_config[_WINS_KEY] = wins
    if options.role != "both":
        join_pool(config, options)
    note_settings(config)
    choose_cache_format(config, options)
    choose_calibration(config, options)
    refuse_calibration_by_tokens(config)
    choose_fit(config, options)


def _choose_for_the_guard_alone(config: VllmConfig, options: Options) -> None:
    refuse_int4_without_the_flag(config)
    if options.role != "both":
        raise ValueError('The snug option "role" cannot apply: only the guard is on; use --quantization snug.')
    if options.attention_kernels == "auto" and not current_platform.is_cpu():
        config.additional_config[NAME]["attention_kernels"] = "stock"
    choose_calibration(config, options)  # Here it only refuses a file that the user has named.


def _settle_method(model: ModelConfig, options: Options) -> None:
    """Gives a model its own quantization method back unless snug has work in it, since vLLM branches on that name."""
    if model.quantization == GUARD_ALONE:
        _restore_own_method(model)
        return
    checkpoint = model.model_arch_config.quantization_config
    if model.quantization != NAME or checkpoint is None:
        return

    _restore_own_method(model)  # Only vLLM can tell which method that is. snug may take over again below.
    kind = source_of(checkpoint).kind
    # Some models, such as DeepSeek V4, take their checkpoint to a method of their own, which snug does not extend.
    can_serve = kind != "other" and model.quantization == checkpoint["quant_method"]
    is_pool = options.role != "both"  # Both pools must load the cache's scales in the same way.
    if can_serve and (has_int4_experts(model, options) or is_pool or current_platform.is_cpu()):
        model.quantization = NAME


def _settle_drafters_method(config: VllmConfig, options: Options) -> None:
    """An MTP drafter has inherited the flag from its target."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is None:
        return
    _settle_method(speculation.draft_model_config, options)
    if speculation.quantization in (NAME, GUARD_ALONE):
        speculation.quantization = speculation.draft_model_config.quantization


def _restore_own_method(model: ModelConfig) -> None:
    """Has vLLM find the checkpoint's method, as it does when there is no --quantization."""
    model.quantization = None
    model._verify_quantization()
