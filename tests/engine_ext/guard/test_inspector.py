import numpy as np
import pytest
import torch

from attention_backends.kernels.tags import cpu
from attention_backends.kernels.tags.reference import Geometry
from engine_ext.guard.inspector import Inspector, self_test
from engine_ext.guard.messages import Expectation, Update

from tag_cases import GEOMETRIES

CPU = torch.device("cpu")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_self_test_passes_a_working_guard_and_stops_a_blind_one(geometry, monkeypatch):
    self_test(geometry, CPU)
    monkeypatch.setattr(cpu, "check", lambda *args: None)
    with pytest.raises(RuntimeError, match="passed a wrong block table"):
        self_test(geometry, CPU)


def test_self_test_stops_a_guard_that_cries_wolf(monkeypatch):
    monkeypatch.setattr(cpu, "check", lambda *args: args[-1].zero_())
    with pytest.raises(RuntimeError, match="flagged a sound block table"):
        self_test(Geometry(16), CPU)


def test_rows_previous_request_is_hidden_from_the_next():
    inspector = Inspector({3: Geometry(16)}, {3: 4}, pages=5, rows=2, device=CPU)
    for tags in ([7, 8, 9, 10], [11]):
        inspector.records[3].verified.fill_(5)
        inspector.apply(Update(0, expectations=[Expectation("r", 3, 0, np.array(tags))]), {"r": 1})
    assert inspector.records[3].expected[:, :2].tolist() == [[0, 0], [11, 0]]
    assert inspector.records[3].verified.tolist() == [[5], [0]]
