import json

import pytest

from engine_ext.loading import tuned

from rig.logs import listening

GPU = "NVIDIA H200"
TIERS = [{"up_to": 0.25, "rows": 8}, {"rows": 64}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "folder", lambda: tmp_path / "tuning")


def store(**changes):
    return tuned.store(tuned.Tuning(GPU, tuned.versions(), "gqa 128", TIERS, ["Flash"])._replace(**changes))


def read():
    with listening() as log:
        return tuned.stored_table(GPU), log.text


def test_each_shape_keeps_its_latest_tuning():
    assert read() == ({"tiles": {}, "beats": {}}, "")
    store(beats=[])
    store()
    store(shape="experts", tiles=[], beats=[])
    assert read() == ({"tiles": {"gqa 128": TIERS}, "beats": {"gqa 128": ["Flash"], "experts": []}}, "")


@pytest.mark.parametrize("package", ["vllm-snug", "vllm", "torch", "triton", None])
def test_table_of_another_gpu_or_version_is_passed_over_and_kept(package):
    path = store(versions=tuned.versions() | {package: "0.1"}) if package else store(gpu="NVIDIA A100")
    table, message = read()
    assert table == {"tiles": {}, "beats": {}}
    assert (f"it is for {package} '0.1'" if package else "it is for 'NVIDIA A100'") in message

    store(beats=["Triton"])
    assert read() == ({"tiles": {"gqa 128": TIERS}, "beats": {"gqa 128": ["Triton"]}}, "")
    assert path.exists()


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:100],
    "a digit changed": lambda data: data.replace(b": 64", b": 65"),
    "not text": lambda data: b"\xff\xfe\x00" + data,
    "another kind of JSON": lambda data: b"[1]",
    "a key missing": lambda data: data.replace(b"beats", b"wins"),
    "a huge number": lambda data: data.replace(b": 64", b": " + b"9" * 40),
    "too deep": lambda data: b"[" * 100_000,
    "too large": lambda data: data + b" " * (2 << 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_table_is_passed_over_and_the_others_serve(damage):
    store(shape="experts")
    path = store()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    table, message = read()
    assert table["beats"].keys() == {"experts"}
    assert f"{path.name}', which is damaged" in message


def test_table_survives_being_saved_by_another_program():
    path = store()
    text = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert read()[0]["tiles"] == {"gqa 128": TIERS}
