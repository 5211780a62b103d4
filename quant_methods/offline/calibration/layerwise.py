"""Runs all the samples through transformers' own model at once, with one layer's weights in memory at a time.

The model is built on the meta device. A hook loads each of its parts just before the part runs, and another drops the
weights after it. The routed experts are replaced by a stand-in that reads them one at a time.
Experts of a kind that the stand-in does not know are loaded whole, with their layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map
from tqdm import tqdm

from quant_methods.offline.calibration.experts import ExpertsFactory, StreamedExperts, stand_in_for
from quant_methods.offline.checkpoint.architecture import (
    blaming_the_config,
    is_implemented,
    transformers_config,
)
from quant_methods.offline.checkpoint.state import StoredState
from quant_methods.offline.checkpoint.weights import Weights

_MIXER_NAMES = ("self_attn", "linear_attn", "mixer", "mamba")


def _forward_each_sequence(forward: Callable[..., Any], num_sequences: int, *args: Any, **kwargs: Any) -> Any:
    """Attention and transformers' scans take much memory for each token, so they get one sequence at a time."""

    def select(index: int, value: Any) -> Any:
        is_batched = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == num_sequences
        return value[index : index + 1] if is_batched else value

    def concatenate(*outputs: Any) -> Any:
        return None if outputs[0] is None else torch.cat(outputs)

    results = []
    for index in range(num_sequences):
        own_args, own_kwargs = tree_map(partial(select, index), (args, kwargs))
        results.append(forward(*own_args, **own_kwargs))
    return tree_map(concatenate, *results)


def _parameter_on_meta(module: torch.nn.Module, name: str, weight: torch.Tensor) -> Any:
    return torch.nn.Parameter(weight.to("meta"), requires_grad=False)


def _compute_dtype(weights: Weights) -> torch.dtype:
    if weights.device.type == "cuda":
        return weights.dtype
    # Without instructions for 16-bit products, torch takes many times longer over them than over float32's.
    if weights.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def model_without_weights(weights: Weights, has_head: bool = False) -> Any:
    if not is_implemented(weights.text_config):
        raise weights.cannot_run_data(f"transformers {transformers.__version__} does not implement it")
    maker = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    dtype = _compute_dtype(weights)
    # Only the parameters go to the meta device. Buffers such as RoPE's are computed, and are in no checkpoint.
    with blaming_the_config(), register_module_parameter_registration_hook(_parameter_on_meta):
        config = transformers_config(weights.text_config)
        return maker.from_config(config, dtype=dtype, trust_remote_code=False).eval()


class Layerwise:
    """transformers' model for a checkpoint. Call `run` once, or else `stream_weights` and then the model itself."""

    def __init__(self, weights: Weights, make_experts: ExpertsFactory = StreamedExperts) -> None:
        self.weights = weights
        self.model = model_without_weights(weights)
        if not hasattr(self.model, "layers"):
            raise weights.cannot_run_data("it is not a stack of layers")
        self.state = StoredState(weights, self.model)
        for index, layer in enumerate(self.model.layers):
            stand_in_for(layer, weights, f"{self.state.prefix}layers.{index}.", make_experts)
        # A tensor that is really missing has been refused by `require_whole`.
        unmatched = self.model.state_dict().keys() - self.state.keys()
        if unmatched:
            cause = f"transformers needs {self.state.prefix}{min(unmatched)}, which is not stored in that form"
            raise weights.cannot_run_data(cause)

    def _load(self, path: str, module: torch.nn.Module, *_: Any) -> None:
        state = {}
        for name, placeholder in module.state_dict().items():
            # Makers differ on axes of size 1.
            state[name] = self.state.read(f"{path}.{name}").to(placeholder.dtype).reshape(placeholder.shape)
        module.load_state_dict(state, assign=True)
        module.to(self.weights.device)

    def _load_only_while_running(self, path: str, module: torch.nn.Module) -> None:
        def release(*_: Any) -> None:
            """Buffers that are computed, such as RoPE's, are not in the state. No load would bring them back."""
            state = {name: tensor.to("meta") for name, tensor in module.state_dict().items()}
            module.load_state_dict(state, assign=True)

        module.register_forward_pre_hook(partial(self._load, path))
        module.register_forward_hook(release)

    def stream_weights(self) -> None:
        for path, module in self.model.named_children():
            if path != "layers":
                self._load_only_while_running(path, module)
            if module is self.model.get_input_embeddings():  # Llama 4 first moves the tokens to this weight's device.
                self.model.register_forward_pre_hook(partial(self._load, path, module))
        for index, layer in enumerate(self.model.layers):
            self._load_only_while_running(f"layers.{index}", layer)

    @torch.no_grad()
    def run(self, rows: torch.Tensor, positions: torch.Tensor) -> None:
        """`rows` has the tokens. Both are [sequences, length]."""
        rows = rows.to(self.weights.device)
        positions = positions.to(self.weights.device)
        self.stream_weights()
        with tqdm(desc="Calibrating", total=len(self.model.layers), unit="layer") as progress:

            def count_layer(*_: Any) -> None:
                progress.update()

            for layer in self.model.layers:
                layer.register_forward_hook(count_layer)
                mixer = mixer_of(layer)
                if mixer is not None:
                    mixer.forward = partial(_forward_each_sequence, mixer.forward, len(rows))
            # Without a mask, transformers would take a jump in the positions for the start of another sequence.
            self.model(rows, attention_mask=torch.ones_like(rows), position_ids=positions, use_cache=False)


def mixer_of(layer: torch.nn.Module) -> Any:
    """The layer's attention or its recurrence. None if it has only an MLP or experts."""
    for name, module in layer.named_children():
        if name in _MIXER_NAMES and not hasattr(module, "experts"):
            return module
    return None
