"""`snug eval` as a gate, on real engines."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from engine_ext.cli.eval.reference import read_reference

from rig.commands import snug
from rig.models.checkpoints import save_tiny
from rig.models.texts import add_tokenizer, add_verbatim_tokenizer, save_text
from rig.servers import PROGRAMS

pytestmark = pytest.mark.slow

ENGINE = ["--kv-cache-memory-bytes", "16M"]
SMALL = ["--tokens", "512", "--sample-length", "64", "--facts", "4", "--recall-length", "600", "--tool-calls", "2"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model, its data, and a reference that was computed by itself."""
    folder = tmp_path_factory.mktemp("eval")
    model = add_verbatim_tokenizer(save_tiny(folder / "model", vocab_size=320, max_position_embeddings=4096))
    data = save_text(folder).path
    snug("eval", model, "--data", data, "--reference", folder / "reference", "--rows", "reference", *SMALL, *ENGINE)
    return model, data, folder / "reference"


def test_reference_serves_elsewhere_and_a_threshold_sets_the_status(made, tmp_path):
    model, _, reference = made
    moved = shutil.copytree(model, tmp_path / "another-name")
    command = [PROGRAMS / "snug", "eval", moved, "--reference", reference, "--rows", "plain_cache,cache", *ENGINE]
    gate = ["--max-kl", "1e-9", "--output", tmp_path / "results.json", "--json"]
    finished = subprocess.run([*command, *gate], capture_output=True, text=True, check=False)
    assert finished.returncode == 3, finished.stderr
    evaluation = json.loads(finished.stdout)
    assert json.loads((tmp_path / "results.json").read_bytes()) == evaluation
    assert list(evaluation["results"]) == ["reference", "plain_cache", "cache"]
    assert {"kl_ratio_to_plain", "recall_change", "tool_calls_change"} <= evaluation["results"]["cache"].keys()
    assert (evaluation["facts"], evaluation["tool_requests"]) == (4, 2)
    (failure,) = evaluation["failures"]
    assert failure.startswith("cache has a KL of")
    assert "reference: starting the engine" not in finished.stderr
    assert finished.stderr.index("plain cache: KL") < finished.stderr.index("3/3 cache: starting the engine")


def test_4_bit_cache_is_measured_against_stock_fp8(made):
    """The samples lie within the recent tokens, so the cache's error is next to none, and FP8's is not."""
    model, _, reference = made
    arguments = ["--reference", reference, "--rows", "plain_cache,cache", "--kv-cache-dtype", "snug_int4", "--json"]
    results = json.loads(snug("eval", model, *arguments, *ENGINE))["results"]
    assert 0 < results["cache"]["kl_ratio_to_plain"]["value"] < 0.3


def test_results_outlast_an_engine_that_fails(made, tmp_path):
    model, _, reference = made
    arguments = ["--reference", reference, "--rows", "cache", "--output", tmp_path / "results.json"]
    with pytest.raises(SystemExit, match="remove --kv-cache-dtype bfloat16"):
        snug("eval", model, *arguments, "--kv-cache-dtype", "bfloat16")
    kept = json.loads((tmp_path / "results.json").read_bytes())
    assert (list(kept["results"]), kept["pending"]) == (["reference"], ["cache"])


def test_reference_is_never_taken_for_another_and_nothing_is_overwritten(made, tmp_path):
    model, data, reference = made
    other = add_verbatim_tokenizer(save_tiny(tmp_path / "other", vocab_size=320, initializer_range=0.05))
    (tmp_path / "cut").write_bytes(reference.read_bytes()[:-1])
    kept = ["--reference", reference]
    refusals = {
        "made with other weights": [other, *kept],
        "has other samples": [model, *kept, "--data", data, "--tokens", 512, "--sample-length", 32],
        "has other facts": [model, *kept, "--facts", 5],
        "has 2 tool calls": [model, *kept, "--tool-calls", 3],
        "remove --tokens": [model, *kept, "--tokens", 64],
        "Cannot read the reference .*cut": [model, "--reference", tmp_path / "cut"],
        "some other safetensors file": [model, "--reference", Path(model, "model.safetensors")],
        "give another --output": [model, *kept, "--output", data],
        "Give --data": [model, "--reference", tmp_path / "new"],
        "The row calibrated_cache needs": [model, *kept, "--rows", "calibrated_cache"],
        "remove --max-drop": [model, *kept, "--facts", 0, "--tool-calls", 0, "--max-drop", 5],
        "no --tool-call-parser 'none'": [model, *kept, "--tool-call-parser", "none"],
    }
    for message, arguments in refusals.items():
        with pytest.raises(SystemExit, match=message):
            snug("eval", *arguments)


def test_default_samples_reach_past_a_sparse_models_top_k(tmp_path):
    model = add_tokenizer(save_tiny(tmp_path / "model", "glm", index_topk=320, max_position_embeddings=1024))
    data = tmp_path / "short.jsonl"
    data.write_text("".join(json.dumps({"text": f"w{3 + line % 200} w7 " * 20}) + "\n" for line in range(100)))
    arguments = ["--data", data, "--tokens", 2560, "--rows", "reference", "--reference", tmp_path / "reference"]
    printed = snug("eval", model, *arguments, *ENGINE)
    assert [len(sample) for sample in read_reference(tmp_path / "reference").inputs.samples] == [640] * 4
    assert "recall: skipped, as the context is only 1,024 tokens." in printed
    assert "tool calls: skipped, as the model's chat template leaves tools out." in printed
