"""The tensors that the rules compare: the guard's own records, and the inputs that attention was given.

A tag is the number of one grant of one block. It is positive, which leaves the other values for marks:

    in `owners`     NO_TAG     the null block
                    POISONED   a request wrote into the block without owning it
    in `expected`   NO_TAG     the null block, or past the request's last block
                    -tag       a false hit: the block has this tag, but was not published under the request's hash

A poisoned block gets no tag until it is granted again. After a false hit the request still writes under the tag
itself, so that it does not also poison the block.

A slot that a connector has loaded has the bare tag as its stamp, which passes for any position and token.
"""

from typing import Any, NamedTuple

import torch

from attention_backends.guard.geometry import Geometry

NO_TAG = 0
POISONED = -1

CHECK_TILE = 512  # The positions that one entry of `Records.tile_sums` covers.

# Odd multipliers, which spread each bit of a position and a token over the whole stamp.
STAMP_MIX_1 = 0x2545F4914F6CDD1D
STAMP_MIX_2 = 0x5851F42D4C957F2D


class Records(NamedTuple):
    """The first three are by block id, and all cache groups share them. The others are one group's, by row."""

    owners: torch.Tensor  # int64 [blocks]: the tag of each block's present grant
    stamps: torch.Tensor  # int32 [blocks, at least block size]: for what each slot was last written
    lengths: torch.Tensor  # int64 [blocks]: how many of each block's first slots have a checksum
    expected: torch.Tensor  # int64 [rows, block indices]: the tag that each of a request's blocks must have
    tile_sums: torch.Tensor  # int64 [rows, tiles]: for Triton, the sum of a tile's stamps once it has passed; else 0


class GroupInputs(NamedTuple):
    """One cache group's inputs to attention. A running request keeps its row, but not its place in the batch."""

    rows: torch.Tensor  # int64 [requests]: each request's row in `Records` and in `tokens`
    query_start_loc: torch.Tensor  # int32 [requests + 1]: where each request begins in `input_ids` and `slots`
    seq_lens: torch.Tensor  # int32 [requests], this step's tokens included
    input_ids: torch.Tensor  # int32 [step's tokens]: drafts are here, and not yet in `tokens`
    tokens: torch.Tensor  # int32 [rows, positions]
    block_table: torch.Tensor  # int32 [requests, block indices]
    slots: torch.Tensor  # int64 [step's tokens]: block id * block size + offset; negative for no write


class Operands(NamedTuple):
    """The arguments of a kernel in tags/, in the form that its device launches fastest."""

    records: Any
    geometry: Geometry
    inputs: Any
    findings: Any


def as_false_hit(tag: int) -> int:
    """The entry of `expected` that makes the prefix rule fail."""
    return -tag


def stamp_of(tag: torch.Tensor, position: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
    """hash(position, token) XOR tag, in 32 bits.

    The tag enters by XOR alone, so that a copied block's stamps can be moved to its new tag.
    """
    mixed = ((position.long() << 32) + token.long() + 1) * STAMP_MIX_1
    mixed = (mixed ^ (mixed >> 32)) * STAMP_MIX_2
    return ((mixed >> 32) ^ tag).int()
