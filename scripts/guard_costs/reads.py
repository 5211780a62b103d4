"""The bytes that the guard reads on a GPU, over those that attention reads, by count. No kernel runs."""

from typing import Any, NamedTuple

from attention_backends.guard.checksums.layout import SENTINEL_WORDS, WORD_BYTES

_ANSWER_TOKENS = 256
_BLOCK_SIZE = 64  # That of FlashMLA, and of the indexer.
_SECTOR_BYTES = 32  # A GPU reads no less.
_STAMP_BYTES = 4
_CHECKSUM_BYTES = 8
_TAG_BYTES = 4 + 8 + _SECTOR_BYTES  # A block's entry in the table, its expectation, and its owner.


class _Layers(NamedTuple):
    num_layers: int
    slot_bytes: int
    top_k: int | None = None  # Sparse attention reads only so many slots.


_MODELS = {
    "Kimi K2.5": [_Layers(61, 576)],
    "GLM-5.2": [_Layers(78, 656, top_k=2048), _Layers(21, 132)],  # Its latents, and its indexers.
}


def _shares(model: list[_Layers], context: int) -> dict[str, float]:
    slot_bytes = sum(layers.num_layers * layers.slot_bytes for layers in model)
    sentinel_bytes = sum(layers.num_layers for layers in model) * SENTINEL_WORDS * WORD_BYTES
    attention = 0
    guard = dict.fromkeys(("tags", "sentinels", "checksums at the write"), 0)
    for length in range(context, context + _ANSWER_TOKENS):
        attention += sum(
            layers.num_layers * layers.slot_bytes * min(length, layers.top_k or length) for layers in model
        )
        num_blocks = -(-length // _BLOCK_SIZE)
        guard["tags"] += length * _STAMP_BYTES + num_blocks * _TAG_BYTES
        guard["sentinels"] += num_blocks * (sentinel_bytes + _SECTOR_BYTES)  # The tags are in L2 by then.
        guard["checksums at the write"] += slot_bytes
    guard["last audit"] = (context + _ANSWER_TOKENS) * (slot_bytes + _CHECKSUM_BYTES)
    guard["all"] = sum(guard.values())
    return {f"{part}, %": round(100 * num_bytes / attention, 3) for part, num_bytes in guard.items()}


def measure(contexts: list[int]) -> dict[str, Any]:
    return {f"{name} at {context}": _shares(model, context) for name, model in _MODELS.items() for context in contexts}
