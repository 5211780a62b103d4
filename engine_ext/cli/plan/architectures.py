"""The weights and the cache of each model family, from its configuration."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from engine_ext.cli.configs import Config

_MLA_TYPES = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"}
_GQA_TYPES = {"qwen3_moe", "mixtral", "granitemoe", "llama", "qwen3"}
_TYPES_WITH_MIXTRALS_NAMES = {"mixtral", "granitemoe"}
_VOCABULARY_PADDING = 64  # vLLM pads the vocabulary to a multiple of this.
_INDEXER_SCALE_BYTES = 4  # The indexer caches each key in FP8, with one float32 scale.
_MERGED_PATCHES = 4  # Kimi's projector merges this many patches into one token.

# What becomes of a matrix:
#   linear       It keeps the checkpoint's format.
#   expert       It is a routed expert's, which snug rounds.
#   unquantized  It has 16 bits in every checkpoint.
#   widened      vLLM holds it in 16 bits, whatever the checkpoint's format.
#   absorbed     vLLM holds it in the checkpoint's format, and if that is quantized, in 16 bits as well.
Role = Literal["linear", "expert", "unquantized", "widened", "absorbed"]


class Matrix(NamedTuple):
    name: str  # It is the checkpoint's name for the module, since a quantization config may refer to that.
    rows: int
    columns: int
    role: Role = "linear"
    split: Literal["rows", "columns"] | None = None  # Tensor parallelism divides this axis.
    num_heads: int | None = (
        None  # If it is set, the split keeps heads whole, and ranks repeat them if they are too few.
    )
    copies: int = 1  # One entry stands for all the experts of a layer, for example.


class Model(NamedTuple):
    matrices: list[Matrix]
    drafter_matrices: list[Matrix]  # These are the MTP layers, which load only under speculation.
    num_layers: int
    num_heads: int
    num_kv_heads: int | None  # It is None for MLA, whose cache every rank holds whole.
    cached_values: int  # This many values are cached for a token, in one layer and one key head.
    indexer_bytes: int  # All the indexers of sparse MLA together cache this much for a token.
    context: int

    @property
    def is_mla(self) -> bool:
        return self.num_kv_heads is None

    @property
    def is_sparse(self) -> bool:
        return self.indexer_bytes > 0

    @property
    def has_experts(self) -> bool:
        return any(matrix.role == "expert" for matrix in self.matrices)


def _mlp(config: Config, stem: str, width: int, role: Role = "linear", copies: int = 1) -> Iterator[Matrix]:
    hidden_size = config.size("hidden_size")
    if config["model_type"] in _TYPES_WITH_MIXTRALS_NAMES:
        gate, up, down = "w1", "w3", "w2"
    else:
        gate, up, down = "gate_proj", "up_proj", "down_proj"
    yield Matrix(f"{stem}.{gate}", width, hidden_size, role, split="rows", copies=copies)
    yield Matrix(f"{stem}.{up}", width, hidden_size, role, split="rows", copies=copies)
    yield Matrix(f"{stem}.{down}", hidden_size, width, role, split="columns", copies=copies)


def _is_dense_layer(config: Config, index: int) -> bool:
    """The first two keys are DeepSeek's, and the others are Qwen's."""
    return (
        index < config.size("first_k_dense_replace", default=0)
        or index % config.size("moe_layer_freq", default=1) != 0
        or (index + 1) % config.size("decoder_sparse_step", default=1) != 0
        or index in (config.get("mlp_only_layers") or ())
    )


def _feed_forward(config: Config, index: int, stem: str) -> Iterator[Matrix]:
    num_experts = config.size("n_routed_experts", "num_experts", "num_local_experts", default=0)
    if _is_dense_layer(config, index) or num_experts == 0:
        yield from _mlp(config, stem, config.size("intermediate_size"))
        return
    width = config.size("moe_intermediate_size", "intermediate_size")
    yield Matrix(f"{stem}.gate", num_experts, config.size("hidden_size"), "unquantized")
    yield from _mlp(config, f"{stem}.experts.0", width, "expert", copies=num_experts)
    num_shared_experts = config.size("n_shared_experts", default=0)
    if num_shared_experts:
        yield from _mlp(config, f"{stem}.shared_experts", num_shared_experts * width)


def _head_size(config: Config) -> int:
    return config.size("head_dim", default=config.size("hidden_size") // config.size("num_attention_heads"))


def _num_kv_heads(config: Config) -> int:
    return config.size("num_key_value_heads", default=config.size("num_attention_heads"))


def _gqa(config: Config, stem: str) -> Iterator[Matrix]:
    hidden_size = config.size("hidden_size")
    num_heads = config.size("num_attention_heads")
    head_size = _head_size(config)
    num_kv_heads = _num_kv_heads(config)
    yield Matrix(f"{stem}.q_proj", num_heads * head_size, hidden_size, split="rows", num_heads=num_heads)
    yield Matrix(f"{stem}.k_proj", num_kv_heads * head_size, hidden_size, split="rows", num_heads=num_kv_heads)
    yield Matrix(f"{stem}.v_proj", num_kv_heads * head_size, hidden_size, split="rows", num_heads=num_kv_heads)
    yield Matrix(f"{stem}.o_proj", hidden_size, num_heads * head_size, split="columns")


def _has_indexer(config: Config, index: int) -> bool:
    """In GLM, only some layers have one. The others reuse the tokens that an earlier layer chose."""
    if "index_topk" not in config:
        return False
    is_drafter = index >= config.size("num_hidden_layers")
    if is_drafter:
        return True
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if kinds:
        return index >= len(kinds) or kinds[index] not in ("shared", "S")
    # Each of the first `offset` layers has one. After those, one layer in every `period` has.
    offset = 0 if config.get("index_skip_topk_offset") == 0 else config.size("index_skip_topk_offset", default=2)
    period = config.size("index_topk_freq", default=1)
    return max(index + 1 - offset, 0) % period == 0


def _mla(config: Config, index: int, stem: str) -> Iterator[Matrix]:
    hidden_size = config.size("hidden_size")
    num_heads = config.size("num_attention_heads")
    q_lora_rank = config.size("q_lora_rank", default=0)
    kv_lora_rank = config.size("kv_lora_rank")
    rope_size = config.size("qk_rope_head_dim")
    nope_size = config.size("qk_nope_head_dim")
    value_size = config.size("v_head_dim")

    query_size = num_heads * (nope_size + rope_size)
    if q_lora_rank:
        yield Matrix(f"{stem}.q_a_proj", q_lora_rank, hidden_size)
        yield Matrix(f"{stem}.q_b_proj", query_size, q_lora_rank, split="rows")
    else:
        yield Matrix(f"{stem}.q_proj", query_size, hidden_size, split="rows")
    yield Matrix(f"{stem}.kv_a_proj_with_mqa", kv_lora_rank + rope_size, hidden_size)
    yield Matrix(f"{stem}.kv_b_proj", num_heads * (nope_size + value_size), kv_lora_rank, "absorbed", split="rows")
    yield Matrix(f"{stem}.o_proj", hidden_size, num_heads * value_size, split="columns")
    yield Matrix(f"{stem}.norms", 1, q_lora_rank + kv_lora_rank, "unquantized")

    if _has_indexer(config, index):
        num_indexer_heads = config.size("index_n_heads")
        indexer_head_size = config.size("index_head_dim")
        yield Matrix(f"{stem}.indexer.wq_b", num_indexer_heads * indexer_head_size, q_lora_rank)
        yield Matrix(f"{stem}.indexer.wk", indexer_head_size, hidden_size, "widened")
        yield Matrix(f"{stem}.indexer.weights_proj", num_indexer_heads, hidden_size, "unquantized")


def _layer(config: Config, index: int, prefix: str) -> Iterator[Matrix]:
    stem = f"{prefix}model.layers.{index}"
    yield Matrix(f"{stem}.norms", 2, config.size("hidden_size"), "unquantized")
    if config["model_type"] in _MLA_TYPES:
        yield from _mla(config, index, f"{stem}.self_attn")
    else:
        yield from _gqa(config, f"{stem}.self_attn")
    mlp_name = "block_sparse_moe" if config["model_type"] in _TYPES_WITH_MIXTRALS_NAMES else "mlp"
    yield from _feed_forward(config, index, f"{stem}.{mlp_name}")


def _embeddings(config: Config) -> Matrix:
    """The input embedding, and the output head if that is not tied to it."""
    vocab_size = math.ceil(config.size("vocab_size") / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    copies = 1 if config.get("tie_word_embeddings") else 2
    return Matrix("embeddings", vocab_size, config.size("hidden_size"), "unquantized", split="rows", copies=copies)


def _kimi_vision(vision_config: Config, text_hidden_size: int) -> Iterator[Matrix]:
    hidden_size = vision_config.size("vt_hidden_size", "hidden_size")
    width = vision_config.size("vt_intermediate_size", "intermediate_size")
    num_layers = vision_config.size("vt_num_hidden_layers", "num_hidden_layers")
    layer_rows = 4 * hidden_size + 2 * width  # A layer has four matrices for attention, and two for its MLP.
    yield Matrix("vision_tower", layer_rows, hidden_size, "unquantized", split="rows", copies=num_layers)
    merged_size = _MERGED_PATCHES * hidden_size
    yield Matrix("mm_projector", merged_size + text_hidden_size, merged_size, "unquantized")


def _drafter(config: Config, prefix: str) -> Iterator[Matrix]:
    hidden_size = config.size("hidden_size")
    first_index = config.size("num_hidden_layers")
    for offset in range(config.size("num_nextn_predict_layers", default=0)):
        yield from _layer(config, first_index + offset, prefix)
        yield Matrix("eh_proj", hidden_size, 2 * hidden_size, "unquantized")


def _context(config: Config) -> int:
    """vLLM multiplies it by the factor of a linear or dynamic RoPE scaling. Other kinds have it multiplied already."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    factor: object = 1
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic"):
        factor = rope.get("factor")
    if not isinstance(factor, int | float):
        raise ValueError(f'The RoPE "factor" must be a number, and config.json has {factor!r}.')
    return int(config.size("max_position_embeddings") * factor)


def _is_multimodal_kimi(config: Config) -> bool:
    return config.get("model_type") == "kimi_k25" and isinstance(config.get("text_config"), dict)


def text_config(full_config: Config) -> Config:
    """The configuration of the language model."""
    if _is_multimodal_kimi(full_config):
        return Config(full_config | full_config["text_config"])
    return full_config


def _require_known(config: Config) -> None:
    model_type = config.get("model_type")
    known_types = sorted(_MLA_TYPES | _GQA_TYPES)
    if model_type not in known_types:
        raise ValueError(
            f"It cannot account for the model type {model_type!r}, only for {', '.join(known_types)} and kimi_k25. "
            "snug may still serve the model; its start-up message then gives the sizes."
        )
    if config.get("sliding_window") is not None and config.get("use_sliding_window", True):
        raise ValueError("It cannot account for a sliding window; snug's start-up message gives the sizes.")


def describe(full_config: Config, with_vision: bool) -> Model:
    config = text_config(full_config)
    _require_known(config)
    hidden_size = config.size("hidden_size")
    num_layers = config.size("num_hidden_layers")
    num_heads = config.size("num_attention_heads")
    is_multimodal = _is_multimodal_kimi(full_config)
    prefix = "language_model." if is_multimodal else ""

    matrices: list[Matrix] = []
    for index in range(num_layers):
        matrices += _layer(config, index, prefix)
    matrices.append(_embeddings(config))
    if is_multimodal and with_vision:
        matrices += _kimi_vision(Config(full_config.get("vision_config") or {}), hidden_size)

    if config["model_type"] in _MLA_TYPES:
        num_kv_heads = None
        cached_values = config.size("kv_lora_rank") + config.size("qk_rope_head_dim")
    else:
        num_kv_heads = _num_kv_heads(config)
        cached_values = 2 * _head_size(config)  # A key and a value.
    indexer_key_sizes = [matrix.rows for matrix in matrices if matrix.name.endswith("indexer.wk")]
    return Model(
        matrices=matrices,
        drafter_matrices=list(_drafter(config, prefix)),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        cached_values=cached_values,
        indexer_bytes=sum(size + _INDEXER_SCALE_BYTES for size in indexer_key_sizes),
        context=_context(config),
    )
