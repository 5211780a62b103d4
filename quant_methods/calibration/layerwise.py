"""Runs all the samples through transformers' own model at once, with one layer's weights in memory at a time."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map
from tqdm import tqdm
from transformers import CONFIG_MAPPING, AutoModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from quant_methods.calibration.experts import StreamedExperts
from quant_methods.checkpoint.weights import Weights

_EMBEDDING = "embed_tokens.weight"
_SAME_AS = {"kimi_k2": "deepseek_v3"}


def _by_sequence(forward: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
    """Attention's memory grows with the square of the length, so it gets one sequence at a time."""

    def row(index: int, value: Any) -> Any:
        has_rows = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == count
        return value[index : index + 1] if has_rows else value

    calls = (tree_map(partial(row, index), (args, kwargs)) for index in range(count))
    results = [forward(*own_args, **own_kwargs) for own_args, own_kwargs in calls]
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *results)


def _on_meta(module: torch.nn.Module, name: str, weight: torch.Tensor) -> Any:
    return torch.nn.Parameter(weight.to("meta"), requires_grad=False)


def _without_weights(weights: Weights) -> Any:
    text = json.dumps(weights.config.get("text_config") or weights.config)
    # transformers writes infinity as {"__float__": "Infinity"}.
    given = json.loads(text, object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part)
    given.pop("quantization_config", None)
    kind = str(given.pop("model_type", None))
    if (kind := _SAME_AS.get(kind, kind)) not in CONFIG_MAPPING:
        raise ValueError(f"--data needs a model that transformers implements, and it has no {kind!r}; upgrade it.")
    # Without instructions for 16-bit products, torch takes many times longer over them than over float32's.
    is_native = weights.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = weights.dtype if is_native or weights.device.type == "cuda" else torch.float32
    with torch.nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        return AutoModel.from_config(CONFIG_MAPPING[kind](**given), dtype=dtype, trust_remote_code=False).eval()


class Layerwise:
    """`experts` makes the stand-in for a layer's routed experts."""

    def __init__(self, weights: Weights, experts: Callable[..., StreamedExperts] = StreamedExperts) -> None:
        self.weights, self.model = weights, _without_weights(weights)
        embeddings = [name for name in weights.shards.tensors if name.endswith(_EMBEDDING)]
        if not (embeddings and hasattr(self.model, "layers")):
            raise ValueError(f"--data needs a plain stack of decoder layers, which {type(self.model).__name__} lacks.")
        prefix = min(embeddings, key=len).removesuffix(_EMBEDDING)
        renamings = [rule for rule in get_model_conversion_mapping(self.model) if isinstance(rule, WeightRenaming)]
        self.names = {
            rename_source_key(name, renamings, [])[0].removeprefix(prefix).removesuffix("_packed"): name
            for name in weights.shards.tensors
            if name.startswith(prefix) and name not in weights.experts
        }
        for name, module in list(self.model.named_modules()):
            if name.endswith(".experts"):
                if not hasattr(module, "act_fn") or any("bias" in part for part in module.state_dict()):
                    raise ValueError(f"--data needs plain gated experts, and {type(module).__name__} has more to it.")
                layer = prefix + ".".join(name.split(".")[:2]) + "."
                self.model.set_submodule(name, experts(weights, layer, module.act_fn))
        if lost := self.model.state_dict().keys() - self.names.keys():
            raise ValueError(f"The checkpoint lacks {prefix}{min(lost)}, which transformers needs; download it again.")

    def _load(self, path: str, module: torch.nn.Module, _: Any) -> None:
        empty = module.state_dict()
        state = {name: self.weights.read(self.names[f"{path}.{name}"]).to(empty[name].dtype) for name in empty}
        module.load_state_dict(state, assign=True)
        module.to(self.weights.device)

    @torch.no_grad()
    def run(self, rows: torch.Tensor, positions: torch.Tensor) -> None:
        """Both are [sequences, length]."""
        parts = dict(self.model.named_children())
        layers = {f"layers.{index}": layer for index, layer in enumerate(parts.pop("layers"))}
        with tqdm(desc="Calibrating", total=len(layers), unit="layer") as progress:

            def release(module: torch.nn.Module, *_: Any) -> None:
                module.to("meta")
                progress.update(module in layers.values())

            for path, module in (parts | layers).items():
                module.register_forward_pre_hook(partial(self._load, path))
                if module.state_dict():
                    module.register_forward_hook(release)
                if getattr(module, "self_attn", None) is not None:
                    module.self_attn.forward = partial(_by_sequence, module.self_attn.forward, len(rows))
            rows, positions = rows.to(self.weights.device), positions.to(self.weights.device)
            # Without a mask, transformers would take a jump in the positions for the start of another sequence.
            self.model(rows, attention_mask=torch.ones_like(rows), position_ids=positions, use_cache=False)
