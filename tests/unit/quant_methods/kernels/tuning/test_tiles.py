import json
import math

import pytest

from quant_methods.kernels.tuning import tiles as tuning
from quant_methods.kernels.tuning.tiles import Gpu, tiers_for


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    tiles_by_table = {
        "sm_80": {"kernel": [{"size": 80}]},
        "sm_90": {"kernel": [{"size": 90}]},
        "NVIDIA_H200_NVL": {"tuned": [{"up_to": 4, "size": 1}, {"size": 2}]},
    }
    for name, tiles in tiles_by_table.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"tiles": tiles}))


@pytest.mark.parametrize(
    ("name", "architecture", "shape", "sizes"),
    [
        ("NVIDIA H200 NVL", 90, "tuned", [1, 1, 2]),
        ("NVIDIA H200 NVL", 90, "other", [90] * 3),
        ("NVIDIA H100", 90, "tuned", [90] * 3),
        ("NVIDIA L40S", 89, "tuned", [80] * 3),
        ("NVIDIA RTX 5090", 120, "tuned", [80] * 3),
    ],
)
def test_gpu_takes_its_own_tiles_then_its_architectures(tables, name, architecture, shape, sizes):
    tiers = tiers_for(Gpu(name, architecture, 1), lambda size: size, shape, "kernel")
    assert [tiers.at(load) for load in (0.1, 4, 4.1)] == sizes


@pytest.mark.parametrize("path", sorted(tuning.TABLES.iterdir()), ids=lambda path: path.name)
def test_shipped_tiers_rise_and_end_without_a_limit(path):
    for tiers in tuning.read_table(path.stem)["tiles"].values():
        limits = [tier.get("up_to", math.inf) for tier in tiers]
        assert limits == sorted(set(limits))
        assert limits[-1] == math.inf
