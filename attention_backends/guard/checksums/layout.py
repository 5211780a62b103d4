"""What a slot's checksum and its sentinel cover, and how a kernel finds those bytes.

    checksum = the sum of word[i] * key(i) over the slot's 32-bit words in every layer, in 64 bits
    sentinel = the same over only its first SENTINEL_WORDS in every layer, folded to 32 bits

No two words of a slot have the same key, and the products are exact. So a change within one word, or an exchange of
two, always changes the checksum.

Verifying checksums reads as much as attention does, so it is done seldom. In every step, each block that is read is
compared with one sentinel: that of its last slot. Two prompts often begin a block alike, but a deeper layer's last slot
depends on every token before it.

A slot lies in many places: one for each layer, or for each head. These are cut into pieces.

A compressed layer has one entry for several slots, and writes it with the last of them. The entry counts towards that
slot's checksum, and towards the sentinels from there until the next entry.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

KEY_MULTIPLIER = 0x9E3779B1  # key(i) = x ^ (x >> KEY_SHIFT), where x = i * KEY_MULTIPLIER in 32 bits.
KEY_SHIFT = 15

WORD_BYTES = 4
PIECE_WORDS = 64  # The most in one piece. Piece p has the keys from p * PIECE_WORDS + 1 on.
SENTINEL_WORDS = 8  # One sector, the least that a GPU reads.


class Layer(NamedTuple):
    """One layer's cache. Each of its tensors is [blocks, parts, heads, entries in a part, content].

    A block has several parts if the attention kernel takes smaller ones.
    """

    tensors: Sequence[torch.Tensor]
    # Whether a write changes only its own entry of the tensors. If not, the layer's whole block counts as one entry,
    # and so is covered once the block is full.
    is_by_slot: bool = True
    slots_per_entry: int = 1


class Piece(NamedTuple):
    """A row of `Contents.pieces`. The strides are in bytes."""

    address: int  # In entry 0 of block 0.
    block_stride: int
    part_stride: int
    entries_in_part: int
    entry_stride: int
    num_words: int
    slots_per_entry: int


class Contents(NamedTuple):
    """Where one cache group's bytes are, and what they were. All groups share the tensors that go by block id."""

    pieces: torch.Tensor  # int64 [pieces, a `Piece`]: the first of each layer, and then the others
    owners: torch.Tensor  # as in `Records`
    lengths: torch.Tensor  # as in `Records`
    checksums: torch.Tensor  # int64 [blocks, at least block size]
    sentinels: torch.Tensor  # int32, likewise
    num_layers: int
    block_size: int


def pieces_of(layers: Sequence[Layer]) -> torch.Tensor:
    firsts = []
    others = []
    for layer in layers:
        first, *rest = _cut(_stretches_of(layer))
        firsts.append(first)
        others += rest
    return torch.tensor(firsts + others)


def _stretches_of(layer: Layer) -> Iterator[Piece]:
    """Each stretch of an entry's bytes that has no gap, however long."""
    for tensor in layer.tensors:
        _, num_parts, _, entries_in_part, _ = tensor.shape
        block_stride, part_stride, _, entry_stride, _ = (stride * tensor.itemsize for stride in tensor.stride())
        slots_per_entry = layer.slots_per_entry
        if layer.is_by_slot:
            covered = tensor[0, 0, :, 0]
        else:
            covered = tensor[0]
            slots_per_entry *= num_parts * entries_in_part
            part_stride = entry_stride = 0
        for address, num_bytes in _unbroken_runs(covered):
            if any(size % WORD_BYTES for size in (address, num_bytes, block_stride, part_stride, entry_stride)):
                raise ValueError('Checksums need blocks of whole 32-bit words; set the snug option "checksums" false.')
            num_words = num_bytes // WORD_BYTES
            yield Piece(address, block_stride, part_stride, entries_in_part, entry_stride, num_words, slots_per_entry)


def _cut(stretches: Iterator[Piece]) -> Iterator[Piece]:
    for stretch in stretches:
        for first_word in range(0, stretch.num_words, PIECE_WORDS):
            address = stretch.address + first_word * WORD_BYTES
            yield stretch._replace(address=address, num_words=min(stretch.num_words - first_word, PIECE_WORDS))


def _unbroken_runs(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and the length of each stretch of a tensor's bytes that has no gap."""
    run_elements = 1
    outer_offsets = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == run_elements:
            run_elements *= size
        elif size > 1:
            outer_offsets.append(range(0, size * stride, stride))
    for offsets in itertools.product(*outer_offsets):
        yield tensor.data_ptr() + sum(offsets) * tensor.itemsize, run_elements * tensor.itemsize
