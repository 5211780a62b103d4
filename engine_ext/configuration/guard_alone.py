"""`--quantization snug_guard`: the guard, with nothing rounded.

It is a quantization method only so that a vLLM without snug refuses it. Before any layer is built, `configure.py`
gives the model its own method back.
"""

from typing import Any

from quant_methods.config import SnugConfig
from quant_methods.options import GUARD_ALONE


class GuardAloneConfig(SnugConfig):
    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return GUARD_ALONE if user_quant == GUARD_ALONE else None
