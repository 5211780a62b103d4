"""The text that `--data` names, as sequences of tokens."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import msgspec

CACHE_TOKENS = 16_384  # Enough for the cache's statistics.

Document = str | list[dict[str, Any]]
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_ONE_LINE = 'write one object on each line, with either "text" or "messages"'


class _Record(msgspec.Struct):
    text: str | None = None
    messages: list[dict[str, Any]] | None = None


class Sampling(NamedTuple):
    path: Path
    tokens: int  # Rounded up to a whole sequence.
    length: int  # Of a sequence, at most.
    trust_remote_code: bool


def _lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by number."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"Cannot read {path} ({error.strerror}); give --data a text or JSON Lines file.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}, is not UTF-8; save the file as UTF-8.") from None
    if number := next((number for number, line in enumerate(lines, 1) if "\0" in line), 0):
        raise ValueError(f"{path}, line {number}, has a NUL byte; save the file as UTF-8.")
    return {number: line.rstrip() for number, line in enumerate(lines, 1) if line.strip()}


def _record(line: str) -> Document:
    record = msgspec.json.decode(line, type=_Record)
    if (record.text is None) == (record.messages is None):
        raise ValueError(f'it has {"neither" if record.text is None else "both"} of "text" and "messages"')
    for message in record.messages or ():
        if not isinstance(message.get("role"), str) or not (message.keys() & {"content", "tool_calls"}):
            raise ValueError('a message lacks "role" or "content"')
    return record.text or record.messages or ""


def read_documents(path: Path) -> dict[int, Document]:
    """By the line on which each begins. Plain text is one document."""
    lines, documents = _lines(path), {}
    is_plain = path.suffix.lower() not in _JSON_LINES
    for number, line in lines.items():
        try:
            documents[number] = _record(line)
        except ValueError as error:
            if is_plain:
                return {min(lines): "\n".join(lines.values())}
            raise ValueError(f"{path}, line {number}: {error}; {_ONE_LINE}.") from None
        if is_plain:
            raise ValueError(f"{path}, line {number}, is JSON, but the file's name says plain text; end it in .jsonl.")
    if not any(documents.values()):
        raise ValueError(f"{path} holds no text; give --data a file like your traffic.")
    return documents


def _tokenizer(model: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{model} has code of its own; if you trust it, pass --trust-remote-code.") from None
        raise ValueError(f"Cannot load the tokenizer of {model} ({error}); download it again.") from None


def read_pieces(model: str, sampling: Sampling) -> list[list[int]]:
    """Every document, cut to the length, in a seeded order. Each piece begins as a prompt would."""
    documents, tokenizer = read_documents(sampling.path), _tokenizer(model, sampling.trust_remote_code)
    opening = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    pieces, step = [], sampling.length - len(opening)
    for number, document in documents.items():
        try:
            text = document if isinstance(document, str) else tokenizer.apply_chat_template(document, tokenize=False)
        except (ValueError, TypeError, jinja2.TemplateError) as error:
            cause = f"the model's chat template does not take these messages ({error})"
            raise ValueError(f'{sampling.path}, line {number}: {cause}; mend them, or use "text".') from None
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        first = len(opening) if tokens[:1] == opening else 0
        pieces += [opening + tokens[start : start + step] for start in range(first, len(tokens), step)]
    random.Random(0).shuffle(pieces)
    return pieces


def read_rows(model: str, sampling: Sampling) -> list[list[int]]:
    """Sequences of one length. A short piece is followed by the next."""
    rows: list[list[int]] = [[]]
    for piece in read_pieces(model, sampling):
        rows[-1] += piece[: sampling.length - len(rows[-1])]
        if len(rows[-1]) == sampling.length:
            rows.append([])
    if len(rows) == 1:
        raise ValueError(f"{sampling.path} holds only {len(rows[0])} tokens; give more, or lower --sample-length.")
    return rows[:-1][: -(-sampling.tokens // sampling.length)]
