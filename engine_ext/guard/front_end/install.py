"""Joins vLLM's front ends where they would lose a stop, or the guard's metrics.

Each wrapper leaves alone an engine that has not asked for snug, since one process may hold both kinds.
"""

import functools
import inspect
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from engine_ext.extend.configure import can_stop_requests, is_guarded, is_requested
from engine_ext.extend.subclasses import extend_instance
from quant_methods.options import GUARD_OFF


def install(config: VllmConfig) -> None:
    """Safe to repeat. Each process of vLLM's that answers callers makes its own configuration, and so comes here."""
    _wrap_front_ends()


@functools.cache
def _wrap_front_ends() -> None:
    from vllm.v1.engine.utils import CoreEngineActorManager, CoreEngineProcManager

    from engine_ext.guard.front_end import offline

    offline.install()
    _extend_responses()
    _refuse_rust_front_end(CoreEngineProcManager)
    _refuse_rust_front_end(CoreEngineActorManager)


def _extend_responses() -> None:
    from vllm.entrypoints.generate import api_router

    stock = api_router.init_generate_state

    @functools.wraps(stock)
    async def init_generate_state(engine_client: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        await stock(engine_client, state, *args, **kwargs)
        config = engine_client.vllm_config
        if is_requested(config) and can_stop_requests(config):
            from engine_ext.guard.front_end.responses import FailingResponses

            extend_instance(state.openai_serving_responses, FailingResponses)

    api_router.init_generate_state = init_generate_state


def _refuse_rust_front_end(launcher: Any) -> None:
    """It has a fixed list of metrics. A launcher is the first to know both the options and whether metrics are on."""
    stock = launcher.__init__

    @functools.wraps(stock)
    def launch(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if envs.VLLM_USE_RUST_FRONTEND and given["collect_stats"] and is_guarded(given["vllm_config"]):
            raise ValueError(
                "vLLM's Rust front end cannot export the cache guard's metrics, so no alert would tell of a violation; "
                "set VLLM_USE_RUST_FRONTEND=0. To keep that front end, pass --disable-log-stats and watch the log "
                f'for "Cache guard", or pass {GUARD_OFF}.'
            )
        stock(*args, **kwargs)

    launcher.__init__ = launch
