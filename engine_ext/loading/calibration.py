"""The `calibration` option: which file an engine takes, and whether it is this model's.

The front end chooses the file and records its digest. Each rank then finds the file again on its own node.
"""

import tempfile
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict, hf_api
from vllm.transformers_utils.runai_utils import is_runai_obj_uri, runai_pull_files

from engine_ext.cache_format.choice import is_default_format
from engine_ext.extend.requested import has_flag
from engine_ext.loading.identity import compression_record, source_of_weights
from quant_methods.formats import FITTED_CACHES
from quant_methods.offline.calibration.file import IN_CHECKPOINT, Calibration, read_calibration
from quant_methods.offline.checkpoint.shards import INDEX
from quant_methods.options import CALIBRATION_OFF, NAME, Options

logger = init_logger("vllm.snug")

# The digest goes in `additional_config`, which reaches every rank and is in the key of torch.compile's cache.
_DIGEST_KEY = f"{NAME}_calibration"


def choose_calibration(config: VllmConfig, options: Options) -> None:
    """Records the digest of the engine's calibration, if it has one. The cache's format must be chosen."""
    if options.calibration == "off":
        return
    obstacle = _obstacle_to_calibration(config, options)
    if obstacle is None:
        path = _find_file(config, options)
        if path is not None:
            config.additional_config[_DIGEST_KEY] = read_calibration(path).digest()
    elif options.calibration != "auto":
        raise ValueError(f'The snug option "calibration" cannot apply: {obstacle}.')


def digest_of(config: VllmConfig) -> str:
    """The digest of the engine's calibration. Empty if it has none."""
    return config.additional_config.get(_DIGEST_KEY, "")


def own_calibration(config: VllmConfig, options: Options) -> Calibration | None:
    """Reads the engine's calibration on a rank, before any weight loads. None if the engine has none."""
    digest = digest_of(config)
    if not digest:
        return None
    path = _find_file(config, options)
    calibration = None if path is None else read_calibration(path)
    if calibration is None or calibration.digest() != digest:
        raise ValueError(f"The calibration {path or IN_CHECKPOINT} differs on this node; give every node one file.")
    _require_same_model(config, calibration, str(path))
    return calibration


def _obstacle_to_calibration(config: VllmConfig, options: Options) -> str | None:
    if not has_flag(config):
        return "only the guard is on; use --quantization snug"
    cache_dtype = config.cache_config.cache_dtype
    if cache_dtype in FITTED_CACHES:
        return None
    if options.role != "both":  # Whatever its own cache, a pool needs the basis of the blocks that it exchanges.
        return None
    # The default format varies with the GPU, so a file that the user has named is accepted with any default.
    if is_default_format(config) and options.calibration != "auto":
        return None
    return f"it is for an FP8 e4m3 or a 4-bit cache, and this one is {cache_dtype}; remove it, or --kv-cache-dtype"


def _require_same_model(config: VllmConfig, calibration: Calibration, path: str) -> None:
    weights = source_of_weights(config)
    if weights is None:
        raise ValueError(
            "snug can match a calibration only to safetensors files that vLLM's own loader reads; "
            f"remove --load-format, or pass {CALIBRATION_OFF}."
        )
    if not weights.matches(calibration.weights):
        raise ValueError(
            f"The calibration {path} was made for another model, {calibration.model!r} (weights "
            f"{calibration.weights}), than {config.model_config.model!r} ({weights}); run snug calibrate."
        )
    if not calibration.weights.digest:
        logger.warning_once(
            "The calibration %s knows its model only by a sample of the tensors, as those from snug 0.1 do. If you "
            "have fine-tuned the model since, make it again.",
            path,
        )


def _find_file(config: VllmConfig, options: Options) -> Path | None:
    """The file that the option names, or else the checkpoint's own, if it has one."""
    if options.calibration != "auto":
        return Path(options.calibration).expanduser()
    model = config.model_config
    path = _checkpoints_file(model)
    if path is None and _was_compressed_with_calibration(config):
        raise ValueError(
            f"{model.model_weights or model.model} was compressed with a calibration, but lacks {IN_CHECKPOINT}; "
            f'copy that file too, name it in the snug option "calibration", or pass {CALIBRATION_OFF}.'
        )
    return path


def _checkpoints_file(model: ModelConfig) -> Path | None:
    """A checkpoint is in an object store, in a local folder, or on the Hugging Face Hub."""
    if is_runai_obj_uri(model.model_weights):
        return _pull_from_object_store(model)
    if not file_or_path_exists(model.model, IN_CHECKPOINT, model.revision):
        return None
    if Path(model.model).exists():
        return Path(model.model) / IN_CHECKPOINT
    return Path(hf_api().hf_hub_download(model.model, IN_CHECKPOINT, revision=model.revision))


def _pull_from_object_store(model: ModelConfig) -> Path | None:
    """vLLM mirrors a checkpoint's small files in the folder `model.model`, but none that ends in .safetensors."""
    mirrored = Path(model.model) / IN_CHECKPOINT
    mirrored.parent.mkdir(parents=True, exist_ok=True)
    # A node's ranks pull at the same time, so each pulls into a folder of its own and then moves the file.
    with tempfile.TemporaryDirectory(dir=mirrored.parent) as scratch:
        runai_pull_files(model.model_weights.rstrip("/") + "/", scratch, [f"*/{IN_CHECKPOINT}"], None)
        pulled = Path(scratch) / IN_CHECKPOINT
        if not pulled.exists():
            mirrored.unlink(missing_ok=True)  # An earlier start may have left one.
            return None
        pulled.replace(mirrored)
    return mirrored


def _was_compressed_with_calibration(config: VllmConfig) -> bool:
    record = compression_record(config)
    if record is None:
        return False
    if "calibration" in record:
        return record["calibration"]
    # snug 0.1 did not record this. It wrote a calibration with --data, and only then a file for each layer's experts.
    model = config.model_config
    index = get_hf_file_to_dict(INDEX, model.model, model.revision) or {}
    return any(file.startswith("experts-") for file in index.get("weight_map", {}).values())
