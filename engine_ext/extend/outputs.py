"""The base of the classes that add something of snug's to a step's output."""

from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput


class WrappedOutput(AsyncModelRunnerOutput):
    """A subclass sets `output` to vLLM's own, which may be ready or still on its way from the device."""

    output: ModelRunnerOutput | AsyncModelRunnerOutput

    def get_kv_connector_output(self) -> Any:
        if isinstance(self.output, AsyncModelRunnerOutput):
            return self.output.get_kv_connector_output()
        return self.output.kv_connector_output
