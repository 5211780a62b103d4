"""Wraps vLLM's front ends where they would lose a stop, or the guard's metrics.

Each wrapper takes vLLM's own function first, as `stock`. It leaves alone an engine that has not asked for snug, since
one process may hold both kinds.
"""

import functools
import inspect
from typing import Any

from vllm import envs
from vllm.entrypoints.generate import api_router
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.utils import CoreEngineActorManager, CoreEngineProcManager

from engine_ext.extend.replacing import Stock, wrap
from engine_ext.extend.requested import can_stop_requests, is_guarded, requested_options
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.front_end import offline
from engine_ext.guard.front_end.endings import hold_endings
from quant_methods.options import GUARD_OFF, read_options


@functools.cache
def install() -> None:
    """Safe to repeat. Each process of vLLM's that answers callers makes its own configuration, and so comes here."""
    offline.install()
    wrap(AsyncLLM, "__init__", _hold_endings)
    wrap(LLMEngine, "__init__", _hold_endings)
    wrap(api_router, "init_generate_state", _extend_responses)
    wrap(CoreEngineProcManager, "__init__", _refuse_rust_front_end)
    wrap(CoreEngineActorManager, "__init__", _refuse_rust_front_end)


def _hold_endings(stock: Stock, engine: AsyncLLM | LLMEngine, *args: Any, **kwargs: Any) -> None:
    stock(engine, *args, **kwargs)
    if is_guarded(engine.vllm_config) and read_options(engine.vllm_config.additional_config).checksums:
        hold_endings(engine.output_processor)


async def _extend_responses(stock: Stock, engine_client: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    """`stock` builds the objects that serve the server's generating routes, and puts them on `state`."""
    await stock(engine_client, state, *args, **kwargs)
    options = requested_options(engine_client.vllm_config)
    if options is not None and can_stop_requests(options):
        from engine_ext.guard.front_end.responses import FailingResponses  # Only a server needs its imports.

        extend_instance(state.openai_serving_responses, FailingResponses)


def _refuse_rust_front_end(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """`stock` launches the engines. It is the first to know both the options and whether metrics are on."""
    arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
    # The Rust front end has a fixed list of metrics.
    if envs.VLLM_USE_RUST_FRONTEND and arguments["collect_stats"] and is_guarded(arguments["vllm_config"]):
        raise ValueError(
            "vLLM's Rust front end cannot export the cache guard's metrics, so no alert would tell of a violation; "
            "set VLLM_USE_RUST_FRONTEND=0. To keep that front end, pass --disable-log-stats and watch the log "
            f'for "Cache guard", or pass {GUARD_OFF}.'
        )
    stock(*args, **kwargs)
