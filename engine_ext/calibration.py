"""The `calibration` option: which file an engine takes, and whether it is this model's."""

from pathlib import Path

from vllm.config import VllmConfig

from quant_methods.calibration.file import IN_CHECKPOINT, Calibration, read_calibration
from quant_methods.checkpoint.fingerprint import fingerprint
from quant_methods.formats import FP8_CACHES
from quant_methods.options import CALIBRATION_OFF, NAME, read_options

# In `additional_config`, which is in the key of torch.compile's cache and reaches every rank.
_DIGEST = f"{NAME}_calibration"


def _find(config: VllmConfig) -> Path | None:
    from vllm.transformers_utils.repo_utils import file_or_path_exists, hf_api

    model, choice = config.model_config, read_options(config.additional_config).calibration
    if choice != "auto":
        return Path(choice).expanduser()
    if Path(model.model).exists():
        return path if (path := Path(model.model) / IN_CHECKPOINT).exists() else None
    # The hub is asked only about what `snug compress` wrote, so that no other start waits for it.
    if hasattr(model.hf_config, NAME) and file_or_path_exists(model.model, IN_CHECKPOINT, model.revision):
        return Path(hf_api().hf_hub_download(model.model, IN_CHECKPOINT, revision=model.revision))
    return None


def choose_calibration(config: VllmConfig, has_flag: bool) -> None:
    options, cache = read_options(config.additional_config), config.cache_config.cache_dtype
    obstacles = {
        "only the guard is on; add --quantization snug": not has_flag,
        # Whatever its own cache, a pool needs the basis of the pages that it exchanges.
        f"it is for an FP8 e4m3 cache, and this one is {cache}; remove it, or --kv-cache-dtype": (
            cache not in FP8_CACHES and options.role == "both"
        ),
    }
    obstacle = next((text for text, present in obstacles.items() if present), None)
    if obstacle and options.calibration not in ("auto", "off"):
        raise ValueError(f'The snug option "calibration" cannot apply: {obstacle}.')
    if not obstacle and options.calibration != "off" and (path := _find(config)):
        config.additional_config[_DIGEST] = read_calibration(path).digest()


def digest_of(config: VllmConfig) -> str:
    """Empty without a calibration."""
    return config.additional_config.get(_DIGEST, "")


def source_fingerprint(config: VllmConfig) -> str | None:
    """None for weights that do not come from safetensors files."""
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    model, loader = config.model_config, get_model_loader(config.load_config)
    if compressed := getattr(model.hf_config, NAME, None):
        return compressed["source"]
    if not isinstance(loader, DefaultModelLoader):
        return None
    _, files, are_safetensors, _ = loader._prepare_weights(model.model, None, model.revision, True, None)
    return fingerprint(files) if are_safetensors else None


def own_calibration(config: VllmConfig) -> Calibration | None:
    """For a rank, before it loads any weight."""
    if not digest_of(config):
        return None
    path = _find(config)
    if path is None or (calibration := read_calibration(path)).digest() != digest_of(config):
        raise ValueError(f"The calibration {path or IN_CHECKPOINT} differs on this node; give every node one file.")
    if (found := source_fingerprint(config)) is None:
        raise ValueError(
            "snug can match a calibration only to safetensors files that vLLM's own loader reads; "
            f"remove --load-format, or pass {CALIBRATION_OFF}."
        )
    if found != calibration.fingerprint:
        raise ValueError(
            f"The calibration {path} was made for another model, {calibration.model!r} (fingerprint "
            f"{calibration.fingerprint[:8]}), than {config.model_config.model!r} ({found[:8]}); run snug calibrate."
        )
    return calibration
