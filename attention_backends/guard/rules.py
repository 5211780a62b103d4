"""The rules that the kernels check. CONTRIBUTING.md says how to add one."""

from enum import IntEnum


class Rule(IntEnum):
    """The name, in lower case, is what the log and the metrics show. The number is the rule's field in a code.

    Of several rules that one position breaks, `broken_rule` in tags/reference.py decides which is reported.
    """

    PREFIX = 0  # A prefix hit gave a block that was not published under the request's own hash.
    POISON = 1  # A request wrote into this block without owning it.
    OWNER = 2  # The block is not the one that the request was granted for this position.
    STAMP = 3  # The slot was never written, or was written for another position or token.
    OVERWRITE = 4  # The block no longer matches its sentinel: something has written over it, or over one layer of it.
