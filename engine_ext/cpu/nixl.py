"""Keeps NIXL from spinning on a core that the model needs."""

import functools
import sys
from typing import Any

from vllm.distributed import nixl_utils

_WAIT_MICROSECONDS = 100_000


@functools.cache
def install() -> None:
    """NIXL's Python layer sets its progress thread's wait to zero, so that it spins. With a wait, events wake it."""
    python_layer = sys.modules[nixl_utils.NixlWrapper.__module__]  # vLLM has chosen among NIXL's builds.
    bindings = python_layer.nixlBind
    stock = bindings.nixlAgent

    def waiting_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _WAIT_MICROSECONDS
        return stock(name, config)

    bindings.nixlAgent = waiting_agent
