"""Times the guard's own code, without the vLLM methods that it extends."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from engine_ext.guard.executor import PendingCheckedOutput
from engine_ext.guard.front_end.endings import HoldingOutputProcessor
from engine_ext.guard.metrics import GuardMetrics
from engine_ext.guard.scheduler.allocation import TaggingBlockPool, TaggingManager
from engine_ext.guard.scheduler.endings import EndingScheduler
from engine_ext.guard.scheduler.recovery import RecoveringScheduler
from engine_ext.guard.scheduler.scheduler import GuardedScheduler
from engine_ext.guard.scheduler.stops import StoppingScheduler
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.worker import GuardedWorker


@dataclass(slots=True)
class _OpenCall:
    part: str
    inner_seconds: float = 0.0  # Of the timed calls inside it.


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()  # The timed calls that each part makes. Each leaves some overhead there.
        self._open = [_OpenCall("")]

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            own = _OpenCall(part)
            self._open.append(own)
            started = perf_counter()
            result = function(*args, **kwargs)
            taken = perf_counter() - started
            self._open.pop()
            caller = self._open[-1]
            self.seconds[part] += taken - own.inner_seconds
            self.calls[caller.part] += 1
            caller.inner_seconds += perf_counter() - started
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
        self._time_overrides("scheduler", [GuardedScheduler, EndingScheduler, StoppingScheduler], [scheduler])
        self._time_overrides("scheduler", [TaggingBlockPool], [manager.block_pool])
        self._time_overrides("scheduler", [TaggingManager], manager.coordinator.single_type_managers)
        self._time_overrides("worker", [GuardedWorker], [worker])
        self._time_overrides("worker", [RecordingRunner], [worker.model_runner])
        PendingCheckedOutput.get_output = self.timed("worker", PendingCheckedOutput.get_output)  # type: ignore[method-assign]
        self._time_overrides("front end", [HoldingOutputProcessor], [object.__new__(HoldingOutputProcessor)])
        GuardMetrics.record = self.timed("metrics", GuardMetrics.record)  # type: ignore[method-assign]

    def _time_overrides(self, part: str, mixins: list[type], instances: Iterable[object]) -> None:
        """Charges each of the mixins' overrides to `part`, and the method that it extends to vLLM.

        `mixins` are in the order of a call, and of two overrides the outer one's time covers the inner.
        """
        stocks = {type(instance).__bases__[-1] for instance in instances}  # What snug has extended.
        stocks = {
            next(base for base in stock.__mro__ if base not in (*mixins, RecoveringScheduler)) for stock in stocks
        }
        outermost = {name: mixin for mixin in reversed(mixins) for name in vars(mixin)}
        for name, mixin in outermost.items():
            extended = [stock for stock in stocks if callable(getattr(stock, name, None))]
            if name.startswith("__") or not extended:
                continue
            setattr(mixin, name, self.timed(part, getattr(mixin, name)))
            for stock in extended:
                setattr(stock, name, self.timed("vLLM", getattr(stock, name)))

    def reset(self) -> None:
        self.seconds.clear()
        self.calls.clear()
