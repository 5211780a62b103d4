"""What a `--data` file holds: passages of text, and requests to a server. The file's format leaves no trace."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quant_methods.offline.calibration.records import Record, read_records
from quant_methods.offline.nesting import TOO_DEEP

# The fields of a request that decide its prompt. A data set may use any other name, such as "seed", in its own way.
_JSON_FIELDS = {"messages", "tools", "documents", "chat_template_kwargs", "response_format"}
_SWITCHES = {"add_generation_prompt", "continue_final_message", "add_special_tokens"}
_CHAT_FIELDS = _JSON_FIELDS | _SWITCHES | {"reasoning_effort", "chat_template"}
_COMPLETION_FIELDS = {"prompt", "add_special_tokens"}
_FIELDS = _CHAT_FIELDS | {"text", "url", "body"}
_ADVICE = 'give each record "text", or a chat\'s "messages", or the "url" and "body" of vllm run-batch'


class Document(NamedTuple):
    place: str  # For messages.
    content: str | dict[str, Any]  # A passage, or a request with either "messages" or "prompt".


def read_documents(path: Path, passage_length: int) -> Iterator[Document]:
    """Text is cut into passages of at most that many characters."""
    records = read_records(path, _FIELDS)
    for record in records:
        if isinstance(record, str):
            for passage in _plain_text(record, map(str, records), passage_length):
                yield Document("its text", passage)
            return
        content = _checked_content(path, record)
        if isinstance(content, dict):
            yield Document(record.place, content)
        else:
            for passage in _passages([content], passage_length):
                yield Document(record.place, passage)


def _plain_text(start: str, rest: Iterable[str], length: int) -> Iterator[str]:
    """Editors differ on the empty lines at a file's two ends, so those are left out."""
    passages = _passages(itertools.chain([start.lstrip("\n")], rest), length)
    for passage, following in itertools.pairwise(itertools.chain(passages, [""])):
        yield passage if following else passage.rstrip()


def _passages(blocks: Iterable[str], length: int) -> Iterator[str]:
    """The same, however the text is divided into blocks. One that is all white space is left out."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > length:
            end = _end_of_passage(text, start + length // 2, start + length)
            if not text[start:end].isspace():
                yield text[start:end]
            start = end
        text = text[start:]
    if text.strip():
        yield text


def _end_of_passage(text: str, earliest: int, latest: int) -> int:
    """After a line or else before a word, where a token ends too."""
    if (newline := text.rfind("\n", earliest, latest)) >= 0:
        return newline + 1
    if (space := text.rfind(" ", earliest, latest)) >= 0:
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
    if not isinstance(record, dict):
        raise ValueError("the record is not an object")
    text, messages = record.get("text"), record.get("messages")
    if text is not None and messages is not None:
        raise ValueError('it has both "text" and "messages"')
    if messages == []:
        return ""
    if messages is not None:
        return _chat(record)
    if isinstance(text, str):
        return text
    if text is not None:
        raise ValueError('its "text" is not a string')
    if record.get("body") is not None and record.get("url") is not None:
        return _batch_request(record["url"], _parsed("body", record["body"]))
    if "text" in record or "messages" in record:
        return ""  # Null, which is how a table's empty cell is saved.
    raise ValueError('it has neither of "text" and "messages"')


def _batch_request(url: Any, body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise ValueError('its "body" is not an object')
    if url == "/v1/chat/completions":
        return _chat(body)
    if url != "/v1/completions":
        raise ValueError(f"it is a request to {url!r:.60}, not to /v1/chat/completions or /v1/completions")
    if not body.get("prompt"):
        raise ValueError('its "body" has no "prompt"')
    return _given(body, _COMPLETION_FIELDS)


def _chat(record: dict[str, Any]) -> dict[str, Any]:
    """vLLM checks the rest, in the chats that are drawn."""
    request = _given(record, _CHAT_FIELDS)
    messages = request.get("messages")
    if not isinstance(messages, list):
        raise ValueError('its "messages" is not a list')
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        raise ValueError('a message lacks "role"')
    return request


def _given(record: dict[str, Any], fields: set[str]) -> dict[str, Any]:
    given = {name: value for name, value in record.items() if name in fields and value is not None}
    return {name: _parsed(name, value) if name in _JSON_FIELDS else value for name, value in given.items()}


def _parsed(name: str, value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f'its "{name}" is text, but not JSON ({error})') from None
