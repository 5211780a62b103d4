"""How a kernel reports. It fills `findings`, int64 [requests, FINDING_COLUMNS], which is all that the host reads.

The column CODE holds CLEAN, or the request's earliest violation in one word:

    bits 62 to 35   position   below MAX_POSITIONS
    bits 34 to 32   rule       so there is room for MAX_RULES
    bits 31 to 0    block id   as in the block table, without its sign

The position is on top, so the earliest violation is the least code, and threads can merge theirs with `min`.
"""

from typing import NamedTuple

from attention_backends.guard.rules import Rule

CODE = 0
FIRST_WRITTEN = 1  # The first position that the request wrote in this step.
BLOCKS_READ = 2  # For the metrics.
FINDING_COLUMNS = 3

CLEAN = 2**63 - 1  # Above every code.

BLOCK_BITS = 32
RULE_BITS = 3
BLOCK_MASK = 2**BLOCK_BITS - 1
RULE_SHIFT = BLOCK_BITS
POSITION_SHIFT = RULE_SHIFT + RULE_BITS

MAX_RULES = 2**RULE_BITS
MAX_POSITIONS = CLEAN >> POSITION_SHIFT

assert max(Rule) < MAX_RULES, "Raise RULE_BITS."


class BrokenRule(NamedTuple):
    position: int
    rule: Rule
    block_id: int


def encode(position: int, rule: Rule, block_id: int) -> int:
    return (position << POSITION_SHIFT) | (rule << RULE_SHIFT) | (block_id & BLOCK_MASK)


def decode(code: int) -> BrokenRule:
    assert code != CLEAN
    return BrokenRule(
        position=code >> POSITION_SHIFT,
        rule=Rule((code >> RULE_SHIFT) % MAX_RULES),
        block_id=code & BLOCK_MASK,
    )
