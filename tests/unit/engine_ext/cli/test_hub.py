"""Hub names without the hub, in a cache as `vllm serve` leaves it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from rig.commands import snug
from rig.models.checkpoints import save_tiny
from rig.models.texts import add_tokenizer, save_text
from rig.plans import plans_on
from rig.processes import run_python

NAME = "maker/model"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}
SMALL = ["--tokens", 256, "--sample-length", 32]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Its main has one layer and no tokenizer that loads. v2 has two layers. Each lists a README.md that it lacks."""
    cache = tmp_path_factory.mktemp("hub")
    repository = cache / "models--maker--model"
    for layers, (revision, commit) in enumerate(COMMITS.items(), 1):
        snapshot = Path(add_tokenizer(save_tiny(repository / "snapshots" / commit, "qwen", num_hidden_layers=layers)))
        names = ["README.md", *(path.name for path in snapshot.iterdir())]
        tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
        for path, content in {f"refs/{revision}": commit, f"trees/{commit}.json": json.dumps(tree)}.items():
            (repository / path).parent.mkdir(exist_ok=True)
            (repository / path).write_text(content)
    (repository / "snapshots" / COMMITS["main"] / "tokenizer.json").write_text("{}")
    return cache


@pytest.fixture(autouse=True)
def offline(cache, monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(cache)}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))


def test_model_that_vllm_cached_is_compressed(tmp_path):
    snug("compress", NAME, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())["num_hidden_layers"] == 1


def test_revision_reaches_the_config_the_weights_and_the_tokenizer(tmp_path):
    data = ["--data", save_text(tmp_path).path, *SMALL]
    assert "2 layers" in snug("calibrate", NAME, "--revision", "v2", *data, "--output", tmp_path / "a")
    with pytest.raises(SystemExit, match="cannot load the tokenizer"):
        snug("calibrate", NAME, *data, "--output", tmp_path / "b")


@pytest.mark.slow
def test_revision_reaches_the_chat_template(cache, tmp_path):
    chats = [{"messages": [{"role": "user", "content": f"w{word}"}]} for word in range(4, 200)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    data = ["--data", tmp_path / "chats.json", *SMALL]
    folder = shutil.copytree(cache / "models--maker--model" / "snapshots" / COMMITS["v2"], tmp_path / "folder")
    expected = json.loads(snug("calibrate", folder, *data, "--output", tmp_path / "a", "--json"))
    # In a process of its own, to show that vLLM's log stays out of the JSON.
    command = ["calibrate", NAME, "--revision", "v2", *data, "--output", tmp_path / "b", "--json"]
    printed = run_python("-c", "from engine_ext.cli.main import main; main()", *map(str, command)).stdout
    assert json.loads(printed)["digest"] == expected["digest"]
    snug("compress", NAME, tmp_path / "out", "--revision", "v2", *data)
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_plan_reads_the_revision_and_puts_it_in_the_command(tmp_path):
    main, second = plans_on("h100", {name: [NAME, "--revision", name] for name in COMMITS}, tmp_path).values()
    assert second["pools"]["stock"]["cache_bytes_per_token"] == 2 * main["pools"]["stock"]["cache_bytes_per_token"]
    assert "--revision v2" in second["command"]
    with pytest.raises(SystemExit, match=r"at the revision v3: .*HF_HUB_OFFLINE is set"):
        snug("plan", NAME, "--gpu", "h100", "--revision", "v3")


@pytest.mark.slow
def test_engines_of_eval_and_drill_start_on_the_revision(tmp_path):
    """Neither could start on main's tokenizer."""
    flags = ["--revision", "v2", "--kv-cache-memory-bytes", "8M", "--json"]
    assert "both" in json.loads(snug("eval", NAME, "--data", save_text(tmp_path).path, *SMALL, *flags))["results"]
    assert json.loads(snug("drill", NAME, *flags))["missed"] == []
