import json

import pytest

from quant_methods.calibration.data import Sampling, read_documents, read_pieces, read_rows

from texts import BOS, add_tokenizer

CHAT = [{"role": "user", "content": "w8 w9"}]
LINES = {"data.txt": ["w5 é", "  w6\u2028w7"], "data.jsonl": ['{"text": "w5\u2028é"}', json.dumps({"messages": CHAT})]}
EXPECTED = {"data.txt": ["w5 é\n  w6\u2028w7"], "data.jsonl": ["w5\u2028é", CHAT]}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("form", ["{}\n{}\n", "\ufeff{}\r\n{}", "{}\r{}\r", "\n{} \n \t\n\n{}\n\n"])
def test_files_as_people_save_them_give_the_same_documents(tmp_path, name, form):
    (tmp_path / name).write_bytes(form.format(*LINES[name]).encode())
    assert list(read_documents(tmp_path / name).values()) == EXPECTED[name]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3: .*one object on each line"),
        ("a.jsonl", b'{"prompt": "a"}', 'line 1: it has neither of "text" and "messages"'),
        ("a.jsonl", b'{"text": "a", "messages": []}', "line 1: it has both"),
        ("a.jsonl", b'{"text": 5}', "line 1: Expected `str"),
        ("a.jsonl", b'{"messages": [{"from": "human", "value": "a"}]}', 'line 1: a message lacks "role"'),
        ("a.json", b'[{"text": "a"}]', "line 1: Expected `object`, got `array`"),
        ("a.txt", b'\n{"text": "a"}', "line 2, is JSON.*end it in .jsonl"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.txt", "a".encode("utf-16"), "line 1, is not UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "line 1, has a NUL byte"),
        ("a.txt", b" \n\n", "holds no text"),
        ("a.jsonl", b'{"text": ""}', "holds no text"),
        ("absent.txt", None, "Cannot read .*No such file"),
    ],
)
def test_doubtful_file_is_refused_by_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / name)


def sampling(folder, *records, tokens=100, trusted=False):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Sampling(folder / "data.jsonl", tokens, 4, trusted)


def test_each_piece_begins_as_a_prompt_and_chats_get_the_template(tmp_path):
    model, data = add_tokenizer(tmp_path), sampling(tmp_path, {"text": "w4 w5 w6 w7"}, {"messages": CHAT, "id": 1})
    assert sorted(read_pieces(model, data)) == [[BOS, 3, 8, 9], [BOS, 4, 5, 6], [BOS, 7]]


def test_rows_are_full_and_stop_at_the_token_count(tmp_path):
    model = add_tokenizer(tmp_path)
    assert read_rows(model, sampling(tmp_path, *[{"text": "w4"}] * 9, tokens=12)) == [[BOS, 4, BOS, 4]] * 3
    with pytest.raises(ValueError, match="holds only 2 tokens"):
        read_rows(model, sampling(tmp_path, {"text": "w4"}))
    with pytest.raises(ValueError, match="line 2: the model's chat template does not take"):
        read_rows(model, sampling(tmp_path, {"text": "w4"}, {"messages": [{"role": "user", "content": 5}]}))
