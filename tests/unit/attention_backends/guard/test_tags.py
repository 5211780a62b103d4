import random

import pytest
import torch

from attention_backends.guard.findings import CLEAN, decode
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import stamp_of
from attention_backends.guard.rules import Rule
from attention_backends.guard.tags import cpu, reference

from rig.kernels.tag_cases import assert_matches_reference, inspect, sound_batch
from rig.processes import run_python


def test_cpu_kernels_match_the_reference():
    assert_matches_reference(cpu)


def test_triton_kernels_match_the_reference_in_the_interpreter():
    code = """
from attention_backends.guard.tags import cuda
from rig.kernels.tag_cases import assert_matches_reference, assert_sees_changes_after_a_pass
assert_sees_changes_after_a_pass(cuda)
for cuda._MAX_SPLITS in (1, 3):
    assert_matches_reference(cuda)
"""
    run_python("-c", code, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("geometry", "first_read"),
    [(Geometry(4), 0), (Geometry(4, window=10), 21), (Geometry(4, chunk=14), 28)],
)
def test_exactly_the_readable_positions_are_checked(geometry, first_read):
    """A step that feeds position 30, after each earlier slot in turn has lost its stamp."""
    rng = random.Random(0)
    while True:
        records, inputs = sound_batch(rng, geometry, 32)
        if (inputs.seq_lens[0], inputs.query_start_loc[1]) == (31, 1):
            break
    for position in range(30):
        block = int(inputs.block_table[0, position // 4])
        damaged = records._replace(stamps=records.stamps.clone())
        damaged.stamps[block, position % 4] = 0
        code, start, blocks = inspect(reference, damaged, geometry, inputs)[0][0].tolist()
        assert (start, blocks) == (30, 8 - first_read // 4)
        assert (decode(code) == (position, Rule.STAMP, block)) if position >= first_read else code == CLEAN


def test_stamp_depends_on_tag_position_and_token():
    grid = torch.cartesian_prod(torch.arange(2, 22), torch.arange(20), torch.arange(20))
    assert len(stamp_of(*grid.T).unique()) == len(grid)
