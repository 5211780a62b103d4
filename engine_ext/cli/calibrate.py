"""Writes a file that makes the FP8 cache more accurate, for the option "calibration"."""

import argparse
import json
import math
import shlex
from pathlib import Path
from typing import Any

from engine_ext.cli.configs import read_config
from engine_ext.cli.files import require_writable, write_whole
from engine_ext.cli.sampling import add_sampling_arguments, sampling_of
from quant_methods.offline.calibration.data import CACHE_TOKENS, DrawnDocuments
from quant_methods.options import NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="a new file, such as calibration.safetensors")
    add_sampling_arguments(parser, default_tokens=CACHE_TOKENS)


def _check_output(output: Path) -> None:
    if output.exists():
        raise ValueError(f"{output} exists; remove it, or give another --output.")
    if output.suffix == ".safetensors" and output.with_name("config.json").exists():
        raise ValueError(f"vLLM would take {output} for weights; put it in {output.parent / 'snug'}, or elsewhere.")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from quant_methods.offline.calibration.job import Calibrator
    from quant_methods.offline.calibration.seeded import seeded_rows
    from quant_methods.offline.checkpoint.completeness import require_whole
    from quant_methods.offline.checkpoint.shards import Shards
    from quant_methods.offline.checkpoint.weights import Weights

    model = arguments.model
    output = arguments.output
    sampling = sampling_of(arguments)
    _check_output(output)
    config = read_config(model, arguments.revision)
    if (config.get("text_config") or config).get("compress_ratios"):
        raise ValueError("This model's compressed cache has a scale for each entry, so it needs no calibration.")
    # The data is checked before the weights, which may take hours to download.
    documents = DrawnDocuments(sampling) if sampling.path else None
    weights = Weights(Shards(model, arguments.revision), config)
    require_whole(weights)
    calibrator = Calibrator(weights, sampling.tokens)
    if documents is None:
        num_rows = math.ceil(sampling.tokens / sampling.length)
        rows = seeded_rows(num_rows, sampling.length, calibrator.vocab_size, weights.text_config.get("bos_token_id"))
    else:
        rows = documents.rows(model, arguments.revision)
    calibrator.check(rows)
    require_writable(output, "--output")
    calibration = calibrator.run(rows, model)
    write_whole(output, "--output", calibration.to_bytes())
    return {
        "model": model,
        "output": str(output),
        "digest": calibration.digest(),
        "tokens": sum(len(row) for row in rows),
        "layers": len(calibration.layers),
        "output_bytes": output.stat().st_size,
    }


def render(result: dict[str, Any]) -> str:
    options = json.dumps({NAME: {"calibration": result["output"]}}, ensure_ascii=False)
    return (
        f"Wrote {result['output']}: {result['layers']} layers, from {result['tokens']:,} tokens. To use it, pass\n"
        f"  --quantization snug --additional-config {shlex.quote(options)}"
    )
