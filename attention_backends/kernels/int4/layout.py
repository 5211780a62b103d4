"""Where the 4-bit cache keeps each token.

A token's *row* under one key head is its key and its value, or MLA's latent and its rotary part. The value or the
latent is rotated by Hadamard's matrix, which spreads a large channel over all of them. Nearly all of a cache's error
would come from the latest tokens and the first few, so those stay in FP16. A layer therefore has two caches:

    recent  FP16 [blocks, heads, block size / 4, row size]: a sliding window over the latest tokens
    packed  uint8 [blocks, heads, block size, slot bytes]: every older token

A head's part of a packed block has the codes of all its slots, and then two FP16 scales for each slot. A code is from
-8 to 7, in two's complement.

    GQA  Byte i has key[i] in its low bits, and value[i] in its high. The scales are the key's and the value's.
    MLA  Byte i has channel i of the latent's first half, and that of its second. The rotary part follows, in FP8.
         The scales are the latent's and the rotary part's.

A token's codes are not read while it is recent, so they are written LAG positions late, into that later position's
slot. This frees a request's first slots for its first tokens, each of which takes four in FP16:

    slot   0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15   16  17  18 ...
    token  0         1         2           3             4   5   6  ...

So the first tokens take no room of their own, and go wherever the first block goes. And as in any other cache, a
position writes only its own slot, from tokens no later than itself, which prefix caching and the guard rely on.
"""

from typing import NamedTuple

import torch

RECENT_TOKENS = 64  # A query reads so many positions, its own included, from the recent cache.
FIRST_TOKENS = 4
SLOTS_PER_FP16_ROW = 4
FIRST_SLOTS = FIRST_TOKENS * SLOTS_PER_FP16_ROW
LAG = FIRST_SLOTS - FIRST_TOKENS

BLOCK_MULTIPLE = 64  # Of a packed block's size. The kernels take so many slots from one block at a time.
SCALE_BYTES = 4  # Of a slot.
LARGEST = 2.0**15  # A row saturates here, so that no code times its scale overflows FP16.

# A vector's largest number is tried as each of these many steps below zero. Beyond 8 it is clipped, which a long
# vector gains by. None is halfway between two codes, where the last bit of a product would decide.
PEAK_STEPS = (7.25, 7.75, 8.25, 8.75, 9.25, 9.75, 10.25, 10.75)


class RowShape(NamedTuple):
    head_size: int  # Of a key and of a value, or of MLA's latent. It is a power of two, from 64.
    rope_size: int = 0  # It is 0 for GQA.

    @property
    def size(self) -> int:
        return self.head_size + (self.rope_size or self.head_size)

    @property
    def nibble_bytes(self) -> int:
        """The bytes of a slot that hold 4-bit codes."""
        return self.head_size // 2 if self.rope_size else self.head_size

    @property
    def code_bytes(self) -> int:
        return self.nibble_bytes + self.rope_size

    @property
    def slot_bytes(self) -> int:
        return self.code_bytes + SCALE_BYTES


class Caches(NamedTuple):
    """One layer's. A packed block's heads may have any stride, but each is contiguous."""

    shape: RowShape
    packed: torch.Tensor
    recent: torch.Tensor


def codes_and_scales(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of a packed cache, as uint8 [blocks, heads, slots, code bytes] and FP16 [blocks, heads, slots, 2]."""
    num_blocks, num_heads, block_size, slot_bytes = packed.shape
    codes, scales = packed.view(num_blocks, num_heads, -1).tensor_split([block_size * (slot_bytes - SCALE_BYTES)], -1)
    return codes.unflatten(-1, (block_size, -1)), scales.view(torch.float16).unflatten(-1, (block_size, 2))


def first_rows(packed: torch.Tensor, shape: RowShape) -> torch.Tensor:
    """A view of what a block holds if it is a request's first, as FP16 [blocks, heads, FIRST_TOKENS, row size]."""
    codes, _ = codes_and_scales(packed)
    by_token = codes[:, :, :FIRST_SLOTS].view(*codes.shape[:2], FIRST_TOKENS, -1)
    return by_token.view(torch.float16)[..., : shape.size]
