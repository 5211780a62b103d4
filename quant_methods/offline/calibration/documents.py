"""What a `--data` file holds: passages of text, and requests to a server. The file's format leaves no trace."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.offline.calibration.records.reader import read_records
from quant_methods.offline.calibration.records.record import Record
from quant_methods.offline.nesting import TOO_DEEP

# The fields of a request that decide its prompt. A data set may use any other name, such as "seed", in its own way.
_JSON_FIELDS = {"messages", "tools", "documents", "chat_template_kwargs", "response_format"}
_SWITCHES = {"add_generation_prompt", "continue_final_message", "add_special_tokens"}
_CHAT_FIELDS = _JSON_FIELDS | _SWITCHES | {"reasoning_effort", "chat_template"}
_COMPLETION_FIELDS = {"prompt", "add_special_tokens"}
_RECORD_FIELDS = _CHAT_FIELDS | {"text", "url", "body"}
_ADVICE = 'give each record "text", or a chat\'s "messages", or the "url" and "body" of vllm run-batch'


class Document(NamedTuple):
    place: str  # Where it is in the file, for error messages.
    content: str | dict[str, Any]  # A passage, or a request with either "messages" or "prompt".


def read_documents(path: Path, passage_length: int) -> Iterator[Document]:
    """Text is cut into passages of at most `passage_length` characters. A request stays whole."""
    records = read_records(path, _RECORD_FIELDS)
    for record in records:
        if isinstance(record, str):
            # The file is plain text, so all that follows is text too.
            for passage in _passages_of_file(record, map(str, records), passage_length):
                yield Document("its text", passage)
            return
        content = _checked_content(path, record)
        if isinstance(content, dict):
            yield Document(record.place, content)
        else:
            for passage in _passages([content], passage_length):
                yield Document(record.place, passage)


def _passages_of_file(first_chunk: str, later_chunks: Iterable[str], length: int) -> Iterator[str]:
    """Editors differ on the empty lines at a file's two ends, so those are left out."""
    chunks = itertools.chain([first_chunk.lstrip("\n")], later_chunks)
    previous = None
    for passage in _passages(chunks, length):
        if previous is not None:
            yield previous
        previous = passage
    if previous is not None:
        yield previous.rstrip()


def _passages(chunks: Iterable[str], length: int) -> Iterator[str]:
    """The passages are the same however the text is divided into chunks. One that is all white space is left out."""
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > length:
            end = _end_of_passage(text, earliest=start + length // 2, latest=start + length)
            passage = text[start:end]
            if not passage.isspace():
                yield passage
            start = end
        text = text[start:]
    if text.strip():
        yield text


def _end_of_passage(text: str, earliest: int, latest: int) -> int:
    """A passage ends after a line, or else before a word, because a token ends there too."""
    newline = text.rfind("\n", earliest, latest)
    if newline >= 0:
        return newline + 1
    space = text.rfind(" ", earliest, latest)
    if space >= 0:
        return space
    return latest


def _checked_content(path: Path, record: Record) -> str | dict[str, Any]:
    try:
        return _content(record.value)
    except RecursionError:
        raise ValueError(f"{path}, {record.place}: {TOO_DEEP}; remove the record.") from None
    except ValueError as error:
        raise ValueError(f"{path}, {record.place}: {error}; {_ADVICE}.") from None


def _content(record: Any) -> str | dict[str, Any]:
    """A record's text or request. An empty record gives an empty text."""
    if not isinstance(record, dict):
        raise ValueError("the record is not an object")
    text = record.get("text")
    messages = record.get("messages")
    if text is not None and messages is not None:
        raise ValueError('it has both "text" and "messages"')
    if messages == []:
        return ""
    if messages is not None:
        return _chat_request(record)
    if isinstance(text, str):
        return text
    if text is not None:
        raise ValueError('its "text" is not a string')
    if record.get("body") is not None and record.get("url") is not None:
        return _batch_request(record["url"], _parsed("body", record["body"]))
    if "text" in record or "messages" in record:
        return ""  # The field is null, which is how a table's empty cell is saved.
    raise ValueError('it has neither of "text" and "messages"')


def _batch_request(url: Any, body: Any) -> dict[str, Any]:
    """The request in one line of a file for `vllm run-batch`."""
    if not isinstance(body, dict):
        raise ValueError('its "body" is not an object')
    if url == "/v1/chat/completions":
        return _chat_request(body)
    if url != "/v1/completions":
        raise ValueError(f"it is a request to {url!r:.60}, not to /v1/chat/completions or /v1/completions")
    if not body.get("prompt"):
        raise ValueError('its "body" has no "prompt"')
    return _given_fields(body, _COMPLETION_FIELDS)


def _chat_request(record: dict[str, Any]) -> dict[str, Any]:
    """Checks only the outline of a chat. vLLM checks the rest, in the chats that are drawn."""
    request = _given_fields(record, _CHAT_FIELDS)
    messages = request.get("messages")
    if not isinstance(messages, list):
        raise ValueError('its "messages" is not a list')
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        raise ValueError('a message lacks "role"')
    return request


def _given_fields(record: dict[str, Any], fields: set[str]) -> dict[str, Any]:
    given = {}
    for name, value in record.items():
        if name in fields and value is not None:
            given[name] = _parsed(name, value) if name in _JSON_FIELDS else value
    return given


def _parsed(name: str, value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f'its "{name}" is text, but not JSON ({error})') from None
