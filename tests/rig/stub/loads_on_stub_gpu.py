"""Loads each checkpoint of a folder into vLLM's own model, on the meta device. Needs the stub driver."""

import json
import re
import sys
import tempfile
import traceback
from pathlib import Path

import triton.backends

# Or vLLM puts a placeholder in Triton's place, which its Mamba layers cannot import.
triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)

from safetensors.torch import load_file  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

from engine_ext.loading.receipts import load_with_receipts, missing_shards  # noqa: E402

from rig.stub.on_stub_gpu import _answer_for_the_driver, _build  # noqa: E402

_OPTIONAL = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


def not_loaded(checkpoint, quantization, scratch):
    """The parameters that got no tensor: by the model's own report, or under the flag by snug's check."""
    arguments = {"skip_tokenizer_init": True, "language_model_only": True, "enforce_eager": True, "max_model_len": 256}
    config = EngineArgs(str(checkpoint), quantization=quantization, **arguments).create_engine_config()
    model = _build(config, scratch)
    tensors = (item for shard in checkpoint.glob("*.safetensors") for item in load_file(shard).items())
    with set_current_vllm_config(config):
        if quantization:
            _, receipts = load_with_receipts(model, lambda: model.load_weights(tensors), is_drafter=False)
            return [*(part for receipt in receipts for part in receipt.missing()), *missing_shards(model)]
        loaded = model.load_weights(tensors)
    aliases = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(aliases[name]) for name in loaded if name in aliases}
    assert any(re.search(r"w13_(weight_packed|qweight|weight_scale)$", name) for name in aliases)
    return [name for name, value in model.named_parameters() if id(value) not in filled and not _OPTIONAL.search(name)]


def outcome(*arguments):
    try:
        return not_loaded(*arguments)
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    _answer_for_the_driver()
    registry._run_in_subprocess = lambda function: function()  # Saves importing vLLM again for each architecture.
    folder, found = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = {
            checkpoint.name: [outcome(checkpoint, quantization, scratch) for quantization in (None, "snug")]
            for checkpoint in sorted(folder.iterdir())
        }
    found.write_text(json.dumps(outcomes))
