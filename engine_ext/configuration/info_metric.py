"""`vllm:snug_info`, whose labels say what a server runs."""

import functools
from typing import Any

import prometheus_client

from engine_ext.extend.replacing import Stock, wrap
from engine_ext.extend.requested import is_requested


@functools.cache
def install() -> None:
    from vllm.entrypoints.generate import api_router  # Only an engine with snug pays for importing it.

    wrap(api_router, "init_generate_state", _export)


async def _export(stock: Stock, engine_client: Any, state: Any, args: Any, *others: Any, **kwargs: Any) -> None:
    """`stock` sets up a server's routes. The engine has started by then, so its workers know their kernels."""
    await stock(engine_client, state, args, *others, **kwargs)
    config = engine_client.vllm_config
    if not is_requested(config) or args.disable_log_stats:
        return
    facts, *_ = await engine_client.collective_rpc("snug_facts")
    labels = {"model_name": config.model_config.served_model_name, **facts}
    text = "What snug runs: its version, the guard's mode, the formats, the kernels and the calibration. Always 1."
    # Prometheus' own kind of metric for this does not work across several API servers.
    gauge = prometheus_client.Gauge("vllm:snug_info", text, list(labels), multiprocess_mode="mostrecent")
    gauge.labels(**labels).set(1)
