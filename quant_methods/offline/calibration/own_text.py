"""Lets a model write the text on which its experts are rounded, with one layer's weights in memory at a time.

GPTQ gains far more from a model's own text than from random tokens, and more than from a corpus of another kind than
the traffic. Each new token takes one pass over the checkpoint. So the model writes many short passages side by side,
and they are then joined into rows. A hybrid holds a large state for each passage, and so writes fewer and longer ones.
"""

import math
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_leaves
from tqdm import trange
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quant_methods.offline.calibration.layerwise import Layerwise, model_without_weights
from quant_methods.offline.calibration.seeded import seeded_rows
from quant_methods.offline.checkpoint.weights import Weights, require_finite

PASSAGE_LENGTH = 32
_PROMPT_LENGTH = 2  # Seeded tokens set each passage off on a subject of its own. They are not kept.
_SHARE_FOR_STATES = 1 / 3  # Of the device's memory.
_HEAD = "lm_head.weight"
_ONE_STEP = {"use_cache": True, "logits_to_keep": 1}


class _WithPlainHead(torch.nn.Module):
    """For a language model to which transformers gives a head only within its multimodal one."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body
        config = body.config
        self.head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta", dtype=body.dtype)

    def get_output_embeddings(self) -> torch.nn.Linear:
        return self.head

    def forward(self, *inputs: Any, use_cache: bool, logits_to_keep: int) -> tuple[torch.Tensor, Any]:
        hidden_states, cache = self.body(*inputs, use_cache=use_cache)[:2]
        return self.head(hidden_states[:, -logits_to_keep:]), cache


def _with_head(layerwise: Layerwise) -> Any:
    """transformers' model with a head knows how the logits are scaled. Its body becomes the streamed one."""
    weights = layerwise.weights
    if layerwise.model.config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        model = model_without_weights(weights, has_head=True)
        (body_name,) = (name for name, part in model.named_children() if type(part) is type(layerwise.model))
        setattr(model, body_name, layerwise.model)
    else:
        model = _WithPlainHead(layerwise.model)
    heads = [name for name in weights.shards.tensors if name.endswith(_HEAD)]
    stored_name = min(heads, key=len) if heads else layerwise.state.embedding_name  # Without a head, the two are tied.
    head = model.get_output_embeddings()
    state = {"weight": weights.read(stored_name).to(head.weight.dtype)}
    if head.bias is not None:
        state["bias"] = weights.read(stored_name.removesuffix("weight") + "bias").to(head.weight.dtype)
    head.load_state_dict(state, assign=True)
    return model


def _most_passages(model: Any, device: torch.device) -> int:
    """As many as have room for their states. It takes one pass to see how large those are."""
    _, cache = model(torch.zeros(1, 1, dtype=torch.int64, device=device), None, None, None, **_ONE_STEP)[:2]
    held = tree_leaves([vars(layer) for layer in cache.layers])
    passage_bytes = sum(tensor.nbytes for tensor in held if torch.is_tensor(tensor))
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return max(int(_SHARE_FOR_STATES * memory / passage_bytes), 1)


@torch.no_grad()
def _write_passages(weights: Weights, num_tokens: int) -> torch.Tensor:
    """[passages, length], sampled from the model's own distribution with a fixed seed."""
    layerwise = Layerwise(weights)
    layerwise.stream_weights()
    model = _with_head(layerwise)
    config = layerwise.model.config
    num_passages = math.ceil(num_tokens / PASSAGE_LENGTH)
    if any("conv1d" in key for key in layerwise.model.state_dict()):  # Every recurrent layer has a convolution.
        num_passages = min(num_passages, _most_passages(model, weights.device))
    prompts = seeded_rows(num_passages, _PROMPT_LENGTH, config.vocab_size, weights.text_config.get("bos_token_id"))

    generator = torch.Generator(weights.device).manual_seed(0)
    tokens = torch.tensor(prompts, device=weights.device)
    cache = None
    written = []
    for _ in trange(max(PASSAGE_LENGTH, math.ceil(num_tokens / num_passages)), desc="Writing text", unit="pass"):
        # The cache goes by position, because its name depends on the version of transformers.
        logits, cache = model(tokens, None, None, cache, **_ONE_STEP)[:2]
        probabilities = logits[:, -1].float().softmax(-1)
        require_finite(probabilities)
        tokens = torch.multinomial(probabilities, 1, generator=generator)
        written.append(tokens)
    return torch.cat(written, 1)


def own_rows(weights: Weights, num_tokens: int, length: int) -> list[list[int]]:
    """Rows of `length` tokens, as many as it takes to reach `num_tokens`."""
    num_rows = math.ceil(num_tokens / length)
    passages = _write_passages(weights, num_rows * length)
    return passages.flatten()[: num_rows * length].view(num_rows, length).tolist()
