"""Times the guard's own code, without the vLLM methods that it extends."""

from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

from engine_ext.guard.executor import PendingCheckedOutput
from engine_ext.guard.metrics import GuardMetrics


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()  # Of a timed method, and from one: each leaves some overhead there.
        self._open: list[list[Any]] = [["", 0.0]]

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            entry: list[Any] = [part, 0.0]  # With the time of the timed calls inside it.
            self._open.append(entry)
            started = perf_counter()
            result = function(*args, **kwargs)
            taken = perf_counter() - started
            self._open.pop()
            self.seconds[part] += taken - entry[1]
            self.calls[self._open[-1][0]] += 1
            self._open[-1][1] += perf_counter() - started
            return result

        return call

    def overhead(self) -> float:
        """What a timed method is charged for each timed one that it calls."""
        inner = self.timed("inner", lambda: None)
        self.timed("with", lambda: [inner() for _ in range(20000)])()
        self.timed("without", lambda: [(lambda: None)() for _ in range(20000)])()
        return (self.seconds["with"] - self.seconds["without"]) / 20000

    def attach(self, scheduler: Any, worker: Any) -> None:
        manager = scheduler.kv_cache_manager
        parts = {
            "scheduler": (scheduler, manager.block_pool, *manager.coordinator.single_type_managers),
            "worker": (worker, worker.model_runner),
        }
        for part, instances in parts.items():
            for kind in set(map(type, instances)):
                mixin, stock = kind.__bases__
                for name in vars(mixin):
                    if not name.startswith("__") and callable(getattr(stock, name, None)):
                        setattr(mixin, name, self.timed(part, getattr(mixin, name)))
                        setattr(stock, name, self.timed("vLLM", getattr(stock, name)))
        PendingCheckedOutput.get_output = self.timed("worker", PendingCheckedOutput.get_output)  # type: ignore[method-assign]
        GuardMetrics.record = self.timed("metrics", GuardMetrics.record)  # type: ignore[method-assign]

    def reset(self) -> None:
        self.seconds.clear()
        self.calls.clear()
