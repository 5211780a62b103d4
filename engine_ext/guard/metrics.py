"""The guard's metrics, from the scheduler to vLLM's own Prometheus registry.

`SchedulerStats` has no field for a plugin. The counts ride in one of its dictionaries, and our logger, which runs
first, takes them out again.
"""

from collections import Counter

import prometheus_client
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from engine_ext.guard.messages import RULES
from quant_methods.options import read_options

# These names are public, and call a block a page.
CHECKED = "snug_pages_checked"
CHECKSUMMED = "snug_pages_checksummed"
ABORTED = "snug_requests_aborted"
RECOMPUTED = "snug_requests_recomputed"
VERIFIED = "snug_handoff_pages_verified"
UNVERIFIED = "snug_pages_unverified"
VIOLATIONS = {rule: f"snug_violations:{rule}" for rule in RULES}
_STAGING_PARTS = "snug_staging_usage"  # vLLM's dictionary holds whole numbers, so this is in parts of _WHOLE.
_WHOLE = 1_000_000

_COUNTERS = {
    CHECKED: "Blocks whose tags the cache guard has checked, once for each step and request that read them.",
    CHECKSUMMED: "Blocks whose every byte the cache guard has compared with its checksums.",
    ABORTED: "Requests that the cache guard has ended with an error.",
    RECOMPUTED: "Requests whose cache the guard has rebuilt.",
    VERIFIED: "Blocks from a prefill pool that matched their checksums.",
    UNVERIFIED: "Blocks that a KV connector has loaded without checksums, and that the guard took on trust.",
}


def attach(stats: SchedulerStats, counts: Counter[str], staging_usage: float) -> None:
    """Moves the counts, so each is sent once."""
    stats.num_kv_fetch_reqs_by_stage.update(counts)
    stats.num_kv_fetch_reqs_by_stage[_STAGING_PARTS] = int(staging_usage * _WHOLE)
    counts.clear()


class GuardMetrics(AggregateStatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        """Make it after vLLM's Prometheus logger, which unregisters every metric that is named like its own."""
        labels = ["model_name", "engine"]
        counters = {name: prometheus_client.Counter(f"vllm:{name}", text, labels) for name, text in _COUNTERS.items()}
        violations = prometheus_client.Counter(
            "vllm:snug_violations", "Failed checks, once for each request and rank.", [*labels, "rule"]
        )
        staging = prometheus_client.Gauge(
            "vllm:snug_staging_usage_perc",
            "The share of a prefill pool's staging buffer that is in use. 1 means all of it.",
            labels,
            multiprocess_mode="mostrecent",
        )

        # Every series starts at zero, so that an alert sees its first increase.
        model = vllm_config.model_config.served_model_name
        self._staging = {engine: staging.labels(model, engine) for engine in engine_indexes}
        self._has_staging = read_options(vllm_config.additional_config).role == "prefill"
        self._series = {}  # By engine, and by the key under which the scheduler counts.
        for engine in engine_indexes:
            series = {name: counter.labels(model, engine) for name, counter in counters.items()}
            for rule, key in VIOLATIONS.items():
                series[key] = violations.labels(model, engine, rule)
            self._series[engine] = series

    def record(
        self, scheduler_stats: SchedulerStats | None, *args: object, engine_idx: int = 0, **kwargs: object
    ) -> None:
        if scheduler_stats is None:
            return
        carried = scheduler_stats.num_kv_fetch_reqs_by_stage
        if _STAGING_PARTS not in carried:  # These statistics did not come through `attach`.
            return
        staging_parts = carried.pop(_STAGING_PARTS)
        if self._has_staging:
            self._staging[engine_idx].set(staging_parts / _WHOLE)
        series = self._series[engine_idx]
        for key in carried.keys() & series.keys():
            series[key].inc(carried.pop(key))

    def log_engine_initialized(self) -> None:
        """The worker's start-up message says what is on."""
