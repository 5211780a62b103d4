"""How verdicts travel: beside a step's tokens, from every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from engine_ext.extend.outputs import WrappedOutput
from engine_ext.guard.messages import Verdict

_stock_values = attrgetter(*(stock_field.name for stock_field in fields(ModelRunnerOutput)))


@dataclass(slots=True)
class CheckedOutput(ModelRunnerOutput):
    verdicts: list[Verdict] = field(default_factory=list)


def verdicts_in(output: object) -> list[Verdict]:
    """Empty if a worker or an executor has dropped them, which the scheduler takes for a violation."""
    return output.verdicts if isinstance(output, CheckedOutput) else []


class PendingCheckedOutput(WrappedOutput):
    """Reads the verdict where vLLM reads the tokens, so the worker goes on to its next step."""

    def __init__(self, output: ModelRunnerOutput | AsyncModelRunnerOutput, read_verdict: Callable[[], Verdict]) -> None:
        self.output = output
        self.read_verdict = read_verdict

    def get_output(self) -> CheckedOutput:
        output = self.output
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        return CheckedOutput(*_stock_values(output), [self.read_verdict()])


class _VerdictAggregator:
    """Gives the one output that vLLM keeps the verdicts of all."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        result = self.stock.aggregate(outputs, output_rank=output_rank) if self.stock else outputs[output_rank]
        if isinstance(result, CheckedOutput):
            result.verdicts = [verdict for output in outputs for verdict in verdicts_in(output)]
        return result


class GatheringExecutor:
    """For `MultiprocExecutor` and its subclasses, which collect every rank's reply when given an aggregator."""

    def collective_rpc(self, method: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if method in ("execute_model", "sample_tokens"):
            # Of vLLM's two aggregators this one runs last, and its result is the reply.
            kwargs["ec_output_aggregator"] = _VerdictAggregator(kwargs.get("ec_output_aggregator"))
        return super().collective_rpc(method, *args, **kwargs)  # type: ignore[misc]


class GatheringMultiprocExecutor(GatheringExecutor, MultiprocExecutor):
    pass
