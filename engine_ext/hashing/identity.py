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

_SETTINGS = f"{NAME}_settings"  # In `additional_config`, which reaches every rank.

# Keys of config.json that say how the model was saved, trained or sampled, and change nothing that it computes.
_INERT = {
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
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()[:32]


def record_of(config: VllmConfig) -> dict[str, Any] | None:
    """What `snug compress` wrote into config.json."""
    return vars(config.model_config.hf_config).get(NAME)


def weight_files(config: VllmConfig) -> list[str] | None:
    """None for weights that do not come from safetensors files on this node."""
    model = config.model_config
    loader = get_model_loader(config.load_config)
    if model.model_weights:  # They are in an object store.
        return None
    if isinstance(loader, RunaiModelStreamerLoader):
        return loader._prepare_weights(model.model, model.revision)
    if isinstance(loader, DefaultModelLoader):
        _, files, are_safetensors, _ = loader._prepare_weights(model.model, None, model.revision, True, None)
        return files if are_safetensors else None
    return None


def source_of_weights(config: VllmConfig) -> Identity | None:
    """That of the weights, or of those that they were compressed from. None if neither is known."""
    files = weight_files(config)
    record = record_of(config)
    if files is not None:
        return source_identity(files, record)
    return recorded_source(record) if record else None


def name_of_weights(config: VllmConfig) -> tuple[str, str | None]:
    """For those that snug cannot read. vLLM's own handshake goes by the same."""
    model = config.model_config
    return model.model_weights or model.model, model.revision


def own_weights(config: VllmConfig) -> Any:
    """Unlike their source, this tells two compressions of one model apart."""
    files = weight_files(config)
    return weights_digest(files) if files is not None else (name_of_weights(config), record_of(config))


def _without_inert(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(key): _without_inert(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _INERT
    }


def note_settings(config: VllmConfig) -> None:
    """Before any model is built: some write the engine's context length into their configuration."""
    model = config.model_config
    settings = json.dumps(_without_inert(model.hf_config.to_dict()), sort_keys=True, default=str)
    config.additional_config[_SETTINGS] = hashed([settings, str(model.dtype)])


def settings_of(config: VllmConfig) -> str:
    """A hash of config.json, after --hf-overrides, and of the dtype. Only an engine with a KV connector has one."""
    return config.additional_config[_SETTINGS]
