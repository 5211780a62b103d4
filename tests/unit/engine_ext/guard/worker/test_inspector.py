from array import array

import numpy as np
import pytest
import torch

from attention_backends.guard.checksums import cpu as checksums
from attention_backends.guard.findings import CLEAN
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.tags import cpu
from engine_ext.guard.messages import Load, Update
from engine_ext.guard.worker.inspector import Inspector
from engine_ext.guard.worker.self_test import self_test

from rig.kernels.tag_cases import GEOMETRIES

CPU = torch.device("cpu")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_self_test_passes_a_working_guard_and_stops_a_blind_one(geometry, monkeypatch):
    self_test(geometry, CPU, checksums=True)
    for kernel in ("check", "check_states"):
        monkeypatch.setattr(cpu, kernel, lambda *args: args[-1].fill(CLEAN))
    with pytest.raises(RuntimeError, match="passed a wrong block table"):
        self_test(geometry, CPU, checksums=True)


def test_self_test_stops_checksums_that_see_nothing(monkeypatch):
    monkeypatch.setattr(checksums, "seal_or_verify", lambda *args: None)
    with pytest.raises(RuntimeError, match="passed a wrong block"):
        self_test(Geometry(16), CPU, checksums=True)


def test_self_test_stops_a_guard_that_cries_wolf(monkeypatch):
    monkeypatch.setattr(cpu, "check", lambda *args: args[-1].fill(0))
    with pytest.raises(RuntimeError, match="flagged a sound block table"):
        self_test(Geometry(16), CPU, checksums=True)


def test_rows_previous_request_is_hidden_from_the_next():
    inspector = Inspector({3: Geometry(16)}, {3: 4}, num_blocks=5, num_rows=2, device=CPU)
    for tags in ([7, 8, 9, 10], [11]):
        inspector.records.by_group[3].tile_sums.fill_(5)
        inspector.prepare(Update(0, expectations=[("r", 3, 0, array("q", tags))]), {"r": 1}, {})
    assert inspector.records.by_group[3].expected[:, :2].tolist() == [[0, 0], [11, 0]]
    assert inspector.records.by_group[3].tile_sums.tolist() == [[5], [0]]


def test_checksum_of_the_same_bytes_survives_a_new_owner_but_not_an_unwritten_slot():
    """An offloaded block takes its checksum along, and its stamps are then made on the connector's word."""
    cache = torch.ones(4, 8)
    inspector = Inspector({0: Geometry(4)}, {0: 1}, num_blocks=4, num_rows=1, device=CPU, layers={0: [cache]})
    tags, tokens = {1: 11, 2: 12, 3: 13}, np.arange(4, dtype=np.int32)
    loads = [Load(0, 0, tokens[: 4 - (block == 3)], np.array([block]), np.array([tag])) for block, tag in tags.items()]
    update = Update(0, tags, loads=loads, due_blocks=array("q", [1, 2, 3]), due_labels=array("q", [0, 0, 0]))
    inspector.run(inspector.prepare(update, {}, {}))
    assert inspector.records.checksums[1] == inspector.records.checksums[2] != inspector.records.checksums[3]
