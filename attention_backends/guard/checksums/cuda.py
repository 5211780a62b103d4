"""Launches the kernels of checksums and sentinels on a GPU. A launch never waits for the device."""

import torch
import triton

from attention_backends.guard.checksums.cuda_kernels import check_sentinels_kernel, record_kernel, verify_kernel
from attention_backends.guard.checksums.layout import Contents
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import GroupInputs, Records
from attention_backends.guard.tags.cuda import num_splits_for

_SLOT_TILE = 2  # The slots of which a program reads every byte.
_BLOCK_TILE = 16  # The blocks of which a program reads a sentinel at once.
_NUM_WARPS = 8
_VERIFY_REGISTERS = 128  # Left to itself, the assembler for sm_80 takes too few, and spills.


def operand(contents: Contents) -> Contents:
    """These kernels take tensors as they are."""
    return contents


def record(contents: Contents, slots: torch.Tensor) -> None:
    record_kernel[(triton.cdiv(len(slots), _SLOT_TILE),)](
        contents.pieces,
        len(contents.pieces),
        contents.num_layers,
        contents.lengths,
        len(contents.lengths),
        contents.checksums,
        contents.sentinels,
        contents.checksums.stride(0),
        slots,
        len(slots),
        BLOCK_SIZE=contents.block_size,
        TILE=_SLOT_TILE,
        num_warps=_NUM_WARPS,
    )


def verify(contents: Contents, block_ids: torch.Tensor, tags: torch.Tensor, changed: torch.Tensor) -> None:
    verify_kernel[len(block_ids), triton.cdiv(contents.block_size, _SLOT_TILE)](
        contents.pieces,
        len(contents.pieces),
        contents.owners,
        contents.lengths,
        contents.checksums,
        contents.checksums.stride(0),
        block_ids,
        tags,
        changed,
        TILE=_SLOT_TILE,
        num_warps=_NUM_WARPS,
        maxnreg=_VERIFY_REGISTERS,
    )


def check_sentinels(
    contents: Contents, records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor
) -> None:
    num_requests = len(inputs.rows)
    table_width = inputs.block_table.shape[1]
    num_splits = min(num_splits_for(num_requests), triton.cdiv(table_width, _BLOCK_TILE))
    check_sentinels_kernel[num_requests, num_splits](
        contents.pieces,
        contents.num_layers,
        contents.sentinels,
        contents.sentinels.stride(0),
        records.owners,
        len(records.owners),
        records.expected,
        records.expected.shape[1],
        inputs.rows,
        inputs.block_table,
        inputs.block_table.stride(0),
        table_width,
        findings,
        BLOCK_SIZE=geometry.block_size,
        WINDOW=geometry.window,
        CHUNK=geometry.chunk,
        CP_SIZE=geometry.cp_size,
        CP_RANK=geometry.cp_rank,
        CP_INTERLEAVE=geometry.cp_interleave,
        TILE=_BLOCK_TILE,
        num_warps=_NUM_WARPS,
    )
