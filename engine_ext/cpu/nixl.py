"""Keeps NIXL from spinning on a core that the model needs."""

import functools
import sys
from typing import Any

from vllm.distributed import nixl_utils

_WAIT_MICROSECONDS = 100_000


@functools.cache
def install() -> None:
    """NIXL's Python layer fixes its progress thread's wait at zero. With any other, an event wakes the thread."""
    bindings = sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind
    stock = bindings.nixlAgent

    def waiting_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _WAIT_MICROSECONDS
        return stock(name, config)

    bindings.nixlAgent = waiting_agent
