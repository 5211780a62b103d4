"""The `calibration` option: which file an engine takes, and whether it is this model's."""

import tempfile
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict, hf_api
from vllm.transformers_utils.runai_utils import is_runai_obj_uri, runai_pull_files

from engine_ext.extend.cache_format import is_default_format
from engine_ext.hashing.identity import record_of, source_of_weights
from quant_methods.formats import FP8_CACHES
from quant_methods.offline.calibration.file import IN_CHECKPOINT, Calibration, read_calibration
from quant_methods.offline.checkpoint.shards import INDEX
from quant_methods.options import CALIBRATION_OFF, NAME, read_options

logger = init_logger(f"vllm.{NAME}")

# In `additional_config`, which is in the key of torch.compile's cache and reaches every rank.
_DIGEST = f"{NAME}_calibration"


def _pull(model: ModelConfig) -> Path:
    """vLLM mirrors a checkpoint's small files from an object store, but none that ends in .safetensors."""
    mirror = Path(model.model) / IN_CHECKPOINT
    mirror.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=mirror.parent) as scratch:  # A node's ranks pull at the same time.
        runai_pull_files(model.model_weights.rstrip("/") + "/", scratch, [f"*/{IN_CHECKPOINT}"], None)
        pulled = Path(scratch) / IN_CHECKPOINT
        if pulled.exists():
            pulled.replace(mirror)
        else:
            mirror.unlink(missing_ok=True)
    return mirror


def _in_checkpoint(model: ModelConfig) -> Path | None:
    if is_runai_obj_uri(model.model_weights):
        path = _pull(model)
        return path if path.exists() else None
    if not file_or_path_exists(model.model, IN_CHECKPOINT, model.revision):
        return None
    if Path(model.model).exists():
        return Path(model.model) / IN_CHECKPOINT
    return Path(hf_api().hf_hub_download(model.model, IN_CHECKPOINT, revision=model.revision))


def _was_written_with_one(config: VllmConfig) -> bool:
    record = record_of(config)
    if record is None:
        return False
    if "calibration" in record:
        return record["calibration"]
    # snug 0.1 did not record it. It wrote a calibration with --data, and only then a file for each layer's experts.
    index = get_hf_file_to_dict(INDEX, config.model_config.model, config.model_config.revision) or {}
    return any(file.startswith("experts-") for file in index.get("weight_map", {}).values())


def _find(config: VllmConfig) -> Path | None:
    choice = read_options(config.additional_config).calibration
    if choice != "auto":
        return Path(choice).expanduser()
    path = _in_checkpoint(config.model_config)
    if path is None and _was_written_with_one(config):
        raise ValueError(
            f"{config.model_config.model_weights or config.model_config.model} was compressed with a calibration, but "
            f'lacks {IN_CHECKPOINT}; copy that file too, name it in the snug option "calibration", or pass '
            f"{CALIBRATION_OFF}."
        )
    return path


def choose_calibration(config: VllmConfig, has_flag: bool) -> None:
    options, cache = read_options(config.additional_config), config.cache_config.cache_dtype
    # The flag's own default refuses nothing. It needs no calibration unless it is e4m3, and so looks for none.
    is_named_under_default = is_default_format(config) and options.calibration != "auto"
    obstacles = {
        "only the guard is on; use --quantization snug": not has_flag,
        # Whatever its own cache, a pool needs the basis of the blocks that it exchanges.
        f"it is for an FP8 e4m3 cache, and this one is {cache}; remove it, or --kv-cache-dtype": (
            cache not in FP8_CACHES and options.role == "both" and not is_named_under_default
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


def own_calibration(config: VllmConfig) -> Calibration | None:
    """For a rank, before it loads any weight."""
    if not digest_of(config):
        return None
    path = _find(config)
    if path is None or (calibration := read_calibration(path)).digest() != digest_of(config):
        raise ValueError(f"The calibration {path or IN_CHECKPOINT} differs on this node; give every node one file.")
    if (found := source_of_weights(config)) is None:
        raise ValueError(
            "snug can match a calibration only to safetensors files that vLLM's own loader reads; "
            f"remove --load-format, or pass {CALIBRATION_OFF}."
        )
    if not found.matches(calibration.weights):
        raise ValueError(
            f"The calibration {path} was made for another model, {calibration.model!r} (weights "
            f"{calibration.weights}), than {config.model_config.model!r} ({found}); run snug calibrate."
        )
    if not calibration.weights.digest:
        logger.warning_once(
            "The calibration %s is from snug 0.1, and knows its model only by a sample of the tensors. If you have "
            "fine-tuned the model since, make it again.",
            str(path),
        )
    return calibration
