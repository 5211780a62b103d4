"""Tokens that stand in for data, and positions that let short samples stand for long ones.

What a calibration needs to know of a model's activations, such as their mean and their few strong channels, comes from
the weights far more than from the text. So random tokens show most of it.
"""

import random

import torch

# A tokenizer numbers its tokens roughly from the commonest to the rarest. So a token is drawn as often as
# 1 / (its number + this), which is Zipf's law. It is flat at the start, where single bytes and special tokens are.
_ZIPF_OFFSET = 300
# Text repeats itself, and many heads attend to what followed the earlier occurrence. So every other phrase is a repeat.
_PHRASE_LENGTH = 8

_NO_JUMP_EVERY = 4  # One sequence in this many keeps its positions.
_JUMP_AFTER_SHARE = 1 / 4  # The others jump after this share of their tokens.


def _zipf_token(generator: random.Random, vocab_size: int) -> int:
    growth = (vocab_size + _ZIPF_OFFSET) / _ZIPF_OFFSET
    return int(_ZIPF_OFFSET * growth ** generator.random()) - _ZIPF_OFFSET


def _seeded_row(generator: random.Random, length: int, vocab_size: int, first_tokens: list[int]) -> list[int]:
    row = list(first_tokens)
    while len(row) < length:
        row += [_zipf_token(generator, vocab_size) for _ in range(_PHRASE_LENGTH)]
        start = int(generator.random() * (len(row) - _PHRASE_LENGTH))
        row += row[start : start + _PHRASE_LENGTH]
    return row[:length]


def seeded_rows(num_rows: int, length: int, vocab_size: int, bos_token_id: object) -> list[list[int]]:
    """The same on every machine. `bos_token_id` is whatever config.json has under that name.

    Every other row begins with that token, since only the tokenizer knows whether prompts do.
    """
    generator = random.Random(0)
    bos_tokens = [bos_token_id] if isinstance(bos_token_id, int) and 0 <= bos_token_id < vocab_size else []
    rows = []
    for index in range(num_rows):
        first_tokens = bos_tokens if index % 2 == 0 else []
        rows.append(_seeded_row(generator, length, vocab_size, first_tokens))
    return rows


def spread_positions(num_sequences: int, length: int, num_observed: int, context: int) -> torch.Tensor:
    """The positions, as [sequences, length], that let short samples stand for long ones.

    RoPE turns a key with its position, so matrices fitted to early positions alone do harm at late ones. So most of the
    observed sequences jump ahead. The jumps grow geometrically, and the last one reaches the end of the context.
    """
    positions = torch.arange(length).repeat(num_sequences, 1)
    max_jump = context - length
    if max_jump <= 0:
        return positions
    jumping_rows = [row for row in range(min(num_observed, num_sequences)) if row % _NO_JUMP_EVERY != 0]
    jump_start = int(length * _JUMP_AFTER_SHARE)
    for step, row in enumerate(jumping_rows, start=1):
        jump = round(length * (max_jump / length) ** (step / len(jumping_rows)))
        positions[row, jump_start:] += min(jump, max_jump)
    return positions
