"""The weights and the cache of each model family, from its configuration."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from engine_ext.cli.configs import Config

_MLA = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"}
_GQA = {"qwen3_moe", "mixtral", "granitemoe", "llama", "qwen3"}
Role = Literal["plain", "linear", "expert", "widened", "absorbed"]


class Matrix(NamedTuple):
    """`plain` is never quantized. vLLM holds `widened` in 16 bits, and `absorbed` in 16 bits as well."""

    name: str
    rows: int
    columns: int
    role: Role = "linear"
    split: Literal["rows", "columns"] | None = None  # Under tensor parallelism.
    heads: int = 0  # If set, the split keeps them whole, and ranks repeat them when there are too few.
    copies: int = 1


class Model(NamedTuple):
    matrices: list[Matrix]
    drafter: list[Matrix]  # The MTP layers, which load only under speculation.
    layers: int
    heads: int
    kv_heads: int  # 0 for MLA, whose cache every rank holds whole.
    row: int  # Values cached for a token, in a layer and a key head.
    index_bytes: int  # Cached for a token by all the indexers of sparse MLA.
    context: int


def _mlp(stem: str, hidden: int, width: int, role: Role = "linear", count: int = 1) -> Iterator[Matrix]:
    *ups, down = ("w1", "w3", "w2") if "block_sparse_moe" in stem else ("gate_proj", "up_proj", "down_proj")
    for name in ups:
        yield Matrix(f"{stem}.{name}", width, hidden, role, "rows", copies=count)
    yield Matrix(f"{stem}.{down}", hidden, width, role, "columns", copies=count)


def _feed_forward(config: Config, index: int, stem: str) -> Iterator[Matrix]:
    hidden, experts = (
        config.size("hidden_size"),
        config.size("n_routed_experts", "num_experts", "num_local_experts", default=0),
    )
    is_dense = (
        index < config.size("first_k_dense_replace", default=0)
        or index % config.size("moe_layer_freq", default=1)
        or (index + 1) % config.size("decoder_sparse_step", default=1)
        or index in (config.get("mlp_only_layers") or ())
    )
    if is_dense or not experts:
        yield from _mlp(stem, hidden, config.size("intermediate_size"))
        return
    width = config.size("moe_intermediate_size", "intermediate_size")
    yield Matrix(f"{stem}.gate", experts, hidden, "plain")
    yield from _mlp(f"{stem}.experts.0", hidden, width, "expert", experts)
    if shared := config.size("n_shared_experts", default=0):
        yield from _mlp(f"{stem}.shared_experts", hidden, shared * width)


def _head_size(config: Config) -> int:
    return config.size("head_dim", default=config.size("hidden_size") // config.size("num_attention_heads"))


def _gqa(config: Config, stem: str) -> Iterator[Matrix]:
    hidden, heads, size = config.size("hidden_size"), config.size("num_attention_heads"), _head_size(config)
    kv_heads = config.size("num_key_value_heads", default=heads)
    for name, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)):
        yield Matrix(f"{stem}.{name}", count * size, hidden, split="rows", heads=count)
    yield Matrix(f"{stem}.o_proj", hidden, heads * size, split="columns")


def _has_indexer(config: Config, index: int) -> bool:
    """GLM's other layers reuse an earlier one's choice."""
    if "index_topk" not in config or index >= config.size("num_hidden_layers"):
        return "index_topk" in config
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        return index >= len(kinds) or kinds[index] not in ("shared", "S")
    offset = 0 if config.get("index_skip_topk_offset") == 0 else config.size("index_skip_topk_offset", default=2)
    return not max(index + 1 - offset, 0) % config.size("index_topk_freq", default=1)


def _mla(config: Config, index: int, stem: str) -> Iterator[Matrix]:
    names = "hidden_size", "num_attention_heads", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
    (hidden, heads, latent, rope, key, value), rank = map(config.size, names), config.size("q_lora_rank", default=0)
    if rank:
        yield Matrix(f"{stem}.q_a_proj", rank, hidden)
    yield Matrix(f"{stem}.{'q_b_proj' if rank else 'q_proj'}", heads * (key + rope), rank or hidden, split="rows")
    yield Matrix(f"{stem}.kv_a_proj_with_mqa", latent + rope, hidden)
    yield Matrix(f"{stem}.kv_b_proj", heads * (key + value), latent, "absorbed", "rows")
    yield Matrix(f"{stem}.o_proj", hidden, heads * value, split="columns")
    yield Matrix(f"{stem}.norms", 1, rank + latent, "plain")
    if _has_indexer(config, index):
        index_heads, size = config.size("index_n_heads"), config.size("index_head_dim")
        yield Matrix(f"{stem}.indexer.wq_b", index_heads * size, rank)
        yield Matrix(f"{stem}.indexer.wk", size, hidden, "widened")
        yield Matrix(f"{stem}.indexer.weights_proj", index_heads, hidden, "plain")


def _layer(config: Config, index: int, prefix: str) -> Iterator[Matrix]:
    stem = f"{prefix}model.layers.{index}"
    yield Matrix(f"{stem}.norms", 2, config.size("hidden_size"), "plain")
    attention = f"{stem}.self_attn"
    yield from _mla(config, index, attention) if config["model_type"] in _MLA else _gqa(config, attention)
    block = "block_sparse_moe" if config["model_type"] in ("mixtral", "granitemoe") else "mlp"
    yield from _feed_forward(config, index, f"{stem}.{block}")


def _kimis_vision(vision: Config, hidden: int) -> Iterator[Matrix]:
    size, width = vision.size("vt_hidden_size", "hidden_size"), vision.size("vt_intermediate_size", "intermediate_size")
    layers = vision.size("vt_num_hidden_layers", "num_hidden_layers")
    yield Matrix("vision_tower", 4 * size + 2 * width, size, "plain", "rows", copies=layers)
    yield Matrix("mm_projector", 4 * size + hidden, 4 * size, "plain")  # It merges four patches.


def _context(config: Config) -> int:
    """vLLM stretches it by a linear or dynamic scaling. The other kinds have it stretched already."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    is_stretched = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    factor = rope.get("factor") if rope and is_stretched else 1
    if not isinstance(factor, int | float):
        raise ValueError(f'The RoPE "factor" must be a number, and config.json has {factor!r}.')
    return int(config.size("max_position_embeddings") * factor)


def text_config(whole: Config) -> Config:
    if whole.get("model_type") == "kimi_k25" and isinstance(whole.get("text_config"), dict):
        return Config(whole | whole["text_config"])
    return whole


def describe(whole: Config, with_vision: bool) -> Model:
    config = text_config(whole)
    family, window = config.get("model_type"), config.get("sliding_window")
    if not isinstance(family, str) or family not in _MLA | _GQA:
        raise ValueError(
            f"It cannot account for the model type {family!r}, only for {', '.join(sorted(_MLA | _GQA))} and kimi_k25. "
            "snug may still serve the model; its start-up message then gives the sizes."
        )
    if window is not None and config.get("use_sliding_window", True):
        raise ValueError("It cannot account for a sliding window; snug's start-up message gives the sizes.")
    hidden, layers, heads = map(config.size, ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    prefix = "" if config is whole else "language_model."
    matrices = [matrix for index in range(layers) for matrix in _layer(config, index, prefix)]
    vocabulary = -(-config.size("vocab_size") // 64) * 64  # As vLLM pads it.
    matrices.append(
        Matrix("embeddings", vocabulary, hidden, "plain", "rows", copies=1 if config.get("tie_word_embeddings") else 2)
    )
    if with_vision and config is not whole:
        matrices += _kimis_vision(Config(whole.get("vision_config") or {}), hidden)
    drafter: list[Matrix] = []
    for index in range(layers, layers + config.size("num_nextn_predict_layers", default=0)):
        drafter += [*_layer(config, index, prefix), Matrix("eh_proj", hidden, 2 * hidden, "plain")]
    if family in _MLA:
        kv_heads, row = 0, config.size("kv_lora_rank") + config.size("qk_rope_head_dim")
    else:
        kv_heads, row = config.size("num_key_value_heads", default=heads), 2 * _head_size(config)
    index_bytes = sum(matrix.rows + 4 for matrix in matrices if matrix.name.endswith("indexer.wk"))  # FP8, and a scale.
    return Model(matrices, drafter, layers, heads, kv_heads, row, index_bytes, _context(config))
