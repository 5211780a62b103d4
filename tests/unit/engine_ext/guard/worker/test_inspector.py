from array import array

import numpy as np
import pytest
import torch

from attention_backends.guard.checksums import cpu as checksums
from attention_backends.guard.checksums.layout import Layer
from attention_backends.guard.findings import CLEAN
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.tags import cpu
from engine_ext.guard.messages import NO_STORE_SLOT, Audit, BlockWork, Load, Update
from engine_ext.guard.worker.inspector import Inspector
from engine_ext.guard.worker.self_test import _step, self_test

from rig.kernels.tag_cases import GEOMETRIES

CPU = torch.device("cpu")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_self_test_passes_a_working_guard_and_stops_a_blind_one(geometry, monkeypatch):
    self_test(geometry, CPU, checksums=True)
    for kernel in ("check", "check_states"):
        monkeypatch.setattr(cpu, kernel, lambda *args: args[-1].fill(CLEAN))
    with pytest.raises(RuntimeError, match="passed a wrong block table"):
        self_test(geometry, CPU, checksums=True)


@pytest.mark.parametrize(("kernel", "subject"), [("verify", "bit"), ("check_sentinels", "block")])
def test_self_test_stops_checksums_that_see_nothing(monkeypatch, kernel, subject):
    monkeypatch.setattr(checksums, kernel, lambda *args: None)
    with pytest.raises(RuntimeError, match=f"passed a wrong {subject}"):
        self_test(Geometry(16), CPU, checksums=True)


def test_self_test_stops_a_guard_that_cries_wolf(monkeypatch):
    monkeypatch.setattr(cpu, "check", lambda *args: args[-1].fill(0))
    with pytest.raises(RuntimeError, match="flagged a sound block table"):
        self_test(Geometry(16), CPU, checksums=True)


def test_packed_block_that_a_rejected_draft_had_filled_may_be_written_again():
    geometry = Geometry(4)
    cache = torch.ones(3, 1, 1, 4, 16, dtype=torch.uint8)
    layers = {0: [Layer([cache], is_by_slot=False)]}
    inspector = Inspector({0: geometry}, {0: 2}, num_blocks=3, num_rows=1, device=CPU, layers=layers)
    audit = BlockWork(audits={0: Audit(array("q", [1]), array("q", [11]))})

    def is_changed(first_written, seq_len, **fields):
        update = Update(0, after=audit, **fields)
        inspector.begin(update)
        inspection = inspector.prepare(update, {"r": 0}, {0: _step(geometry, CPU, first_written, seq_len)})
        return any(tags.any() for tags in inspector.run(update, inspection))

    assert not is_changed(0, 4, grants={1: 11, 2: 12}, expectations=[("r", 0, 0, [11, 12])])
    cache[1, 0, 0, 2] = 2
    assert not is_changed(2, 3)
    assert not is_changed(3, 5)
    cache[1, 0, 0, 0, 9] = 2
    assert is_changed(5, 6)


def test_rows_previous_request_is_hidden_from_the_next():
    inspector = Inspector({3: Geometry(16)}, {3: 4}, num_blocks=5, num_rows=2, device=CPU, layers={})
    for tags in ([7, 8, 9, 10], [11]):
        inspector.records.by_group[3].tile_sums.fill_(5)
        inspector.prepare(Update(0, expectations=[("r", 3, 0, array("q", tags))]), {"r": 1}, {})
    assert inspector.records.by_group[3].expected[:, :2].tolist() == [[0, 0], [11, 0]]
    assert inspector.records.by_group[3].tile_sums.tolist() == [[5], [0]]


@pytest.mark.parametrize("geometry", [Geometry(4), Geometry(4, cp_size=2, cp_rank=1)])
def test_block_from_the_store_passes_in_any_place_but_only_with_its_bytes_in_order(geometry):
    cache = torch.rand(5, 1, 1, 4, 8)
    inspector = Inspector({0: geometry}, {0: 1}, num_blocks=5, num_rows=1, device=CPU, layers={0: [Layer([cache])]})

    def load(block_ids, slot):
        block_ids = np.array(block_ids)
        work = BlockWork([Load(0, block_ids, block_ids + 10, block_ids * 0 + geometry.span, block_ids * 0 + slot)])
        return [tags.tolist() for tags in inspector.block_worker.run(work)]

    assert load([1], NO_STORE_SLOT) == []
    inspector.block_worker.run(BlockWork(stores={7: 1}))
    cache[2:] = cache[1]
    cache[3] = cache[3].flip(2)
    cache[4, 0, 0, 3, 7] += 1
    assert load([2, 3, 4], 7) == [[0, 13, 14]]
    inspector.block_worker.gets_its_own_bytes_back = False
    assert load([3], 7) == []
