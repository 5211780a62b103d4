"""Times llama.cpp on Granite MoE at snug's precision, by the method of cpu_benchmark.py.

    pip install llama-cpp-python==0.3.38 gguf
    python scripts/cpu_benchmark.py --llama-cpp

Let pip compile llama-cpp-python, which takes some minutes: a ready-made build may lack this processor's instructions.

The first run converts the model to a GGUF file with Q4_0 experts, which like snug's take 4.5 bits a weight, and the
other matrices in BF16. It has no tokenizer. Each figure is the better of flash attention on and off.
"""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

try:
    import gguf
    import llama_cpp
except ImportError as error:
    sys.exit(f"{error}; run: pip install llama-cpp-python==0.3.38 gguf")

from cpu_benchmark import CLONE, DECODE_STEPS, FIGURES, NUM_PROMPTS, Rates, add_shared_arguments, print_rates

_ARCHITECTURE = "granitemoe"  # Hugging Face and llama.cpp have the same name for it.
_SPARE_POSITIONS = 512  # Each sequence's cache has this many beyond its prompt.

# The types that a GGUF file gives its tensors.
_EXPERTS = gguf.GGMLQuantizationType.Q4_0
_MATRICES = gguf.GGMLQuantizationType.BF16
_NORMS_AND_ROUTERS = gguf.GGMLQuantizationType.F32


def _checkpoint_folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["config.json", "*.safetensors"]))


def _add_config(writer: Any, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))

    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_feed_forward_length(config["intermediate_size"])

    # These four multipliers are what sets Granite apart from Mixtral.
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tensor(writer: Any, name: str, tensor: Any, tensor_type: Any) -> None:
    data = gguf.quantize(tensor.float().contiguous().numpy(), tensor_type)
    writer.add_tensor(f"{name}.weight", data, raw_dtype=tensor_type)


def _with_pairs_together(weight: Any, head_size: int) -> Any:
    """transformers' rotary embedding pairs the two halves of a head, and llama.cpp's pairs neighbours."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_layer(writer: Any, weights: dict[str, Any], layer: int, head_size: int) -> None:
    def source(name: str) -> Any:
        return weights[f"model.layers.{layer}.{name}.weight"]

    # llama.cpp sizes a graph by the number of tensors, and aborts on Granite with a q4_0 cache unless there are more.
    writer.add_tensor(f"blk.{layer}.attn_output.bias", np.zeros(len(source("input_layernorm")), np.float32))

    def add(name: str, tensor: Any, tensor_type: Any) -> None:
        _add_tensor(writer, f"blk.{layer}.{name}", tensor, tensor_type)

    add("attn_norm", source("input_layernorm"), _NORMS_AND_ROUTERS)
    add("attn_q", _with_pairs_together(source("self_attn.q_proj"), head_size), _MATRICES)
    add("attn_k", _with_pairs_together(source("self_attn.k_proj"), head_size), _MATRICES)
    add("attn_v", source("self_attn.v_proj"), _MATRICES)
    add("attn_output", source("self_attn.o_proj"), _MATRICES)

    add("ffn_norm", source("post_attention_layernorm"), _NORMS_AND_ROUTERS)
    add("ffn_gate_inp", source("block_sparse_moe.router.layer"), _NORMS_AND_ROUTERS)
    gate, up = source("block_sparse_moe.input_linear").chunk(2, dim=1)  # Each is [experts, intermediate, hidden].
    add("ffn_gate_exps", gate, _EXPERTS)
    add("ffn_up_exps", up, _EXPERTS)
    add("ffn_down_exps", source("block_sparse_moe.output_linear"), _EXPERTS)


def convert(model: str, path: Path) -> None:
    from safetensors.torch import load_file

    folder = _checkpoint_folder(model)
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] != _ARCHITECTURE:
        sys.exit(f"{model} is not a Granite MoE model, and this script converts no other; leave out --model.")
    weights = {}
    for shard in sorted(folder.glob("*.safetensors")):
        weights.update(load_file(shard))

    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")  # A later run must not take half a file for the whole.
    writer = gguf.GGUFWriter(unfinished, _ARCHITECTURE)
    _add_config(writer, config)
    _add_tensor(writer, "token_embd", weights["model.embed_tokens.weight"], _MATRICES)  # The output layer shares it.
    _add_tensor(writer, "output_norm", weights["model.norm.weight"], _NORMS_AND_ROUTERS)
    for layer in range(config["num_hidden_layers"]):
        _add_layer(writer, weights, layer, config["hidden_size"] // config["num_attention_heads"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)


class Engine:
    """A llama.cpp context with NUM_PROMPTS sequences, which it fills with random tokens."""

    def __init__(self, llama_context: Any, batch: Any, vocab_size: int) -> None:
        self.llama_context = llama_context
        self.batch = batch
        self.vocab_size = vocab_size
        self.lengths = [0] * NUM_PROMPTS

    def timed_step(self, sequences: list[int], num_new_tokens: int) -> float:
        """Extends each of the sequences, in one batch, and returns the seconds that llama.cpp took."""
        self.batch.n_tokens = 0
        for sequence in sequences:
            for token_index in range(num_new_tokens):
                token = random.randrange(self.vocab_size)
                self._append_token(sequence, token, wants_logits=token_index == num_new_tokens - 1)
        return self._decode()

    def logits_of(self, tokens: list[int]) -> np.ndarray:
        """[tokens, vocabulary], from an empty cache."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama_context), False)
        self.lengths = [0] * NUM_PROMPTS
        self.batch.n_tokens = 0
        for token in tokens:
            self._append_token(0, token, wants_logits=True)
        self._decode()
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.llama_context), (len(tokens), self.vocab_size))

    def _decode(self) -> float:
        started = time.perf_counter()
        status = llama_cpp.llama_decode(self.llama_context, self.batch)
        llama_cpp.llama_synchronize(self.llama_context)
        seconds = time.perf_counter() - started
        if status != 0:
            sys.exit(f"llama_decode failed with status {status}; its log is above.")
        return seconds

    def _append_token(self, sequence: int, token: int, wants_logits: bool) -> None:
        row = self.batch.n_tokens
        self.batch.token[row] = token
        self.batch.pos[row] = self.lengths[sequence]
        self.batch.n_seq_id[row] = 1
        self.batch.seq_id[row][0] = sequence
        self.batch.logits[row] = wants_logits
        self.batch.n_tokens += 1
        self.lengths[sequence] += 1


@contextlib.contextmanager
def start(path: Path, context: int, flash_attention: bool, is_cache_q4_0: bool = False) -> Iterator[Engine]:
    """The engine runs on every core that this process may use."""
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max = NUM_PROMPTS
    params.n_ctx = NUM_PROMPTS * (context + _SPARE_POSITIONS)
    params.n_batch = max(params.n_batch, context)
    params.n_threads = len(os.sched_getaffinity(0))
    params.n_threads_batch = params.n_threads
    if flash_attention:
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    else:
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if is_cache_q4_0:
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_Q4_0

    with contextlib.ExitStack() as stack:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            sys.exit(f"llama.cpp cannot load {path}; remove the file, and the next run converts the model again.")
        stack.callback(llama_cpp.llama_model_free, model)
        llama_context = llama_cpp.llama_init_from_model(model, params)
        if not llama_context:
            sys.exit(f"llama.cpp cannot hold {NUM_PROMPTS} prompts of {context} tokens; lower --context.")
        stack.callback(llama_cpp.llama_free, llama_context)
        # Its arguments are the most tokens, the size of an embedding (0 for token ids), and the sequences to a token.
        batch = llama_cpp.llama_batch_init(max(context, NUM_PROMPTS), 0, 1)
        stack.callback(llama_cpp.llama_batch_free, batch)
        vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        yield Engine(llama_context, batch, vocab_size)


def prefill_rate(engine: Engine, context: int) -> float:
    seconds = [engine.timed_step([sequence], context) for sequence in range(NUM_PROMPTS)]
    return context / statistics.median(seconds)


def decode_rate(engine: Engine, num_sequences: int) -> float:
    """It goes on from the prompts that `prefill_rate` has left in the cache."""
    sequences = list(range(num_sequences))
    seconds = [engine.timed_step(sequences, 1) for _ in range(DECODE_STEPS)]
    return num_sequences / statistics.median(seconds)


def time_llama_cpp(path: Path, context: int, flash_attention: bool) -> Rates:
    with start(path, context, flash_attention) as engine:
        return {
            "prefill": prefill_rate(engine, context),
            "decode_8": decode_rate(engine, 8),
            "decode_1": decode_rate(engine, 1),
        }


def converted(model: str, path: Path | None = None) -> Path:
    """The model's GGUF file, which is made if it is not there."""
    name = re.sub(r"[^\w.-]+", "_", model).strip("._")
    path = path or CLONE / "build" / "llama_cpp" / f"{name}.q4_0.gguf"
    if not path.exists():
        print(f"Converting {model} to {path}", file=sys.stderr)
        convert(model, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_shared_arguments(parser)
    args = parser.parse_args()
    path = converted(args.model, args.gguf)

    random.seed(0)
    without_flash = time_llama_cpp(path, args.context, flash_attention=False)
    with_flash = time_llama_cpp(path, args.context, flash_attention=True)
    rates = {name: max(without_flash[name], with_flash[name]) for name in FIGURES}
    print_rates(rates)
    if args.save:
        args.save.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
