"""Compresses a checkpoint, with one shard or one layer in memory at a time.

All the checks come first. Then the output is written in this order:

1. Unless the rounding is plain, what rounding.py writes: above all, a file of experts for each layer.
2. The source's shards, with plain rounding for any experts that are still to be rounded.
3. The tokenizer and the source's other files, and the index.
4. config.json. Nothing loads without it, so an unfinished output cannot be served.
"""

import hashlib
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from quant_methods.kept_layer import layer_to_keep
from quant_methods.kernels.int4 import round_to_codes
from quant_methods.offline.calibration.data import DrawnDocuments, Sampling
from quant_methods.offline.calibration.file import IN_CHECKPOINT
from quant_methods.offline.checkpoint.architecture import model_type_of
from quant_methods.offline.checkpoint.completeness import require_whole
from quant_methods.offline.checkpoint.digest import weights_digest
from quant_methods.offline.checkpoint.shards import INDEX, Shards, read_start, shards_in
from quant_methods.offline.checkpoint.weights import FP8_SCALE_SUFFIX, CannotRunData, Weights
from quant_methods.offline.compression.output import Output
from quant_methods.offline.compression.scheme import (
    EXPERTS_FILE_PREFIX,
    MODEL_TYPES,
    PlannedTensor,
    Scheme,
    can_keep,
    experts_file,
    is_rounded,
    is_unstacked,
    output_name,
    planned_tensors,
    quantization_config,
    require_compressible,
    require_experts,
    stored_tensors,
)
from quant_methods.options import NAME

if TYPE_CHECKING:
    from quant_methods.offline.compression.rounding import Rounding

VERSION = 1  # This is the version of what config.json holds under "snug".


class Recipe(NamedTuple):
    """The arguments that decide the output."""

    group_size: int
    sampling: Sampling | None = None  # Without it, the rounding is plain.
    may_keep_a_layer: bool = True


# Takes the output's config.json and its tensors, and raises unless vLLM's model would load them.
LoadTrial = Callable[[dict[str, Any], dict[str, PlannedTensor]], None]


def compress(
    model: str,
    config: Mapping[str, Any],
    folder: Path,
    recipe: Recipe,
    revision: str | None = None,
    try_loading: LoadTrial | None = None,
) -> dict[str, Any]:
    """Writes the compressed checkpoint to `folder`, and returns what `snug compress --json` prints."""
    # The config and the data are checked before the weights, which may take hours to download.
    require_experts(config)
    sampling = recipe.sampling
    documents = DrawnDocuments(sampling) if sampling and sampling.path else None
    source = Shards(model, revision)
    weights = Weights(source, config)
    _check_source(weights, recipe.group_size, folder)
    if try_loading is not None and model_type_of(config) not in MODEL_TYPES:
        scheme = _choose_scheme(weights, recipe, errors={})
        try_loading(_with_quantization(weights, scheme), planned_tensors(weights, scheme))

    output = Output(folder)
    rounding, obstacle = _prepare_rounding(weights, recipe, output)
    job_id = _job_id(weights, recipe if rounding else recipe._replace(sampling=None), documents)
    rows: list[list[int]] = []
    errors: dict[int, float] = {}
    try:
        if rounding is not None and documents is not None:
            # A chat template may print today's date, so a resumed run takes the tokens of the run that began the job.
            saved_rows = output.saved_state(job_id)
            rows = json.loads(saved_rows) if saved_rows else documents.rows(model, revision)
            rounding.calibrator.check(rows)
        with output.running(job_id, state=json.dumps(rows).encode()):
            if rounding is not None and sampling is not None:
                rows = rows or rounding.own_rows(sampling.tokens, sampling.length)
                errors = rounding.run(rows, model)
            scheme = _choose_scheme(weights, recipe, errors)
            output_bytes = _write_checkpoint(weights, scheme, output)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"Cannot write {folder} ({error}); mend that, and run this again to resume.") from None
    return {
        "model": model,
        "output": str(folder),
        "group_size": recipe.group_size,
        "tokens": sum(len(row) for row in rows),
        "has_data": documents is not None,
        "plain_because": obstacle,
        "layer_errors": errors,
        "kept_layers": [] if scheme.kept_layer is None else [scheme.kept_layer],
        "source_bytes": _total_bytes(source.files),
        "output_bytes": output_bytes,
    }


def _prepare_rounding(weights: Weights, recipe: Recipe, output: Output) -> tuple["Rounding | None", str | None]:
    """None where the rounding is plain. If the user did not ask for that, the reason comes with it."""
    if recipe.sampling is None:
        return None, None
    from quant_methods.offline.compression.rounding import Rounding  # It imports transformers' models.

    # Without data, an engine fits its cache as well as this could, and a file would set it apart from its source.
    has_data = recipe.sampling.path is not None
    try:
        rounding = Rounding(weights, recipe.group_size, output, fits_the_cache=has_data)
    except CannotRunData as error:
        if has_data:
            raise
        print(f"The rounding will be plain, because {error.reason}.", file=sys.stderr)
        return None, error.reason
    return rounding, None


def _choose_scheme(weights: Weights, recipe: Recipe, errors: dict[int, float]) -> Scheme:
    config = weights.text_config
    num_layers = config.get("num_hidden_layers") or len(config.get("layers_block_type", ()))  # As Nemotron is saved.
    kept = layer_to_keep(errors, num_layers) if recipe.may_keep_a_layer else None
    return Scheme(recipe.group_size, kept if can_keep(weights, kept) else None)


def _write_checkpoint(weights: Weights, scheme: Scheme, output: Output) -> int:
    """Writes all that is still missing, and returns the bytes of the weights."""
    if scheme.kept_layer is not None:  # It may have been rounded, to be measured.
        (output.folder / experts_file(scheme.kept_layer)).unlink(missing_ok=True)
    _write_shards(weights, scheme, output)
    _copy_companions(weights.shards, output)
    output_bytes = _total_bytes(shards_in(output.folder))
    _write_json(output, INDEX, {"metadata": {"total_size": output_bytes}, "weight_map": _weight_map(output)})
    _write_config(_output_config(weights, scheme), output)
    return output_bytes


def _check_source(weights: Weights, group_size: int, output_folder: Path) -> None:
    source = weights.shards
    require_whole(weights)
    require_compressible(weights, group_size)
    if output_folder.resolve().is_relative_to(source.folder):
        raise ValueError(f"{output_folder} is within the source; give a folder outside it.")
    # These are copied last, which may be hours from now, so one that cannot be read must show now.
    for path in source.companions():
        read_start(source.folder / path)


def _with_quantization(weights: Weights, scheme: Scheme) -> dict[str, Any]:
    quantization = quantization_config(weights, scheme)
    config = dict(weights.config)
    config["quantization_config"] = quantization
    text_config = config.get("text_config") or {}
    if "quantization_config" in text_config:
        config["text_config"] = text_config | {"quantization_config": quantization}
    return config


def _output_config(weights: Weights, scheme: Scheme) -> dict[str, Any]:
    """The output's config.json, but for what `_write_config` adds at the end."""
    identity = weights.identity()
    record = {"version": VERSION, "source": identity.fingerprint, "source_digest": identity.digest}
    return _with_quantization(weights, scheme) | {NAME: record}


def _file_states(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _job_id(weights: Weights, recipe: Recipe, documents: DrawnDocuments | None) -> str:
    """A run resumes only with the same settings, and from files that nobody has touched."""
    source = weights.shards
    token_inputs: list[Any] = []
    if documents is not None:
        companions = [source.folder / path for path in source.companions()]  # The tokenizer is among them.
        token_inputs = [documents.digest(), _file_states(companions)]
    elif recipe.sampling is not None:
        token_inputs = [recipe.sampling.tokens, recipe.sampling.length]
    inputs = [weights.config, recipe.group_size, recipe.may_keep_a_layer, _file_states(source.files), token_inputs]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _weight_map(output: Output) -> dict[str, str]:
    """The name of the file of each tensor that has been written."""
    weight_map: dict[str, str] = {}
    for file in shards_in(output.folder):
        with safe_open(file, "pt") as shard:
            weight_map |= dict.fromkeys(shard.keys(), file.name)
    return weight_map


def _remaining_tensors(weights: Weights, scheme: Scheme, output: Output) -> dict[Path, list[str]]:
    """For each shard of the source, the tensors that go into its counterpart."""
    rounded_by_gptq = set()
    for name, file_name in _weight_map(output).items():
        if file_name.startswith(EXPERTS_FILE_PREFIX):
            module, _, _ = name.rpartition(".")
            rounded_by_gptq.add(module)

    names_by_shard = defaultdict(list)
    for name, info in weights.shards.tensors.items():
        if name in weights.expert_tensors:
            first_module = weights.expert_tensors[name][0]
            if first_module in rounded_by_gptq:
                continue
        elif is_rounded(weights, name.removesuffix(FP8_SCALE_SUFFIX), scheme.kept_layer):
            continue  # An expert's FP8 scales are used up in its rounding.
        names_by_shard[info.file].append(name)
    return names_by_shard


def _convert_shard(weights: Weights, scheme: Scheme, names: Collection[str], source: Path, target: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    with safe_open(source, "pt") as shard:
        for name in names:
            if is_rounded(weights, name, scheme.kept_layer):
                for module in weights.expert_tensors[name]:
                    tensors |= _round_plainly(weights, module, scheme.group_size)
            elif is_unstacked(weights, name):
                for module in weights.expert_tensors[name]:
                    tensors[f"{module}.weight"] = weights.expert_matrix(module).to("cpu", copy=True)
            else:
                tensors[output_name(name)] = shard.get_tensor(name)
        save_file(tensors, target, {"format": "pt"})


def _round_plainly(weights: Weights, module: str, group_size: int) -> dict[str, torch.Tensor]:
    codes, scales = round_to_codes(weights.expert_matrix(module), group_size)
    return stored_tensors(module, codes, scales)


def _write_shards(weights: Weights, scheme: Scheme, output: Output) -> None:
    """Writes all that GPTQ has not. Experts that no data reached, such as a drafter's, get the plain rounding."""
    names_by_shard = _remaining_tensors(weights, scheme, output)
    for number, (source, names) in enumerate(tqdm(names_by_shard.items(), "Writing", unit="shard"), start=1):
        file_name = f"model-{number:05}-of-{len(names_by_shard):05}.safetensors"
        output.write(file_name, partial(_convert_shard, weights, scheme, names, source))


def _copy_companions(source: Shards, output: Output) -> None:
    for path in source.companions():
        output.write(path, partial(shutil.copyfile, source.folder / path))
    # The source's calibration comes along too, unless this job has written one.
    if (source.folder / IN_CHECKPOINT).exists():
        output.write(IN_CHECKPOINT, partial(shutil.copyfile, source.folder / IN_CHECKPOINT))


def _write_config(output_config: dict[str, Any], output: Output) -> None:
    record = output_config[NAME] | {
        "digest": weights_digest(shards_in(output.folder)),
        "calibration": (output.folder / IN_CHECKPOINT).exists(),
    }
    _write_json(output, "config.json", output_config | {NAME: record})


def _write_json(output: Output, name: str, value: Any) -> None:
    output.write(name, lambda path: path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8"))


def _total_bytes(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
