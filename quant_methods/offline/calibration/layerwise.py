"""Runs all the samples through transformers' own model at once, with one layer's weights in memory at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map
from tqdm import tqdm
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from quant_methods.offline.calibration.experts import StreamedExperts
from quant_methods.offline.checkpoint.architecture import blaming_the_config, is_implemented, transformers_config
from quant_methods.offline.checkpoint.weights import Weights

_EMBEDDING = "embed_tokens.weight"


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


def _unsupported(weights: Weights, cause: str) -> ValueError:
    return ValueError(
        f"snug cannot run data through a {weights.text_config.get('model_type')} model: {cause}. "
        "Use the model without a calibration."
    )


def _without_weights(weights: Weights) -> Any:
    if not is_implemented(weights.text_config):
        raise _unsupported(weights, f"transformers {transformers.__version__} does not implement it")
    # Without instructions for 16-bit products, torch takes many times longer over them than over float32's.
    is_native = weights.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = weights.dtype if is_native or weights.device.type == "cuda" else torch.float32
    with blaming_the_config(), torch.nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        config = transformers_config(weights.text_config)
        return transformers.AutoModel.from_config(config, dtype=dtype, trust_remote_code=False).eval()


def _is_plain_gated(experts: Any) -> bool:
    """transformers gives each class of experts a gate, which the class replaces if it does more, such as clamping."""
    has_own_gate = "_apply_gate" in vars(type(experts)) and experts._apply_gate.__module__ == type(experts).__module__
    parts = experts.state_dict().keys()
    return hasattr(experts, "act_fn") and parts == {"gate_up_proj", "down_proj"} and not has_own_gate


class Layerwise:
    """`experts` makes the stand-in for a layer's routed experts."""

    def __init__(self, weights: Weights, experts: Callable[..., StreamedExperts] = StreamedExperts) -> None:
        self.weights, self.model = weights, _without_weights(weights)
        embeddings = [name for name in weights.shards.tensors if name.endswith(_EMBEDDING)]
        if not (embeddings and hasattr(self.model, "layers")):
            raise _unsupported(weights, f"it is not laid out as {_EMBEDDING} and a stack of layers")
        prefix = min(embeddings, key=len).removesuffix(_EMBEDDING)
        renamings = [rule for rule in get_model_conversion_mapping(self.model) if isinstance(rule, WeightRenaming)]
        self.names = {
            rename_source_key(name, renamings, [])[0].removeprefix(prefix).removesuffix("_packed"): name
            for name in weights.shards.tensors
            if name.startswith(prefix) and name not in weights.experts
        }
        for name, module in list(self.model.named_modules()):
            if name.endswith(".experts"):
                if not _is_plain_gated(module):
                    raise _unsupported(weights, "its experts are not plain gated ones")
                layer = prefix + ".".join(name.split(".")[:2]) + "."
                self.model.set_submodule(name, experts(weights, layer, module.act_fn))
        if lost := self.model.state_dict().keys() - self.names.keys():
            # A tensor that is really missing has been refused by `require_whole`.
            raise _unsupported(weights, f"transformers needs {prefix}{min(lost)}, which is not stored in that form")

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
