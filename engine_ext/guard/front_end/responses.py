"""The Responses API for a stopped request: its status becomes `failed`, and its stream ends with an error event.

By itself, vLLM would cut such a stream short, and leave a background response `queued` for ever.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NoReturn

from openai.types import responses as openai
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.exceptions import GenerationError

_ERROR_CODE = "server_error"  # The API has a fixed list of codes.


class ResponseFailedEvent(openai.ResponseFailedEvent):
    """OpenAI's event, with vLLM's type of response."""

    response: ResponsesResponse


class FailingResponses(OpenAIServingResponses):
    """Goes over the server's own object for this API. A stop reaches it as a `GenerationError`."""

    def _convert_generation_error_to_streaming_response(self, e: GenerationError) -> NoReturn:
        """vLLM would turn it into a chat stream's error, which is not an event of this API."""
        raise e

    async def responses_stream_generator(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        num_sent = 0
        try:
            async with aclosing(super().responses_stream_generator(request, *args, **kwargs)) as events:
                async for event in events:
                    if event.type == "response.created":
                        response = event.response
                    yield event
                    num_sent += 1
        except GenerationError as error:
            failed = await self._fail(request, response, error)
            yield ResponseFailedEvent(type="response.failed", sequence_number=num_sent, response=failed)
            yield self._error_event(error, sequence_number=num_sent + 1)

    def _error_event(self, error: GenerationError, sequence_number: int) -> openai.ResponseErrorEvent:
        """OpenAI's clients raise only at an event with the key `error`, so it has that beside the API's own fields."""
        event = openai.ResponseErrorEvent(
            type="error", sequence_number=sequence_number, code=_ERROR_CODE, message=str(error)
        )
        details = self.create_error_response(error).error.model_dump()
        return event.model_copy(update={"error": details})

    async def responses_background_stream_generator(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """Ends at an error, where vLLM would go on waiting for an event that says `completed` or `incomplete`."""
        async with aclosing(super().responses_background_stream_generator(*args, **kwargs)) as events:
            async for event in events:
                yield event
                if event.type == "error":
                    return

    async def _run_background_request(self, request: ResponsesRequest, *args: Any, **kwargs: Any) -> None:
        try:
            await super()._run_background_request(request, *args, **kwargs)
        except GenerationError as error:
            await self._fail(request, self.response_store[request.request_id], error)

    async def _fail(
        self, request: ResponsesRequest, response: ResponsesResponse, error: GenerationError
    ) -> ResponsesResponse:
        """Returns the failed response, and stores it as vLLM stores one that has completed."""
        details = {"code": _ERROR_CODE, "message": str(error)}
        failed = response.model_copy(update={"status": "failed", "error": details})
        if request.store:
            async with self.response_store_lock:
                stored = self.response_store.get(failed.id)
                if stored is None or stored.status != "cancelled":
                    self.response_store[failed.id] = failed
        return failed
