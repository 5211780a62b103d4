"""How verdicts travel: beside a step's tokens, from every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from engine_ext.extend.outputs import WrappedOutput
from engine_ext.guard.messages import Verdict

_stock_fields = attrgetter(*(stock.name for stock in fields(ModelRunnerOutput)))


@dataclass(slots=True)
class CheckedOutput(ModelRunnerOutput):
    verdicts: list[Verdict] = field(default_factory=list)


class PendingCheckedOutput(WrappedOutput):
    """Reads the verdict where vLLM reads the tokens, so the worker goes on to its next step."""

    def __init__(self, output: ModelRunnerOutput | AsyncModelRunnerOutput, verdict: Callable[[], Verdict]) -> None:
        self.output, self.verdict = output, verdict

    def get_output(self) -> CheckedOutput:
        output = self.output.get_output() if isinstance(self.output, AsyncModelRunnerOutput) else self.output
        return CheckedOutput(*_stock_fields(output), [self.verdict()])


class _VerdictAggregator:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        result = self.stock.aggregate(outputs, output_rank=output_rank) if self.stock else outputs[output_rank]
        if isinstance(result, CheckedOutput):
            result.verdicts = [verdict for output in outputs for verdict in getattr(output, "verdicts", ())]
        return result


class GatheringExecutor:
    """For `MultiprocExecutor` and its subclasses, which collect every rank's reply when given an aggregator."""

    def collective_rpc(self, method: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if method in ("execute_model", "sample_tokens"):
            # Of the two aggregators this one runs last, and its result is the reply.
            kwargs["ec_output_aggregator"] = _VerdictAggregator(kwargs.get("ec_output_aggregator"))
        return super().collective_rpc(method, *args, **kwargs)  # type: ignore[misc]


class GatheringMultiprocExecutor(GatheringExecutor, MultiprocExecutor):
    pass
