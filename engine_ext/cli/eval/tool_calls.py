"""Requests that each call for one tool, and whether a reply is a well-formed call of it."""

import json
import re
from typing import Any, NamedTuple


class _Tool(NamedTuple):
    name: str
    description: str
    argument_types: dict[str, str]
    request: str  # It has a place for a city, and one for a number.

    def schema(self) -> dict[str, Any]:
        properties = {name: {"type": kind} for name, kind in self.argument_types.items()}
        return {"type": "object", "properties": properties, "required": list(properties)}


_TOOLS = (
    _Tool(
        "get_forecast",
        "Get the weather forecast for a city.",
        {"city": "string", "days": "integer"},
        "What will the weather be in {city} over the next {number} days?",
    ),
    _Tool(
        "book_table",
        "Book a table at a restaurant.",
        {"city": "string", "guests": "integer"},
        "Book a table for {number} people in {city}.",
    ),
    _Tool(
        "find_hotels",
        "Find hotels with free rooms.",
        {"city": "string", "nights": "integer"},
        "Find me a hotel in {city} for {number} nights.",
    ),
    _Tool(
        "send_parcel",
        "Send a parcel by post.",
        {"destination": "string", "kilograms": "number"},
        "Send a parcel of {number} kilograms to {city}.",
    ),
)
_CITIES = ("Oslo", "Lima", "Cairo", "Osaka", "Perth", "Quito", "Porto", "Delhi", "Accra", "Boston", "Hanoi")
_NUMBERS = range(2, 11)
# The three counts have no common factor, so this many requests all differ.
MAX_REQUESTS = len(_TOOLS) * len(_CITIES) * len(_NUMBERS)

_START_OF_JSON = re.compile(r"(\[\s*)?\{")
_END_OF_THINKING = "</think>"


def _tool_for(index: int) -> _Tool:
    return _TOOLS[index % len(_TOOLS)]


def chat_request(index: int) -> dict[str, Any]:
    """Every request offers all the tools."""
    text = _tool_for(index).request.format(city=_CITIES[index % len(_CITIES)], number=_NUMBERS[index % len(_NUMBERS)])
    functions = [{"name": tool.name, "description": tool.description, "parameters": tool.schema()} for tool in _TOOLS]
    return {
        "messages": [{"role": "user", "content": text}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "chat_template_kwargs": {"enable_thinking": False, "thinking": False},  # Templates know one or the other.
    }


def offers_the_tools(prompt_text: str) -> bool:
    """A chat template that knows nothing of tools leaves them out."""
    return all(tool.name in prompt_text for tool in _TOOLS)


def is_well_formed(index: int, reply: str, parser_name: str | None, tokenizer: Any) -> bool:
    """Whether the reply calls the request's tool, with arguments that its schema allows."""
    import jsonschema  # It is slow to import, and every command reads this module's limit.

    tool = _tool_for(index)
    reply = reply.rpartition(_END_OF_THINKING)[2]
    try:
        if parser_name is None:
            arguments = _arguments_as_json(tool, reply)
        else:
            arguments = _arguments_by_parser(index, reply, parser_name, tokenizer)
    except (json.JSONDecodeError, RecursionError):
        return False
    return jsonschema.Draft202012Validator(tool.schema()).is_valid(arguments)


def _arguments_as_json(tool: _Tool, reply: str) -> Any:
    """Most models write a list of calls, one call, or only its arguments as JSON, between marks of their own."""
    start = _START_OF_JSON.search(reply)
    if start is None or tool.name not in reply:
        return None
    value, _end = json.JSONDecoder().raw_decode(reply, start.start())
    call = value[0] if isinstance(value, list) else value
    if "name" not in call:
        return call
    if call["name"] != tool.name:
        return None
    return call.get("arguments", call.get("parameters"))


def _arguments_by_parser(index: int, reply: str, parser_name: str, tokenizer: Any) -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    request = ChatCompletionRequest.model_validate(chat_request(index))
    parser = ToolParserManager.get_tool_parser(parser_name)(tokenizer, request.tools)
    calls = parser.extract_tool_calls(reply, request).tool_calls
    if not calls or calls[0].function.name != _tool_for(index).name:
        return None
    return json.loads(calls[0].function.arguments)
