"""What users stored with a release gives what it gave then. tests/stored/README.md says how the files were made."""

import json
import shutil

import pytest
import torch

import rig
from rig.engines import on_the_cpu, score, start
from rig.tolerances import distance

pytestmark = on_the_cpu

STORED = rig.STORED / "version_1"
# In float32, only a key that rounds the other way on another processor moves a logprob. Without its calibration, the
# GQA model is 0.06 away, and the MLA model 0.37.
NOISE = 0.005


def error_of(attention, case, checkpoint, options=None):
    expected = json.loads((STORED / attention / "logprobs.json").read_text())
    with start(str(checkpoint), options, dtype="float32") as llm:
        _, logprobs = score(llm, expected["prompt"], 1)
    error = distance(logprobs[:-1], torch.tensor(expected[case]))
    print(f"{error:.5f} from the release's logprobs")
    return error


@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_compressed_checkpoint_gives_the_logprobs_of_its_release(attention):
    assert error_of(attention, "compressed", STORED / attention / "compressed") < NOISE


@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_calibration_gives_the_logprobs_of_its_release(attention):
    options = {"calibration": str(STORED / attention / "calibration.safetensors")}
    assert error_of(attention, "calibrated", STORED / attention / "source", options) < NOISE


def test_checkpoint_copied_without_its_calibration_is_refused_until_that_is_turned_off(tmp_path):
    copy = shutil.copytree(STORED / "gqa" / "compressed", tmp_path / "copy", ignore=shutil.ignore_patterns("snug"))
    with pytest.raises(ValueError, match=r"lacks snug/calibration\.safetensors; copy that file too"):
        error_of("gqa", "compressed", copy)
    assert error_of("gqa", "compressed", copy, {"calibration": "off"}) > 5 * NOISE
