import itertools

from attention_backends.guard.findings import BLOCK_MASK, CLEAN, MAX_POSITIONS, decode, encode
from attention_backends.guard.rules import Rule


def test_codes_keep_their_fields_and_sort_by_position_up_to_the_limits():
    findings = list(itertools.product((0, 1, MAX_POSITIONS - 1), Rule, (0, 1, BLOCK_MASK)))
    codes = [encode(*finding) for finding in findings]
    assert [decode(code) for code in codes] == findings
    assert codes == sorted(codes)
    assert max(codes) < CLEAN


def test_negative_block_id_spoils_no_other_field():
    assert decode(encode(5, Rule.OWNER, -7)) == (5, Rule.OWNER, 2**32 - 7)
