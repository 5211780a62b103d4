"""Every tile in the tables, compiled at full size for its GPU."""

import functools
import json
import os
import re

import pytest

from quant_methods.kernels.tuning.tiles import TABLES

from rig.processes import run_python

# These use the tensor cores.
PRODUCTS = {"few_gate_up_kernel", "few_down_kernel", "many_kernel", "attend_kernel", "attend_int4_kernel"}
OTHERS = {
    "align_kernel",
    "sum_kernel",
    "merge_kernel",
    "write_kernel",
    "transform_kernel",
    "write_recent_kernel",
    "pack_kernel",
    "rotate_kernel",
    "stamp_kernel",
    "check_kernel",
    "check_states_kernel",
    "record_kernel",
    "verify_kernel",
    "check_sentinels_kernel",
    "round_kernel",
    "round_tiles_kernel",
    "sum_heads_kernel",
}


@functools.cache
def builds(table):
    """Compiles in a process of its own, since this one may be interpreting."""
    architecture = json.loads((TABLES / f"{table}.json").read_bytes())["architecture"]
    environment = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.environ.get("PYTHONPATH")}
    result = run_python("-m", "rig.kernels.compiling", table, str(architecture), **environment)
    return json.loads(result.stdout)


def tables():
    for path in sorted(TABLES.iterdir()):
        yield pytest.param(path.stem, marks=[] if path.stem == "sm_90" else pytest.mark.slow)


def has_instruction(build, pattern):
    return any(re.match(pattern, instruction) for instruction in build["instructions"])


@pytest.mark.parametrize("table", list(tables()))
def test_every_tile_fits_in_shared_memory_and_does_not_spill(table):
    assert {build["kernel"] for build in builds(table)} == PRODUCTS | OTHERS
    assert not [build for build in builds(table) if build["faults"]]


def test_hopper_reads_16_bytes_at_a_time_into_its_tensor_cores():
    for build in builds("sm_90"):
        if build["kernel"] in PRODUCTS:
            assert has_instruction(build, r"LDGSTS\.E\.BYPASS.*128"), build
            # Triton 3.6 takes the older instruction for eight rows.
            assert has_instruction(build, "HG?MMA" if "rows=8" in build["case"] else "HGMMA"), build
