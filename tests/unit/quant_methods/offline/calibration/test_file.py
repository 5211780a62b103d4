import pytest
import torch
from safetensors.torch import save_file

from quant_methods.offline.calibration.file import read_calibration

HEADER = '{"version":1,"model":"tiny","fingerprint":"f00d"}'
VERSION_1 = {
    "layers.0.scales": torch.tensor([0.5, 1.0, 0.25]),
    "layers.0.key_mean": torch.tensor([[1.0, 2.0]]),
    "layers.0.key_matrix": torch.tensor([[[1.0, 2.0], [0.0, 4.0]]]),
    "layers.0.query_matrix": torch.tensor([[[1.0, 0.0], [-0.5, 0.25]]]),
    "layers.11.scales": torch.tensor([1.0, 2.0, 2.0]),
}


def test_version_1_opens_whole_and_is_written_back_unchanged(tmp_path):
    save_file(VERSION_1, tmp_path / "old", {"snug": HEADER})
    calibration = read_calibration(tmp_path / "old")
    assert (calibration.model, calibration.fingerprint) == ("tiny", "f00d")
    assert calibration.layers[0].key_matrix.tolist() == [[[1, 2], [0, 4]]]
    assert calibration.layers[11].key_mean is None
    calibration.write(tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == (tmp_path / "old").read_bytes()


@pytest.mark.parametrize(
    ("header", "changes", "message"),
    [
        ('{"version":2}', {}, "has version 2, and this snug reads 1; upgrade"),
        (None, {}, "some other safetensors file"),
        (HEADER, {"layers.0.scales": torch.zeros(3)}, "a scale is not positive"),
        (HEADER, {"layers.0.key_mean": torch.full((1, 2), torch.nan)}, "not finite"),
        (HEADER, {"layers.11.key_mean": torch.zeros(1, 2)}, "incomplete"),
        (HEADER, {"layers.0.key_mean": torch.zeros(1, 3)}, "shapes disagree"),
        (HEADER, {"layers.0.key_matrix": torch.eye(2)[None]}, "do not undo each other"),
    ],
)
def test_other_or_damaged_file_is_refused(tmp_path, header, changes, message):
    save_file(VERSION_1 | changes, tmp_path / "file", header and {"snug": header})
    with pytest.raises(ValueError, match=message):
        read_calibration(tmp_path / "file")


def test_truncated_file_is_refused(tmp_path):
    path = tmp_path / "file"
    save_file(VERSION_1, path, {"snug": HEADER})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"Cannot read the calibration .*snug calibrate"):
        read_calibration(path)
