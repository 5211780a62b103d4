"""The sizes of a run: FULL on a GPU, and REHEARSAL in Triton's interpreter."""

import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from attention_backends.kernels.int4.layout import RowShape
from engine_ext.tuning.cases.attention import AttentionShape
from engine_ext.tuning.cases.experts import ExpertShape
from engine_ext.tuning.cases.int4 import Int4Shape
from engine_ext.tuning.plan import Load, Plan

from rig.kernels.shapes import ATTENTION, EXPERTS, INT4_ATTENTION


class Model(NamedTuple):
    """A model with random weights, for --engine."""

    family: str  # As rig/models/families.py names it.
    experts: ExpertShape
    attention: AttentionShape
    sizes: dict[str, Any]  # The rest of its configuration.


@dataclass(frozen=True)
class Suite(Plan):
    rehearsal: bool
    experts: dict[str, ExpertShape]  # By the names of the models that have the shape.
    attention: dict[str, AttentionShape]  # Likewise.
    int4_attention: dict[str, Int4Shape]  # Likewise.
    models: dict[str, Model]
    repeats: int  # How many random cases check each tile.

    def narrowed(self, only: str, for_engines: bool) -> "Suite":
        """Keeps the shapes and the models whose names contain `only`, and exits if that leaves no work."""
        experts = _matching(only, self.experts, "experts")
        attention = _matching(only, self.attention, "attention")
        int4_attention = _matching(only, self.int4_attention, "4-bit attention")
        models = _matching(only, self.models)
        if for_engines:
            has_work = bool(models)
            choices = list(self.models)
        else:
            has_work = bool(experts or attention or int4_attention)
            choices = [*self.models, "experts", "attention", "4-bit"]
        if not has_work:
            sys.exit(f"--only {only} matches nothing; use part of one of these: {', '.join(choices)}.")
        return replace(self, experts=experts, attention=attention, int4_attention=int4_attention, models=models)


def _matching(only: str, by_name: dict[str, Any], kernel: str = "") -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if only.lower() in f"{name} {kernel}".lower()}


_MLA = ATTENTION["GLM-5.2 and Kimi K2.5"]
_GQA = ATTENTION["Qwen3-30B-A3B"]
_FULL_WIDTH = {"initializer_range": 0.02, "max_position_embeddings": 16384}
_FULL_WIDTH_MLA = _FULL_WIDTH | {"q_lora_rank": 1536}
FULL = Suite(
    rehearsal=False,
    experts=EXPERTS,
    attention=ATTENTION,
    int4_attention=INT4_ATTENTION,
    models={
        "Qwen3-30B-A3B": Model("qwen", EXPERTS["Qwen3-30B-A3B"], _GQA, _FULL_WIDTH),
        "Kimi K2.5": Model("mla", EXPERTS["Kimi K2.5"], _MLA, _FULL_WIDTH_MLA),
        "GLM-5.2": Model("mla", EXPERTS["GLM-5.2"], _MLA, _FULL_WIDTH_MLA),  # Its experts, but dense attention.
    },
    batches=(1, 8, 32, 64, 256, 4096),
    contexts=(1 << 10, 8 << 10, 128 << 10),
    typical=Load(batch=64, context=8 << 10),
    cache_bytes=3 << 30,
    repeats=4,
    steps=24,
)

_SMALL_EXPERTS = ExpertShape(128, 32, 4, 2)
_SMALL_MLA = AttentionShape(8)
_SMALL_GQA = AttentionShape(4, 1, 64)
_ONE_LAYER = {"num_hidden_layers": 1}
REHEARSAL = Suite(
    rehearsal=True,
    experts={"small GQA, small MLA": _SMALL_EXPERTS},
    attention={"small MLA": _SMALL_MLA, "small GQA": _SMALL_GQA},
    int4_attention={"small MLA": Int4Shape(8), "small GQA": Int4Shape(4, 1, RowShape(64))},
    models={
        "small MLA": Model("mla", _SMALL_EXPERTS, _SMALL_MLA, _ONE_LAYER),
        "small GQA": Model("qwen", _SMALL_EXPERTS, _SMALL_GQA, _ONE_LAYER),
    },
    batches=(1, 2, 6),
    contexts=(32,),
    typical=Load(batch=2, context=32),
    cache_bytes=1 << 20,
    repeats=1,
    steps=2,
)
