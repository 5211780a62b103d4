"""The guard's rules for one cache group, in plain torch. The kernels in cpu.py and cuda.py must agree with these.

`stamp` marks the slots that a step wrote. Once every group has stamped, `check` walks the positions that it read.
A recurrent group has no slots, and gets `check_states` instead.

The Triton kernel differs in one thing. Once a tile of positions has passed, it does not read their tokens again unless
their stamps change. An accepted token never changes, and a wrong block or slot changes the stamps.
"""

import torch

from attention_backends.guard.findings import BLOCKS_READ, CLEAN, CODE, FIRST_WRITTEN, encode
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import NO_TAG, POISONED, GroupInputs, Records, stamp_of
from attention_backends.guard.rules import Rule


def _entry(row: torch.Tensor, index: int) -> int:
    """0 outside the row, which is both NO_TAG and NULL_BLOCK: a faulty table may name any block."""
    return int(row[index]) if 0 <= index < len(row) else 0


def _stamp_of(tag: int, position: int, token: torch.Tensor) -> torch.Tensor:
    return stamp_of(torch.tensor(tag), torch.tensor(position), token)


def stamp(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    """Stamps each slot that the step wrote, and poisons its block if that is not the writer's own.

    It also starts each request's finding, and clears the block's length. `checksums.record` then sets that to the end
    of this write, which leaves out any rejected drafts beyond it.
    """
    for request, row in enumerate(inputs.rows.tolist()):
        begin, end = inputs.query_start_loc[request : request + 2].tolist()
        first_written = int(inputs.seq_lens[request]) - (end - begin)
        findings[request, CODE] = CLEAN
        findings[request, FIRST_WRITTEN] = first_written
        findings[request, BLOCKS_READ] = 0

        for token_index in range(begin, end):
            block_id, offset = divmod(int(inputs.slots[token_index]), geometry.block_size)
            if not NULL_BLOCK < block_id < len(records.owners):
                continue
            position = first_written + token_index - begin
            block_index = geometry.locate(position).block_index
            tag = abs(_entry(records.expected[row], block_index))  # The tag itself, even after a false hit.
            records.stamps[block_id, offset] = _stamp_of(tag, position, inputs.input_ids[token_index])
            records.lengths[block_id] = 0
            if records.owners[block_id] != tag:
                records.owners[block_id] = POISONED


def broken_rule(expected_tag: int, owner: int) -> Rule | None:
    """The rules that concern a whole block, in the order in which they are tried. STAMP comes after them."""
    if expected_tag < 0:  # A false hit.
        return Rule.PREFIX
    if owner == POISONED:
        return Rule.POISON
    if owner != expected_tag or expected_tag == NO_TAG:
        return Rule.OWNER
    return None


def check(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    """Finishes each request's finding, with its earliest violation and the number of blocks that it read."""
    for request, row in enumerate(inputs.rows.tolist()):
        begin, end = inputs.query_start_loc[request : request + 2].tolist()
        seq_len = int(inputs.seq_lens[request])
        first_written = seq_len - (end - begin)
        first_read = geometry.first_read(first_written)
        tokens = torch.cat([inputs.tokens[row, :first_written], inputs.input_ids[begin:end]])
        findings[request, BLOCKS_READ] = (seq_len - 1) // geometry.span - first_read // geometry.span + 1

        for position in range(first_read, seq_len):
            block_index, offset, is_on_rank = geometry.locate(position)
            if not is_on_rank:
                continue
            expected_tag = _entry(records.expected[row], block_index)
            block_id = _entry(inputs.block_table[request], block_index)
            rule = broken_rule(expected_tag, _entry(records.owners, block_id))

            written_or_loaded = (_stamp_of(expected_tag, position, tokens[position]), torch.tensor(expected_tag).int())
            if rule is None and records.stamps[block_id, offset] not in written_or_loaded:
                rule = Rule.STAMP
            if rule is None and position >= first_written:
                # A write that went astray may find the right stamp here all the same, left by a rejected draft.
                slot = int(inputs.slots[begin + position - first_written])
                if slot >= 0 and slot != block_id * geometry.block_size + offset:
                    rule = Rule.STAMP

            if rule is not None:
                findings[request, CODE] = encode(position, rule, block_id)
                break


def check_states(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> None:
    """The owner and prefix rules, for the block that a step's state comes from and those that it goes to."""
    for request, row in enumerate(inputs.rows.tolist()):
        begin, end = inputs.query_start_loc[request : request + 2].tolist()
        seq_len = int(inputs.seq_lens[request])
        first_written = seq_len - (end - begin)
        first_target = (seq_len - 1) // geometry.block_size
        source = (first_written - 1) // geometry.block_size if first_written else first_target
        block_indices = {source, *range(first_target, first_target + geometry.state_blocks)}

        code = CLEAN
        for block_index in block_indices:
            expected_tag = _entry(records.expected[row], block_index)
            block_id = _entry(inputs.block_table[request], block_index)
            if expected_tag == NO_TAG:
                is_sound = block_id == NULL_BLOCK
            else:
                is_sound = _entry(records.owners, block_id) == expected_tag
            if not is_sound:
                rule = Rule.PREFIX if expected_tag < 0 else Rule.OWNER
                code = min(code, encode(first_written, rule, block_id))

        findings[request, CODE] = code
        findings[request, FIRST_WRITTEN] = first_written
        findings[request, BLOCKS_READ] = len(block_indices)
