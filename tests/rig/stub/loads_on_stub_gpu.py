"""Loads each checkpoint in a folder into vLLM's own model, on the meta device. Needs the stub driver.

    python -m rig.stub.loads_on_stub_gpu FOLDER FOUND.json [--flag-only]

For each checkpoint it writes what is missing in stock vLLM, unless --flag-only is given, and then under the flag.
"""

import argparse
import json
import re
import traceback
from pathlib import Path

import triton.backends

# Otherwise vLLM puts a placeholder in Triton's place, which its Mamba layers cannot import.
triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)

from safetensors.torch import load_file  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402

from engine_ext.cli.plan.stand_in import as_rank  # noqa: E402
from engine_ext.loading.receipts import load_with_receipts, missing_tensors  # noqa: E402

from rig.stub.meta_models import build_model, prepare_process  # noqa: E402

_ARGUMENTS = {"skip_tokenizer_init": True, "language_model_only": True, "enforce_eager": True, "max_model_len": 256}
_CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
_QUANTIZED_EXPERTS = re.compile(r"w13_(weight_packed|qweight|weight_scale)$")


def tensors_of(checkpoint):
    for shard in checkpoint.glob("*.safetensors"):
        yield from load_file(shard).items()


def missing_by_snugs_check(model, checkpoint):
    load = load_with_receipts(model, lambda: model.load_weights(tensors_of(checkpoint)), is_drafter=False)
    return missing_tensors(model, load.receipts)


def missing_by_models_report(model, checkpoint):
    reported_names = model.load_weights(tensors_of(checkpoint))
    parameters = dict(model.named_parameters(remove_duplicate=False))  # A tied parameter has several names.
    assert any(_QUANTIZED_EXPERTS.search(name) for name in parameters)
    filled = {id(parameters[name]) for name in reported_names if name in parameters}
    unfilled = [name for name, parameter in model.named_parameters() if id(parameter) not in filled]
    return [name for name in unfilled if not _CACHE_SCALE.search(name)]


def outcome(checkpoint, quantization):
    """The parameters that got no tensor, or the traceback of an error."""
    find_missing = missing_by_snugs_check if quantization else missing_by_models_report
    try:
        config = EngineArgs(str(checkpoint), quantization=quantization, **_ARGUMENTS).create_engine_config()
        model = build_model(config)
        with as_rank(config, 0):  # Some loaders ask for their rank.
            return find_missing(model, checkpoint)
    except Exception:
        return traceback.format_exc()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("found_file", type=Path)
    parser.add_argument("--flag-only", action="store_true")
    arguments = parser.parse_args()
    quantizations = ["snug"] if arguments.flag_only else [None, "snug"]

    prepare_process()
    outcomes = {}
    for checkpoint in sorted(arguments.folder.iterdir()):
        outcomes[checkpoint.name] = [outcome(checkpoint, quantization) for quantization in quantizations]
    arguments.found_file.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
