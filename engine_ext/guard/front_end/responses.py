"""The Responses API for a stopped request: its status becomes `failed`, and its stream ends with an error event.

vLLM cuts such a stream short, and leaves a background response `queued` for ever.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NoReturn

from openai.types import responses as openai
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.exceptions import GenerationError

_CODE = "server_error"  # The API has a fixed list of them.


class ResponseFailedEvent(openai.ResponseFailedEvent):
    response: ResponsesResponse


class FailingResponses(OpenAIServingResponses):
    def _convert_generation_error_to_streaming_response(self, e: GenerationError) -> NoReturn:
        """vLLM would make a chat stream's error of it, which is no event of this API."""
        raise e

    async def responses_stream_generator(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        sent = 0
        try:
            async with aclosing(super().responses_stream_generator(request, *args, **kwargs)) as events:
                async for event in events:
                    if event.type == "response.created":
                        created = event.response
                    yield event
                    sent += 1
        except GenerationError as error:
            failed = await self._fail(request, created, error)
            yield ResponseFailedEvent(type="response.failed", sequence_number=sent, response=failed)
            yield self._error_event(error, sent + 1)

    def _error_event(self, error: GenerationError, sequence_number: int) -> openai.ResponseErrorEvent:
        """OpenAI's clients raise only at an event with the key `error`, so it has that beside the API's own fields."""
        event = openai.ResponseErrorEvent(type="error", sequence_number=sequence_number, code=_CODE, message=str(error))
        return event.model_copy(update={"error": self.create_error_response(error).error.model_dump()})

    async def responses_background_stream_generator(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """vLLM would wait on for an event that says `completed` or `incomplete`."""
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
        failed = response.model_copy(update={"status": "failed", "error": {"code": _CODE, "message": str(error)}})
        if request.store:
            async with self.response_store_lock:
                stored = self.response_store.get(failed.id)
                if stored is None or stored.status != "cancelled":
                    self.response_store[failed.id] = failed
        return failed
