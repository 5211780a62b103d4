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
    result = run_python(SCRIPT, "--interpret", "--out", folder, *arguments, check=check)
    (report,) = (path for path in folder.glob("*.json") if path.stem != "interpreter")
    assert "times mean nothing" in report.with_suffix(".md").read_text("utf-8")
    return json.loads(report.read_bytes()) | {"status": result.returncode}


@pytest.mark.slow
def test_check_times_every_kernel_beside_its_peers(tmp_path):
    report = rehearse(tmp_path)
    columns = {column for rows in report["figures"].values() for row in rows for column in row}
    peers = ["snug", "SDPA BF16", "torch BF16", *(["Triton FP8", "Triton BF16", "Triton INT4"] if HAS_VLLM else [])]
    assert {f"{peer} µs" for peer in peers} <= columns
    assert {name.split(",")[0].split()[0] for name in report["passed"]} >= {"guard", "attention", "cache", "experts"}


@pytest.mark.slow
def test_tuning_writes_a_table_that_serving_reads(tmp_path, monkeypatch):
    rows = rehearse(tmp_path, "--tune")["figures"]["Tiles"]
    for table in tuning.TABLES.iterdir():
        (tmp_path / table.name).write_bytes(table.read_bytes())
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    tiers = tilings(tuning.Gpu("interpreter", 90, 2), rows[-1]["shape"])
    chosen = [row for row in rows if row["shape"] == rows[-1]["shape"]]
    assert [str(tiers.at(float(row["up to"]))) for row in chosen] == [row["tile"] for row in chosen]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
@pytest.mark.parametrize("model", ["small GQA", "small MLA"])
def test_engine_passes_its_checks(tmp_path, model):
    report = rehearse(tmp_path, "--engine", "--only", model)
    assert {f"{model}: no step waits for the device", f"{model}: timing guard off"} <= set(report["passed"])
    assert len(json.loads((tmp_path / "interpreter.json").read_bytes())["beats"]) == 2


def test_run_that_is_out_of_time_fails_and_still_reports(tmp_path):
    report = rehearse(tmp_path, "--minutes", "0.001", check=False)
    assert (report["status"], list(report["failures"])) == (1, ["ending in time"])


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "add --interpret"), (["--interpret", "--only", "llama"], "matches nothing")]
)
def test_run_that_cannot_start_names_the_fix(arguments, message):
    result = run_python(SCRIPT, *arguments, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert message in result.stderr
