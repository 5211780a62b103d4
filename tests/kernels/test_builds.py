"""Every tile in the tables, compiled at full size for its GPU."""

import functools
import json
import os
import re

import pytest

from quant_methods.kernels.tuning.tiles import TABLES

from rig.processes import run_python

PRODUCTS = {"few_gate_up_kernel", "few_down_kernel", "many_kernel", "attend_kernel"}
OTHERS = {"align_kernel", "sum_kernel", "merge_kernel", "write_kernel", "stamp_kernel", "check_kernel"}
OTHERS |= {"check_states_kernel", "seal_or_verify_kernel", "round_kernel", "round_tiles_kernel", "sum_heads_kernel"}


@functools.cache
def builds(table):
    architecture = json.loads((TABLES / f"{table}.json").read_bytes())["architecture"]
    path = {"PYTHONPATH": os.environ.get("PYTHONPATH")}
    return json.loads(
        run_python("-m", "rig.kernels.compiling", table, str(architecture), TRITON_INTERPRET="0", **path).stdout
    )


@pytest.mark.parametrize(
    "table",
    [pytest.param(p.stem, marks=[] if p.stem == "sm_90" else pytest.mark.slow) for p in sorted(TABLES.iterdir())],
)
def test_every_tile_fits_in_shared_memory_and_does_not_spill(table):
    assert {kernel for _, kernel, _, _ in builds(table)} == PRODUCTS | OTHERS
    assert not [(name, kernel, faults) for name, kernel, faults, _ in builds(table) if faults]


def test_hopper_reads_16_bytes_at_a_time_into_its_tensor_cores():
    for name, kernel, _, instructions in builds("sm_90"):
        if kernel in PRODUCTS:
            assert any(re.match(r"LDGSTS\.E\.BYPASS.*128", found) for found in instructions), (name, kernel)
            # Triton 3.6 takes the older instruction for eight rows.
            assert any(re.match("HG?MMA" if "rows=8" in name else "HGMMA", found) for found in instructions), name
