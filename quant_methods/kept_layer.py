"""The layer whose experts stay in the source's format under `"experts": "auto"`. It imports neither torch nor vLLM.

It is the last one. A model's last layer has a few neurons with far larger weights than the rest, which shift and scale
all the logits at once (Stolfo et al., 2024, "Confidence Regulation Neurons in Language Models"). A neuron multiplies
its gate by its up, so its rounding error grows with the square of those weights, and no later layer damps it.
docs/performance.md has the measurements.
"""

from collections.abc import Mapping

# In a shallower model, one wide layer would take too much of the saving. At this depth, one in BF16 adds 0.7 bits to
# the average weight.
MIN_LAYERS = 16


def kept_layer(num_layers: int) -> int | None:
    """Its index. A drafter's layers come after it, and are rounded."""
    return num_layers - 1 if num_layers >= MIN_LAYERS else None


def layer_to_keep(errors: Mapping[int, float], num_layers: int) -> int | None:
    """`snug compress` measures each layer's error, and keeps the worst. Without those, it keeps the flag's."""
    flags_choice = kept_layer(num_layers)
    if flags_choice is None or not errors:
        return flags_choice
    return max(errors, key=errors.__getitem__)


def is_in_layer(name: str, index: int | None) -> bool:
    """Whether a module or a tensor, such as "model.layers.3.mlp.experts", is part of that layer."""
    return index is not None and f".layers.{index}." in f".{name}"


def describe_kept(indices: list[int]) -> str:
    """A clause for a message."""
    layers = "layer" if len(indices) == 1 else "layers"
    return f"those of {layers} {', '.join(map(str, indices))} stay as in the checkpoint"
