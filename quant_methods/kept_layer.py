"""The layer whose experts stay in the source's format under `"experts": "auto"`. It imports neither torch nor vLLM.

It is the last one, for two reasons. Its error reaches the logits with no later layer to dilute it. And a prompt's first
token, which attention uses as a sink, carries a massive activation through the model, which the last layers must take
out again. A small relative error in doing so leaves more than the rest of that token's state.
docs/performance.md has the measurements.
"""

import statistics
from collections.abc import Mapping

# In a shallower model, one wide layer would take too much of the saving. At this depth, one in BF16 adds 0.7 bits to
# the average weight.
MIN_LAYERS = 16

# An early layer's error counts for less than its size suggests, since the hidden state is still small there. So another
# layer takes the last one's place only if its error is this many times the median layer's.
_OUTSTANDING_ERROR = 4


def kept_layer(num_layers: int) -> int | None:
    """Its index. A drafter's layers come after it, and are rounded."""
    return num_layers - 1 if num_layers >= MIN_LAYERS else None


def layer_to_keep(errors: Mapping[int, float], num_layers: int) -> int | None:
    """For `snug compress`, which may have measured each layer's error."""
    last = kept_layer(num_layers)
    if last is None or not errors:
        return last
    worst = max(errors, key=errors.__getitem__)
    return worst if errors[worst] > _OUTSTANDING_ERROR * statistics.median(errors.values()) else last


def is_in_layer(name: str, index: int | None) -> bool:
    """Whether a module or a tensor, such as "model.layers.3.mlp.experts", is part of that layer."""
    return index is not None and f".layers.{index}." in f".{name}"


def index_of_layer(name: str) -> int:
    """The first number in a module's name, such as "model.layers.3.mlp.experts". It is 0 if there is none."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def describe_kept(indices: list[int]) -> str:
    """A clause for a message."""
    layers = "layer" if len(indices) == 1 else "layers"
    return f"those of {layers} {', '.join(map(str, indices))} stay as in the checkpoint"
