"""scripts/gpu_check.py, rehearsed."""

import importlib.util
import json

import pytest

from quant_methods.kernels.experts.cuda import tilings
from quant_methods.kernels.tuning import tiles as tuning

import rig
from rig.processes import run_python

SCRIPT = rig.CLONE / "scripts" / "gpu_check.py"
HAS_VLLM = importlib.util.find_spec("vllm") is not None


def rehearse(folder, *arguments, check=True):
    """Returns the report, with the exit status added. The folder's other JSON file is the table of tiles."""
    result = run_python(SCRIPT, "--interpret", "--out", folder, *arguments, check=check)
    (report,) = (path for path in folder.glob("*.json") if path.stem != "interpreter")
    assert "times mean nothing" in report.with_suffix(".md").read_text("utf-8")
    return json.loads(report.read_bytes()) | {"status": result.returncode}


@pytest.mark.slow
def test_check_times_every_kernel_beside_its_peers(tmp_path):
    report = rehearse(tmp_path)
    columns = {column for rows in report["figures"].values() for row in rows for column in row}
    peers = ["snug", "snug FP8", "SDPA BF16", "torch BF16"]
    if HAS_VLLM:
        peers += ["Triton FP8", "Triton BF16", "Triton INT4"]
    assert {f"{peer} µs" for peer in peers} <= columns
    first_words = {name.split()[0].rstrip(",") for name in report["passed"]}
    assert first_words >= {"guard", "attention", "cache", "4-bit", "experts"}


@pytest.mark.slow
def test_tuning_writes_a_table_that_serving_reads(tmp_path, monkeypatch):
    rows = rehearse(tmp_path, "--tune")["figures"]["Tiles"]
    for table in tuning.TABLES.iterdir():
        (tmp_path / table.name).write_bytes(table.read_bytes())
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    expert_shape = rows[-1]["shape"]
    tiers = tilings(tuning.Gpu("interpreter", 90, 2), expert_shape)
    for row in rows:
        if row["shape"] == expert_shape:
            assert str(tiers.at(float(row["up to"]))) == row["tile"]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
@pytest.mark.parametrize("model", ["small GQA", "small MLA"])
def test_engine_passes_its_checks(tmp_path, model):
    report = rehearse(tmp_path, "--engine", "--only", model)
    claims = ("no step waits for the device", "timing guard off", "with the 4-bit cache", "timing 4-bit cache")
    assert {f"{model}: {claim}" for claim in claims} <= set(report["passed"])
    table = json.loads((tmp_path / "interpreter.json").read_bytes())
    assert len(table["beats"]) == 2  # The shapes of the experts and of attention.


def test_run_that_is_out_of_time_fails_and_still_reports(tmp_path):
    report = rehearse(tmp_path, "--minutes", "0.001", check=False)
    assert report["status"] == 1
    assert list(report["failures"]) == ["ending in time"]


def test_clones_code_comes_before_any_other(tmp_path, monkeypatch):
    """Other code lies both in the working directory and on the user's PYTHONPATH."""
    for package in ("gpu_checks", "quant_methods", "rig"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('not the clone')")
    monkeypatch.chdir(tmp_path)
    result = run_python(SCRIPT, check=False, CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(tmp_path), PYTHONSAFEPATH="")
    assert "add --interpret" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "add --interpret"), (["--interpret", "--only", "llama"], "matches nothing")]
)
def test_run_that_cannot_start_names_the_fix(arguments, message):
    result = run_python(SCRIPT, *arguments, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert message in result.stderr
