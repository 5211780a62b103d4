"""Launches the guard's rules on a GPU. Every length is read on the device, so a launch never waits for it."""

import torch
import triton

from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CHECK_TILE, GroupInputs, Operands, Records
from attention_backends.guard.tags.cuda_kernels import check_kernel, check_states_kernel, stamp_kernel

_PROGRAMS = 1024  # Enough to fill the GPU. A request's positions are split among its share of them.
_MAX_SPLITS = 64


def num_splits_for(num_requests: int) -> int:
    return min(triton.cdiv(_PROGRAMS, num_requests), _MAX_SPLITS)


def operands(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> Operands:
    """These kernels take tensors as they are."""
    return Operands(records, geometry, inputs, findings)


def stamp(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    stamp_kernel[(len(inputs.rows),)](
        records.owners,
        len(records.owners),
        records.stamps,
        records.stamps.stride(0),
        records.lengths,
        records.expected,
        records.expected.shape[1],
        inputs.rows,
        inputs.query_start_loc,
        inputs.seq_lens,
        inputs.input_ids,
        inputs.slots,
        findings,
        BLOCK_SIZE=geometry.block_size,
        CP_SIZE=geometry.cp_size,
        TILE=CHECK_TILE,
    )


def check(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    num_requests = len(inputs.rows)
    check_kernel[num_requests, num_splits_for(num_requests)](
        records.owners,
        len(records.owners),
        records.stamps,
        records.stamps.stride(0),
        records.expected,
        records.expected.shape[1],
        records.tile_sums,
        records.tile_sums.shape[1],
        inputs.rows,
        inputs.query_start_loc,
        inputs.input_ids,
        inputs.tokens,
        inputs.tokens.stride(0),
        inputs.block_table,
        inputs.block_table.stride(0),
        inputs.block_table.shape[1],
        inputs.slots,
        findings,
        BLOCK_SIZE=geometry.block_size,
        WINDOW=geometry.window,
        CHUNK=geometry.chunk,
        CP_SIZE=geometry.cp_size,
        CP_RANK=geometry.cp_rank,
        CP_INTERLEAVE=geometry.cp_interleave,
        TILE=CHECK_TILE,
        maxnreg=96,  # Left to guess, the assembler spills a little.
    )


def check_states(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    check_states_kernel[(len(inputs.rows),)](
        records.owners,
        len(records.owners),
        records.expected,
        records.expected.shape[1],
        inputs.rows,
        inputs.query_start_loc,
        inputs.seq_lens,
        inputs.block_table,
        inputs.block_table.stride(0),
        inputs.block_table.shape[1],
        findings,
        BLOCK_SIZE=geometry.block_size,
        STATE_BLOCKS=geometry.state_blocks,
        LANES=triton.next_power_of_2(geometry.state_blocks + 1),
        num_warps=1,
    )
