"""A base for what snug adds to a step's output, which vLLM may have ready or still on its way from the device."""

from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput


class WrappedOutput(AsyncModelRunnerOutput):
    output: ModelRunnerOutput | AsyncModelRunnerOutput

    def get_kv_connector_output(self) -> Any:
        if isinstance(self.output, AsyncModelRunnerOutput):
            return self.output.get_kv_connector_output()
        return self.output.kv_connector_output
