"""Whether vLLM's model would load a checkpoint that is still to be written. Its tensors are on the meta device."""

import json
import tempfile
from pathlib import Path
from typing import Any

from engine_ext.cli.engines import in_own_process
from engine_ext.cli.plan.gpus import GPUS
from quant_methods.offline.errors import one_line

_Tensors = dict[str, tuple[list[int], str]]  # By name, a shape and safetensors' name for a dtype.


def try_loading(config: dict[str, Any], tensors: _Tensors) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        failure = in_own_process(f"{__name__}:_failure_to_load", folder, tensors)
    if failure:
        raise ValueError(
            f"vLLM would not load this {config.get('model_type')} model with INT4 experts: {failure}; serve it with "
            "--quantization snug, which rounds it as it loads."
        )


def _failure_to_load(folder: str, tensors: _Tensors) -> str | None:
    from engine_ext.cli.plan.stand_in import as_rank, become

    become(GPUS["h100"])
    import torch
    from safetensors.torch import _getdtype
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model

    from engine_ext.cli.plan.weights import expert_layers, int4_group_size
    from engine_ext.loading.receipts import load_with_receipts, missing_tensors

    named = (
        (name, torch.empty(shape, dtype=_getdtype(dtype), device="meta")) for name, (shape, dtype) in tensors.items()
    )
    try:
        config = EngineArgs(folder, skip_tokenizer_init=True, language_model_only=True).create_engine_config()
        with as_rank(config, 0):
            model = initialize_model(config)
            if not any(map(int4_group_size, expert_layers(model))):
                return "its model would not take the experts for INT4"
            load = load_with_receipts(model, lambda: model.load_weights(named), is_drafter=False)
    except Exception as error:  # A model's code raises what it likes.
        return f"{type(error).__name__}: {one_line(error)}"
    missing = missing_tensors(model, load.receipts)
    return f"nothing would fill {missing[0]}" if missing else None
