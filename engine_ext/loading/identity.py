"""Which model an engine serves: its weights, and the settings that change what it caches."""

import hashlib
import json
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader, get_model_loader

from quant_methods.offline.checkpoint.digest import weights_digest
from quant_methods.offline.checkpoint.identity import Identity, recorded_source, source_identity
from quant_methods.options import NAME

_SETTINGS_KEY = f"{NAME}_settings"  # The settings' hash goes in `additional_config`, which reaches every rank.

# These keys of config.json say how the model was saved, trained or sampled, and change nothing that it computes.
_INERT_KEYS = {
    NAME,
    "_name_or_path",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "quantization_config",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def hashed(value: Any) -> str:
    """32 hex digits for a value that msgpack can encode. They are the same in every process."""
    encoded = msgspec.msgpack.encode(value, order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:32]


def compression_record(config: VllmConfig) -> dict[str, Any] | None:
    """What `snug compress` wrote into config.json. None for a checkpoint that it did not write."""
    return vars(config.model_config.hf_config).get(NAME)


def source_of_weights(config: VllmConfig) -> Identity | None:
    """The identity of the weights, or of those that they were compressed from. None if neither is known."""
    files = weight_files(config)
    record = compression_record(config)
    if files is not None:
        return source_identity(files, record)
    if record:
        return recorded_source(record)
    return None


def name_of_weights(config: VllmConfig) -> tuple[str, str | None]:
    """The path and revision, which stand for weights that snug cannot read. vLLM's own handshake goes by the same."""
    model = config.model_config
    return model.model_weights or model.model, model.revision


def served_weights(config: VllmConfig) -> Any:
    """A value for `hashed`. Unlike `source_of_weights`, it tells two compressions of one model apart."""
    files = weight_files(config)
    if files is None:
        return name_of_weights(config), compression_record(config)
    return weights_digest(files)


def note_settings(config: VllmConfig) -> None:
    """Call it before any model is built, since some write the engine's context length into their configuration."""
    model = config.model_config
    settings = _without_inert_keys(model.hf_config.to_dict())
    as_json = json.dumps(settings, sort_keys=True, default=str)
    config.additional_config[_SETTINGS_KEY] = hashed([as_json, str(model.dtype)])


def settings_of(config: VllmConfig) -> str:
    """A hash of config.json, after --hf-overrides, and of the dtype."""
    return config.additional_config[_SETTINGS_KEY]


def weight_files(config: VllmConfig) -> list[str] | None:
    """None for weights that do not come from safetensors files on this node."""
    model = config.model_config
    loader = get_model_loader(config.load_config)
    if model.model_weights:  # vLLM sets this only for weights in an object store.
        return None
    if isinstance(loader, RunaiModelStreamerLoader):
        return loader._prepare_weights(model.model, model.revision)
    if isinstance(loader, DefaultModelLoader):
        _, files, are_safetensors, _ = loader._prepare_weights(
            model.model, subfolder=None, revision=model.revision, fall_back_to_pt=True, allow_patterns_overrides=None
        )
        return files if are_safetensors else None
    return None


def _without_inert_keys(settings: dict[Any, Any]) -> dict[str, Any]:
    """At every depth. Each key becomes a string, so that JSON can sort them."""
    kept = {}
    for key, value in settings.items():
        if key not in _INERT_KEYS:
            kept[str(key)] = _without_inert_keys(value) if isinstance(value, dict) else value
    return kept
