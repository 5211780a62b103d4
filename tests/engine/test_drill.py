"""`snug drill`, as an operator runs it."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import engine_ext
from engine_ext.cli.drill import command as drill
from engine_ext.cli.drill import session
from engine_ext.cli.drill.faults import FAULTS

from rig.servers import PROGRAMS

SMALL = ("--skip-tokenizer-init", "--kv-cache-memory-bytes", "8000000", "--block-size", "16")


def run_drill(*arguments):
    return subprocess.run([PROGRAMS / "snug", "drill", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_every_fault_passes_unguarded_and_is_caught_guarded(tiny, tmp_path):
    """With a server's own file of settings, and a model that has windows beside full attention."""
    (tmp_path / "serve.yaml").write_text(
        "port: 8123\nquantization: snug\nadditional-config: {snug: {guard: recompute}}"
    )
    result = run_drill(tiny("hybrid", num_hidden_layers=4), "--config", tmp_path / "serve.yaml", "--json", *SMALL)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    found = json.loads(result.stdout)
    assert list(found["faults"]) == list(FAULTS)
    assert found["missed"] == []
    for name, results in found["faults"].items():
        assert results["guard_off"]["finish_reason"] == "length"
        assert results["guard_off"]["logprob_shift"] > 0 or name.endswith(("flipped_bit", "row"))
        assert results["guard_on"]["rule"] == FAULTS[name].rule
        assert results["guard_on"]["action"] == ("aborted" if FAULTS[name].needs_audit else "recomputed")
    assert "30/30" in result.stderr
    assert re.search(r"page freed early +answered, .* recomputed by 'owner' before a token\n", drill.render(found))


@pytest.mark.slow
def test_miss_is_an_error_and_faults_that_cannot_happen_are_skipped(tiny):
    flags = ("--no-enable-prefix-caching", "--additional-config", '{"snug": {"checksums": false}}')
    result = run_drill(tiny(), "--quantization", "snug", "--tensor-parallel-size", "2", *flags, *SMALL)
    assert result.returncode == 1, result.stderr[-3000:]
    assert result.stdout.count("MISSED: answered") == 15
    assert result.stdout.count("skipped: it needs a prefix hit") == 9
    assert "caught 6 of 21 faults" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--additional-config", '{"snug": {"guard": "off"}}'], "The guard is off"),
        (["--additional-config", '{"snug": {"gaurd": "log"}}'], "no option 'gaurd'"),
        (["--data-parallel-size", "2"], "--data-parallel-size 1"),
        (["--max-num-seqs", "2"], "raise --max-num-seqs"),
    ],
)
def test_settings_that_cannot_be_drilled_are_refused(tiny, flags, message):
    with pytest.raises(ValueError, match=message):
        session.engine_arguments(tiny(), flags, guarded=True)


def test_damaged_blocks_reach_no_connector(tiny):
    flags = ["--kv-transfer-config", '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}']
    arguments = session.engine_arguments(tiny(), [*flags, "--kv-offloading-size", "1"], guarded=True)
    assert arguments.quantization == "snug"
    assert arguments.create_engine_config().kv_transfer_config is None


@pytest.mark.parametrize(
    ("role", "cache", "experts"), [("prefill", "bfloat16", "keep"), ("decode", "fp8_e4m3", "auto")]
)
def test_pool_is_drilled_at_its_own_precision_without_its_connector(tiny, role, cache, experts):
    flags = ["--quantization", "snug", "--additional-config", json.dumps({"snug": {"role": role}})]
    config = session.engine_arguments(tiny(), flags, guarded=True).create_engine_config()
    assert config.kv_transfer_config is None
    assert config.additional_config["snug"]["experts"] == experts
    assert config.cache_config.cache_dtype == cache
    assert config.cache_config.block_size == 64


def test_only_the_drill_command_imports_fault_injection():
    root = Path(engine_ext.__file__).parents[1]
    folders = set()
    for package in ("engine_ext", "attention_backends", "quant_methods"):
        for path in (root / package).rglob("*.py"):
            if "drill" in path.read_text():
                folders.add(path.parent.name)
    assert folders == {"cli", "drill"}
