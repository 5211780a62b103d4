"""Compresses a checkpoint, with one shard or one layer in memory at a time."""

import hashlib
import json
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from quant_methods.kernels.int4 import round_to_codes
from quant_methods.offline.calibration.data import CACHE_TOKENS, Drawn, Sampling
from quant_methods.offline.calibration.file import IN_CHECKPOINT
from quant_methods.offline.checkpoint.completeness import require_whole
from quant_methods.offline.checkpoint.digest import weights_digest
from quant_methods.offline.checkpoint.shards import INDEX, Shards, read_start, shards_in
from quant_methods.offline.checkpoint.weights import FP8_SCALE, Weights
from quant_methods.offline.compression.output import Output
from quant_methods.offline.compression.scheme import (
    is_rounded,
    quantization_config,
    refuse_other_models,
    refuse_unsupported,
    stored,
)
from quant_methods.options import NAME

VERSION = 1  # Of what config.json holds under "snug".


def _convert_shard(weights: Weights, group_size: int, names: Collection[str], file: Path, target: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    with safe_open(file, "pt") as shard:
        for name in names:
            if is_rounded(weights, name):
                for module in weights.experts[name]:
                    tensors |= stored(module, *round_to_codes(weights.expert_matrix(module), group_size))
            else:
                tensors[name.replace(f".weight{FP8_SCALE}", ".weight_scale")] = shard.get_tensor(name)
        save_file(tensors, target, {"format": "pt"})


def _places(output: Output) -> dict[str, str]:
    places: dict[str, str] = {}
    for file in shards_in(output.folder):
        with safe_open(file, "pt") as shard:
            places |= dict.fromkeys(shard.keys(), file.name)
    return places


def _write_shards(weights: Weights, group_size: int, output: Output) -> None:
    """Whatever is not yet written. Experts that no data reached, such as a drafter's, get the plain rounding."""
    early = {name.rpartition(".")[0] for name, file in _places(output).items() if file.startswith("experts-")}
    shards: dict[Path, list[str]] = {}
    for name, entry in weights.shards.tensors.items():
        modules = weights.experts.get(name.removesuffix(FP8_SCALE))
        if modules is None or (name in weights.experts and modules[0] not in early):
            shards.setdefault(entry.file, []).append(name)
    for number, (file, names) in enumerate(tqdm(shards.items(), "Writing", unit="shard"), 1):
        convert = partial(_convert_shard, weights, group_size, names, file)
        output.write(f"model-{number:05}-of-{len(shards):05}.safetensors", convert)


def _write_json(output: Output, name: str, value: Any) -> None:
    output.write(name, lambda path: path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8"))


def _finish(source: Shards, config: dict[str, Any], output: Output) -> int:
    for path in source.companions():
        output.write(path, partial(shutil.copyfile, source.folder / path))
    if (source.folder / IN_CHECKPOINT).exists():
        output.write(IN_CHECKPOINT, partial(shutil.copyfile, source.folder / IN_CHECKPOINT))
    size = sum(file.stat().st_size for file in shards_in(output.folder))
    _write_json(output, INDEX, {"metadata": {"total_size": size}, "weight_map": _places(output)})
    record = config[NAME] | {
        "digest": weights_digest(shards_in(output.folder)),
        "calibration": (output.folder / IN_CHECKPOINT).exists(),
    }
    _write_json(output, "config.json", config | {NAME: record})  # Last, because nothing loads without it.
    return size


def _output_config(weights: Weights, group_size: int) -> dict[str, Any]:
    source = weights.identity()
    record = {"version": VERSION, "source": source.fingerprint, "source_digest": source.digest}
    described = quantization_config(weights, group_size)
    config = {**weights.config, "quantization_config": described, NAME: record}
    if "quantization_config" in (config.get("text_config") or ()):
        config["text_config"] = config["text_config"] | {"quantization_config": described}
    return config


def _states(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _job(source: Shards, config: dict[str, Any], drawn: Drawn | None) -> str:
    """A run is resumed only from files that nobody has touched. The tokenizer's count if there is data."""
    data = [drawn.digest(), _states([source.folder / path for path in source.companions()])] if drawn else []
    return hashlib.sha256(json.dumps([config, _states(source.files), data]).encode()).hexdigest()


def compress(
    model: str,
    config: Mapping[str, Any],
    folder: Path,
    group_size: int,
    sampling: Sampling | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    refuse_other_models(config)
    drawn = Drawn(sampling) if sampling else None  # Before the weights, which may take hours to download.
    source, output = Shards(model, revision), Output(folder)
    weights = Weights(source, config)
    require_whole(weights)
    refuse_unsupported(weights, group_size)
    if folder.resolve().is_relative_to(source.folder):
        raise ValueError(f"{folder} is within the source; give a folder outside it.")
    for path in source.companions():
        read_start(source.folder / path)  # They are copied last, which may be hours from now.
    config = _output_config(weights, group_size)
    job = _job(source, config, drawn)
    rows: list[list[int]] = []
    try:
        if drawn:
            from quant_methods.offline.calibration.job import Calibrator
            from quant_methods.offline.compression.experts import experts_for

            # A chat template may print today's date, so a resumed run takes the tokens of the run that began the job.
            notes = output.notes_of(job)
            rows = json.loads(notes) if notes else drawn.rows(model, revision)
            calibrator = Calibrator(weights, rows, CACHE_TOKENS, partial(experts_for, output, group_size))
        with output.taken(job, json.dumps(rows).encode()):
            if rows and not (folder / IN_CHECKPOINT).exists():
                output.write(IN_CHECKPOINT, calibrator.run(model).write)
            _write_shards(weights, group_size, output)
            size = _finish(source, config, output)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"Cannot write {folder} ({error}); mend that, and run this again to resume.") from None
    sizes = {"source_bytes": sum(file.stat().st_size for file in source.files), "output_bytes": size}
    return {"model": model, "output": str(folder), "group_size": group_size, "tokens": sum(map(len, rows)), **sizes}
