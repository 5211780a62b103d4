"""How verdicts travel: beside a step's tokens, from every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from operator import attrgetter
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from engine_ext.extend.outputs import WrappedOutput
from engine_ext.guard.messages import Verdict, update_of

_stock_values = attrgetter(*(stock_field.name for stock_field in fields(ModelRunnerOutput)))


@dataclass(slots=True)
class CheckedOutput(ModelRunnerOutput):
    verdicts: list[Verdict] = field(default_factory=list)


def verdicts_in(output: object) -> list[Verdict]:
    """Empty if a worker or an executor has dropped them, which the scheduler takes for a violation."""
    if isinstance(output, Verdict):
        return [output]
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


class PendingLoneVerdict(PendingCheckedOutput):
    """The reply of a rank whose output vLLM would not ask for. The engine then need not unpickle that."""

    def get_output(self) -> Any:
        return self.read_verdict()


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

    vllm_config: VllmConfig

    def collective_rpc(self, method: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if method == "execute_model":
            (scheduler_output,) = kwargs["args"]
            update = update_of(scheduler_output)
            vllm_gathers = kwargs.get("kv_output_aggregator") or kwargs.get("ec_output_aggregator")
            if update is not None and not vllm_gathers:
                update.output_rank = kwargs["unique_reply_rank"]
            brings_verdicts = not (scheduler_output.total_num_scheduled_tokens and self._samples)
        else:
            brings_verdicts = method == "sample_tokens"
        if brings_verdicts:
            # Of vLLM's two aggregators this one runs last, and its result is the reply.
            kwargs["ec_output_aggregator"] = _VerdictAggregator(kwargs.get("ec_output_aggregator"))
        return super().collective_rpc(method, *args, **kwargs)  # type: ignore[misc]

    @cached_property
    def _samples(self) -> bool:
        """Whether `sample_tokens` follows a step with tokens, and brings its output."""
        return self.vllm_config.model_config.runner_type != "pooling" and not self.vllm_config.is_mm_encoder_only


class GatheringMultiprocExecutor(GatheringExecutor, MultiprocExecutor):
    pass
