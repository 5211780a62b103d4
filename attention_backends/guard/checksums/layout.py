"""What a block's checksum covers, and how a kernel is told which blocks to sum.

    checksum = SEED + label + the sum of word[i] * key(i) over the block's 32-bit words, in 64 bits

No two words of a block have the same key, and the products are exact. So a change within one word, or an exchange of
two, always changes the checksum.

A block lies in many places: one or more in each layer. These are cut into pieces. The first piece is the block's
stamps, which count without their owner's tag. So wherever a block is copied, its checksum also says that each slot was
written for its position and token.

A label says what a full block holds:

    bits 62 to 8   a hash of vLLM's block hash
    bits 7 to 0    the cache group, below MAX_GROUPS

A block that is not full has the label NOT_FULL, and a kernel skips it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

SEED = 0x5851F42D4C957F2D  # Without it, a block of zeros would count as unsealed.
KEY_MULTIPLIER = 0x9E3779B1  # key(i) = x ^ (x >> KEY_SHIFT), where x = i * KEY_MULTIPLIER in 32 bits.
KEY_SHIFT = 15

GROUP_BITS = 8
MAX_GROUPS = 2**GROUP_BITS
GROUP_MASK = MAX_GROUPS - 1
_HASH_MASK = 2**63 - 1 - GROUP_MASK
NOT_FULL = -1

WORD_BYTES = 4
PIECE_WORDS = 8192  # The most that one program reads. Piece p has the keys from p * PIECE_WORDS + 1 on.
STAMPS_PIECE = 0


class Piece(NamedTuple):
    """A row of the table that `pieces_of` makes."""

    address: int  # In block 0.
    stride: int  # The bytes from one block to the next.
    num_words: int  # 0 for padding.


class Work(NamedTuple):
    """The blocks of one launch. Each tensor is int64 [items], and a block may be listed twice."""

    block_ids: torch.Tensor
    labels: torch.Tensor
    sums: torch.Tensor  # Zeros, in which the Triton kernel's programs add up their pieces.
    pieces_done: torch.Tensor  # Zeros, in which they count themselves.


def label_of(block_hash: bytes, group: int) -> int:
    return (hash(block_hash) & _HASH_MASK) | group


def pieces_of(layers: Mapping[int, Sequence[torch.Tensor]]) -> torch.Tensor:
    """int64 [groups, pieces, a `Piece`].

    `layers` has each cache group's stamps and then its layers, as views whose first dimension is the block.
    """
    groups: list[list[Piece]] = [[] for _ in range(max(layers) + 1)]
    for group, views in layers.items():
        for view in views:
            groups[group].extend(_pieces_of_view(view))
    width = max(1, *map(len, groups))
    padding = Piece(address=0, stride=0, num_words=0)
    return torch.tensor([pieces + [padding] * (width - len(pieces)) for pieces in groups])


def _pieces_of_view(view: torch.Tensor) -> Iterator[Piece]:
    stride = view.stride(0) * view.element_size()
    for address, num_bytes in _unbroken_runs(view[0]):
        if address % WORD_BYTES or stride % WORD_BYTES or num_bytes % WORD_BYTES:
            raise ValueError('Checksums need blocks of whole 32-bit words; set the snug option "checksums" false.')
        num_words = num_bytes // WORD_BYTES
        for first_word in range(0, num_words, PIECE_WORDS):
            yield Piece(address + first_word * WORD_BYTES, stride, min(num_words - first_word, PIECE_WORDS))


def _unbroken_runs(block: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and the length of each stretch of a block's bytes that has no gap."""
    run_elements = 1
    outer_offsets = []
    for stride, size in sorted(zip(block.stride(), block.shape, strict=True)):
        if stride == run_elements:
            run_elements *= size
        elif size > 1:
            outer_offsets.append(range(0, size * stride, stride))
    for offsets in itertools.product(*outer_offsets):
        yield block.data_ptr() + sum(offsets) * block.element_size(), run_elements * block.element_size()
