"""The sizes of a run."""

import sys
from typing import Any, NamedTuple

from rig.kernels.attention_cases import AttentionShape
from rig.kernels.expert_cases import ExpertShape
from rig.kernels.shapes import ATTENTION, EXPERTS


class Model(NamedTuple):
    family: str
    experts: Any
    attention: Any
    sizes: dict[str, Any]  # The rest of its configuration.


class Plan(NamedTuple):
    rehearsal: bool
    experts: dict[str, Any]
    attention: dict[str, Any]
    models: dict[str, Model]
    batches: tuple[int, ...]
    contexts: tuple[int, ...]
    typical: tuple[int, int]  # A batch and a context.
    pool_bytes: int
    repeats: int  # Random cases for each tile.
    steps: int  # In each measurement of an engine.

    def narrowed(self, only: str, engine: bool) -> "Plan":
        def matching(named: dict[str, Any], kind: str = "") -> dict[str, Any]:
            return {name: value for name, value in named.items() if only.lower() in f"{name} {kind}".lower()}

        experts, attention = matching(self.experts, "experts"), matching(self.attention, "attention")
        if not (matching(self.models) if engine else experts or attention):
            names = [*self.models, *([] if engine else ["experts", "attention"])]
            sys.exit(f"--only {only} matches nothing; use part of one of these: {', '.join(names)}.")
        return self._replace(experts=experts, attention=attention, models=matching(self.models))


_MLA, _GQA = ATTENTION.values()
_WIDE = {"initializer_range": 0.02, "max_position_embeddings": 16384}
_LATENT = _WIDE | {"q_lora_rank": 1536}
FULL = Plan(
    rehearsal=False,
    experts=EXPERTS,
    attention=ATTENTION,
    models={
        "Qwen3-30B-A3B": Model("qwen", EXPERTS["Qwen3-30B-A3B"], _GQA, _WIDE),
        "Kimi K2.5": Model("mla", EXPERTS["Kimi K2.5"], _MLA, _LATENT),
        "GLM-5.2": Model("mla", EXPERTS["GLM-5.2"], _MLA, _LATENT),  # Its experts, with dense attention.
    },
    batches=(1, 8, 32, 64, 256, 4096),
    contexts=(1 << 10, 8 << 10, 128 << 10),
    typical=(64, 8 << 10),
    pool_bytes=3 << 30,
    repeats=4,
    steps=24,
)

_SMALL, _ONE_LAYER = ExpertShape(128, 32, 4, 2), {"num_hidden_layers": 1}
_SMALL_ATTENTION = {"small MLA": AttentionShape(8), "small GQA": AttentionShape(4, 1, 64)}
REHEARSAL = Plan(
    rehearsal=True,
    experts={"small GQA, small MLA": _SMALL},
    attention=_SMALL_ATTENTION,
    models={
        name: Model(family, _SMALL, attention, _ONE_LAYER)
        for family, (name, attention) in zip(("mla", "qwen"), _SMALL_ATTENTION.items(), strict=True)
    },
    batches=(1, 2, 6),
    contexts=(32,),
    typical=(2, 32),
    pool_bytes=1 << 20,
    repeats=1,
    steps=2,
)
