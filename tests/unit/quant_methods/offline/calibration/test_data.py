"""From a file, as people save it, to samples."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from quant_methods.offline.calibration import prompts
from quant_methods.offline.calibration.data import DrawnDocuments, Sampling

from rig.models.checkpoints import random_tokens, tiny_config
from rig.models.texts import BOS, add_tokenizer, add_verbatim_tokenizer, read_pieces, verbatim

CHAT = [{"role": "user", "content": "w8 w9"}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
RECORDS = [
    {"text": 'One, "two"; é\u2028\n\n\tthree '},
    {"messages": [*CHAT, {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": [TOOL]},
    {"text": "A long line. " * 8000},  # It makes several passages, and is longer than a chunk.
    {"messages": CHAT},
]
NESTED = "[" * 100_000 + "]" * 100_000


@pytest.fixture(scope="module", autouse=True)
def one_prompter_for_each_model():
    """Loading a tokenizer and vLLM's renderer would take most of each test's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompts, "Prompter", functools.cache(prompts.Prompter))
        yield


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A model with a token for each word."""
    folder = tmp_path_factory.mktemp("words")
    tiny_config("moe").save_pretrained(folder)
    return add_tokenizer(folder)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A model with a token for each byte."""
    folder = tmp_path_factory.mktemp("letters")
    tiny_config("moe").save_pretrained(folder)
    return add_verbatim_tokenizer(folder)


def read_rows(model, sampling):
    return DrawnDocuments(sampling).rows(model)


def saved(folder, name, content, tokens=100, length=4):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Sampling(folder / name, tokens, length, False)


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(records, **dialect):
    output = io.StringIO()
    writer = csv.DictWriter(output, ["id", "text", "messages", "tools"], **dialect)
    writer.writeheader()
    for number, record in enumerate(records):
        cells = {key: value if key == "text" else json.dumps(value) for key, value in record.items()}
        writer.writerow(cells | {"id": number})
    return output.getvalue()


def as_parquet(records):
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    output = io.BytesIO()
    pyarrow.parquet.write_table(table, output)
    return output.getvalue()


def as_batch(records):
    lines = []
    for record in records:
        if "messages" in record:
            body = record | {"model": "any"}
            lines.append({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
        else:
            lines.append(record)
    return as_lines(lines)


SAVED_AS = {
    "windows.jsonl": lambda records: "\ufeff" + as_lines(records).replace("\n", " \r\n\r\n"),
    "lines.jsonl.gz": lambda records: gzip.compress(as_lines(records).encode()),
    "lines.JSONL.bz2": lambda records: bz2.compress(as_lines(records).encode()),
    "lines.xz": lambda records: lzma.compress(as_lines(records).encode()),
    "lines.log": as_lines,
    "array.json": json.dumps,
    "array.txt": lambda records: json.dumps(records, indent=2),
    "from-jq.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "nulls.jsonl": lambda records: as_lines(dict.fromkeys(["text", "messages", "tools"]) | one for one in records),
    "metadata.jsonl": lambda records: as_lines(record | {"seed": "x", "prompt": "y"} for record in records),
    "empty.jsonl": lambda records: as_lines([{"text": None}, {"text": ""}, {"messages": []}, *records]),
    "reordered.jsonl": lambda records: as_lines(records).replace(
        '{"role": "user", "content": "w8 w9"}', '{"content": "w8 w9", "remarks": "none", "role": "user"}'
    ),
    "batch.jsonl": as_batch,
    "table.csv": as_csv,
    "excel.csv": lambda records: "\ufeff" + as_csv(records, delimiter=";").replace("id;text", "ID; Text") + ";;;\r\n",
    "table.tsv": lambda records: as_csv(records, delimiter="\t"),
    "table.txt": lambda records: as_csv(records, quoting=csv.QUOTE_ALL),
    "table.parquet": as_parquet,
}


@pytest.fixture(scope="module")
def expected(letters, tmp_path_factory):
    pieces = read_pieces(letters, saved(tmp_path_factory.mktemp("data"), "a.jsonl", as_lines(RECORDS), 10**6, 256))
    assert RECORDS[0]["text"] in verbatim(letters, pieces)
    return pieces


@pytest.mark.parametrize("name", SAVED_AS)
def test_same_records_give_the_same_tokens_however_they_were_saved(letters, expected, tmp_path, name):
    assert read_pieces(letters, saved(tmp_path, name, SAVED_AS[name](RECORDS), 10**6, 256)) == expected


@pytest.mark.parametrize("form", ["{}\n\n \n{}", "\ufeff{}\r\n\r\n \r\n{}\r\n", "\n\n{}\r\r \r{}\n  \n"])
@pytest.mark.parametrize("start", ["[1] é", "{{Infobox", "Messages", "Text, as it is written, has commas."])
def test_plain_text_keeps_its_blank_lines(letters, tmp_path, form, start):
    pieces = read_pieces(letters, saved(tmp_path, "a.txt", form.format(start, "  b"), length=100))
    assert verbatim(letters, pieces) == [f"{start}\n\n \n  b"]


def test_json_is_read_whole_wherever_a_chunk_ends(letters, tmp_path):
    record = '{"id": [-1.5e+3, true, null, -Infinity], "text": "a\\n\\ud83d\\ude00"},'
    for cut in range(len(record) + 1):
        content = "[".ljust(65_536 - cut) + record + '{"text": "b"}]'
        pieces = read_pieces(letters, saved(tmp_path, "a.json", content, length=100))
        assert sorted(verbatim(letters, pieces)) == ["a\n\U0001f600", "b"]


def test_long_text_loses_nothing_and_is_cut_alike_in_a_record(letters, tmp_path):
    text = "".join(f"{number} {'word ' * (number % 7000)}\n\n" for number in range(0, 70_000, 3001)) + "x" * 40_000
    plain = read_pieces(letters, saved(tmp_path, "a.txt", text, 10**6, 512))
    assert sorted("".join(verbatim(letters, plain))) == sorted(text)
    assert plain == read_pieces(letters, saved(tmp_path, "a.json", json.dumps({"text": text}), 10**6, 512))


@pytest.mark.parametrize("table", ['id, text\n1, " a, b"\n2, c', 'id,text\n1," a, b"\n2,c', "text\tid\n a, b\t1\nc\t2"])
def test_space_after_a_delimiter_is_text_unless_the_header_has_it_too(letters, tmp_path, table):
    pieces = read_pieces(letters, saved(tmp_path, "a.csv", table, length=100))
    assert sorted(verbatim(letters, pieces)) == [" a, b", "c"]


def word_lines(count):
    """Line by line, the word rises from w4 to w203."""
    return [f"w{4 + 200 * line // count} " * 250 for line in range(count)]


LARGE = {
    "a.txt": "\n".join,
    "one-line.txt": "".join,
    "a.jsonl": lambda lines: as_lines({"text": line} for line in lines),
    "one-line.json": lambda lines: json.dumps([{"text": line} for line in lines]),
    "a.csv": lambda lines: "\n".join(["text", *lines]),
    "a.parquet": lambda lines: as_parquet([{"text": line} for line in lines]),
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_follows_the_tokens_and_samples_come_from_all_of_the_file(words, tmp_path, name):
    read_rows(words, saved(tmp_path, name, LARGE[name](word_lines(10)), 1024, 16))  # For the imports.
    sampling = saved(tmp_path, name, LARGE[name](word_lines(20_000)), 1024, 16)
    tracemalloc.start()
    try:
        rows = read_rows(words, sampling)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000  # The text has 22 million characters.
    assert {(row[1] - 4) // 50 for row in rows} == {0, 1, 2, 3}
    assert rows == read_rows(words, sampling)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3: the record is not JSON"),
    ("a.jsonl", '{"text": "a\n{"text": "b"}', "line 1: the record is not JSON"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2, is not JSON .*lacks a comma or its end"),
    ("a.jsonl", '{"prompt": "a"}', 'line 1: it has neither of "text" and "messages"'),
    ("a.txt", '\n[\n{"question": "a"}]', 'line 3: it has neither of "text" and "messages"'),
    ("a.txt", '["a", "b"]', "line 1: the record is not an object"),
    ("a.jsonl", '{"text": "a", "messages": []}', "line 1: it has both"),
    ("a.jsonl", '{"text": 5}', 'line 1: its "text" is not a string'),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: it has half of a surrogate pair"),
    ("a.jsonl", '{"messages": [{"from": "human", "value": "a"}]}', 'line 1: a message lacks "role"'),
    ("a.jsonl", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "line 1: it is a request to '/v1/embeddings'"),
    ("a.jsonl", json.dumps({"messages": [{"role": "user", "content": [IMAGE]}]}), "line 1: .* not text"),
    ("a.jsonl", '\n{"messages": [{"role": "user", "content": 5}]}', "line 2: vLLM does not take this request"),
    ("a.jsonl", json.dumps({"messages": [CHAT[0] | {"content": "a" * 2_000_001}]}), "more than 2,000,000 characters"),
    ("a.jsonl", f'{{"text": "a", "id": {NESTED}}}', "line 1: its brackets are nested"),
    ("a.jsonl", f'{{"messages": [{{"role": "user", "content": {"[" * 200}{"]" * 200}}}]}}', "brackets are nested"),
    ("a.txt", NESTED, "line 1: its brackets are nested"),
    ("a.csv", f"messages\n{NESTED}", "line 2: its brackets are nested"),
    ("a.csv", "question,answer\na,b", "has no column \"text\" or \"messages\", only 'question', 'answer'"),
    ("a.csv", "text\na, b", "line 2, has more cells than the header"),
    ("a.csv", 'text\na\n"b\nc', "line 3, is not CSV"),
    ("a.parquet", as_parquet([{"content": "a"}]), "has no column .* only 'content'"),
    ("a.parquet", as_parquet([{"text": "a"}])[:-9], "is damaged, or not what its name says"),
    ("a.txt.gz", gzip.compress(b"abc")[:-9], "is damaged, or not what its name says"),
    ("a.txt", gzip.compress(b"abc"), "must be .gz, .* and named so"),
    ("a.txt", "a\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
    ("a.txt", "a".encode("utf-16"), "line 1, is not UTF-8"),
    ("a.txt", "a".encode("utf-16-le"), "line 1, has a NUL byte"),
    ("a.txt", " \n\n", "holds no text"),
    ("a.jsonl", '{"text": ""}', "holds no text"),
    ("a.jsonl", '{"text": "w4"}', "holds only 2 tokens"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[f"{name}: {text}" for name, _, text in REFUSED])
def test_doubtful_file_is_refused_by_line(words, tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(words, saved(tmp_path, name, content))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s")])
def test_record_past_the_limit_is_refused(words, tmp_path, name, form):
    with pytest.raises(ValueError, match="more than 32,000,000 characters"):
        read_rows(words, saved(tmp_path, name, form % ("a" * 33_000_000)))


def test_absent_file_is_named(words, tmp_path):
    with pytest.raises(ValueError, match=r"Cannot read .*absent.txt \(No such file"):
        read_rows(words, Sampling(tmp_path / "absent.txt", 100, 4, False))


def test_each_piece_begins_as_a_prompt_and_chats_get_the_template(words, tmp_path):
    data = saved(tmp_path, "a.jsonl", as_lines([{"text": "w4 w5 w6 w7"}, {"messages": CHAT, "id": 1}]))
    assert sorted(read_pieces(words, data)) == [[BOS, 3, 8, 9], [BOS, 4, 5, 6], [BOS, 7]]


def test_chat_longer_than_the_context_is_cut_into_samples(words, tmp_path):
    chat = [{"role": "user", "content": " ".join(f"w{token}" for token in random_tokens(0, 2000))}]
    pieces = read_pieces(words, saved(tmp_path, "a.jsonl", as_lines([{"messages": chat}]), 4096, 64))
    assert sorted(token for piece in pieces for token in piece[1:]) == sorted([3, *random_tokens(0, 2000)])


def test_rows_are_full_and_stop_at_the_token_count(words, tmp_path):
    data = saved(tmp_path, "a.jsonl", as_lines([{"text": "w4"}] * 9), tokens=12)
    assert read_rows(words, data) == [[BOS, 4, BOS, 4]] * 3
