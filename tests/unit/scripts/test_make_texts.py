"""scripts/make_texts.py."""

import json

import pytest

import rig
from rig.processes import run_python

SCRIPT = rig.CLONE / "scripts" / "make_texts.py"
FILES = ("calibration.jsonl", "held-out.jsonl")
CHARACTERS_PER_TOKEN = 6  # More than a tokenizer takes on such text.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    run_python(SCRIPT, folder, PYTHONHASHSEED="1")
    return folder


def texts_in(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def paragraphs_in(path):
    return {paragraph for text in texts_in(path) for paragraph in text.split("\n\n")}


def test_second_run_writes_the_same_bytes(folder, tmp_path):
    run_python(SCRIPT, tmp_path, PYTHONHASHSEED="2")
    for name in FILES:
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_held_out_text_shares_no_paragraph_with_the_calibration(folder):
    assert not paragraphs_in(folder / "held-out.jsonl") & paragraphs_in(folder / "calibration.jsonl")


@pytest.mark.parametrize(("name", "tokens"), [("calibration.jsonl", 65_536), ("held-out.jsonl", 8_256)])
def test_text_is_long_enough_for_its_command(folder, name, tokens):
    assert sum(map(len, texts_in(folder / name))) > CHARACTERS_PER_TOKEN * tokens
