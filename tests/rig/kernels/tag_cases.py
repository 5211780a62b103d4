"""Seeded batches for the guard's kernels: sound ones, and the same with something broken."""

import random

import torch

from attention_backends.guard.findings import CLEAN, CODE, decode
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import POISONED, GroupInputs, Records, as_false_hit, stamp_of
from attention_backends.guard.rules import Rule
from attention_backends.guard.tags import cuda, reference

GEOMETRIES = [
    Geometry(16),
    Geometry(12, window=20),
    Geometry(8, chunk=24),
    Geometry(8, cp_size=2, cp_rank=1, cp_interleave=4),
    Geometry(4, cp_size=3, cp_rank=0, cp_interleave=1),
    Geometry(8, state_blocks=3),
]
ROWS = 6

# Each fault, with the rules that it may break in a group with slots. `inject` has a case for each. Between them they
# must break every rule but OVERWRITE, which checksum_cases.py has.
FAULTS = {
    "none": set(),
    "table": {Rule.OWNER},
    "wild_table": {Rule.OWNER},
    "owner": {Rule.OWNER, Rule.POISON},  # The request poisons the block if it writes there in this step.
    "false_hit": {Rule.PREFIX},
    "short_grant": {Rule.OWNER, Rule.POISON},
    "stamp": {Rule.STAMP},
    "token": {Rule.STAMP},
    "slot": {Rule.STAMP, Rule.POISON},
    "poison": {Rule.POISON},
    "loaded": set(),
    "loaded_under_another_tag": {Rule.STAMP},
    "slot_over_a_draft": {Rule.STAMP},
}
STATE_RULES = {Rule.OWNER, Rule.PREFIX}  # Those that any fault may break in a recurrent group.


def sound_batch(rng, geometry, longest):
    """Records as the earlier steps left them, with shuffled blocks and rows, and a step that has yet to stamp."""
    num_requests = rng.randint(2, 4)
    width = -(-longest // geometry.span)
    num_blocks = 1 + num_requests * width
    table = torch.tensor(rng.sample(range(1, num_blocks), num_blocks - 1), dtype=torch.int32).view(num_requests, width)
    rows = torch.tensor(rng.sample(range(ROWS), num_requests))
    records = Records(
        owners=torch.tensor([0, *(rng.randrange(2, 2**62) for _ in range(1, num_blocks))]),
        stamps=torch.zeros(num_blocks, 16, dtype=torch.int32),
        lengths=torch.ones(num_blocks, dtype=torch.int64),
        expected=torch.zeros(ROWS, width + 1, dtype=torch.int64),
        tile_sums=torch.zeros(ROWS, 3, dtype=torch.int64),
    )
    records.expected[rows, :width] = records.owners[table]
    tokens = torch.randint(50000, (ROWS, longest), generator=torch.Generator().manual_seed(rng.getrandbits(32))).int()
    seq_lens = [rng.randint(longest // 2, longest) for _ in rows]

    input_ids = []
    slots = []
    for row, table_row, seq_len in zip(rows, table, seq_lens, strict=True):
        first_written = seq_len - rng.choice((1, 1, 3, seq_len // 2, seq_len))
        positions = torch.arange(seq_len)
        block_indices, offsets, is_on_rank = geometry.locate(positions)
        block_ids = table_row[block_indices].long()
        is_old = is_on_rank & (positions < first_written)
        stamps = stamp_of(records.owners[block_ids], positions, tokens[row, :seq_len])
        records.stamps[block_ids[is_old], offsets[is_old]] = stamps[is_old]
        input_ids.append(tokens[row, first_written:seq_len].clone())
        tokens[row, first_written:] = -1  # As with drafts, which are in the step's inputs only.
        slots.append(torch.where(is_on_rank, block_ids * geometry.block_size + offsets, -1)[first_written:])

    query_start_loc = torch.tensor([0, *map(len, input_ids)]).cumsum(0).int()
    inputs = GroupInputs(
        rows, query_start_loc, torch.tensor(seq_lens).int(), torch.cat(input_ids), tokens, table, torch.cat(slots)
    )
    return records, inputs


def inject(fault, rng, geometry, records, inputs):
    """Breaks one position of the batch's first request."""
    position = rng.randrange(int(inputs.seq_lens[0])) if not geometry.is_recurrent else int(inputs.seq_lens[0]) - 1
    index, offset, _ = geometry.locate(position)
    row = inputs.rows[0]
    block = int(inputs.block_table[0, index])
    match fault:
        case "table":
            inputs.block_table[0, index] = rng.choice(
                [0, int(inputs.block_table[1, 0]), int(inputs.block_table[0, index - 1])]
            )
        case "wild_table":
            inputs.block_table[0, index] = rng.choice([-7, 2**31 - 1])
        case "owner":
            records.owners[block] += 1
        case "false_hit":
            records.expected[row, index] = as_false_hit(records.expected[row, index])
        case "short_grant":
            records.expected[row, index] = 0
        case "stamp":
            records.stamps[block, offset] ^= 1
        case "token":
            inputs.tokens[row, position] += 1
        case "slot":  # Not one that this step writes: which of two stamps lands is a race.
            free = set(range(geometry.block_size, len(records.owners) * geometry.block_size)) - set(
                inputs.slots.tolist()
            )
            inputs.slots[0] = rng.choice([-1, 2**40, rng.choice(sorted(free))])
        case "poison":
            records.owners[block] = POISONED
        case "loaded":
            records.stamps[block] = records.owners[block].int()
        case "loaded_under_another_tag":
            records.stamps[block] = (records.owners[block] + 1).int()
        case "slot_over_a_draft":  # A rejected draft has already left the right stamp in this slot.
            reference.stamp(records, geometry, inputs, torch.empty(len(inputs.rows), 3, dtype=torch.int64))
            inputs.slots[0] = 1


def launch(kernels, records, geometry, inputs, findings):
    arguments = records, geometry, inputs, findings
    for kernel in (kernels.check_states,) if geometry.is_recurrent else (kernels.stamp, kernels.check):
        kernel(*(arguments if kernels is reference else kernels.operands(*arguments)))


def inspect(kernels, records, geometry, inputs):
    records, findings = Records(*(t.clone() for t in records)), torch.full((len(inputs.rows), 3), -5)
    launch(kernels, records, geometry, inputs, findings)
    return findings, *records[:4]


class TagsCase:
    """For the Triton kernels on any device. Each `fill` breaks the same sound batch in another place."""

    def __init__(self, seed, device, geometry, fault, longest=60):
        self.rng, self.geometry, self.fault = random.Random(seed), geometry, fault
        self.sound = sound_batch(self.rng, geometry, longest)
        self.records, self.inputs = self._copies(device)
        self.findings = torch.empty(len(self.inputs.rows), 3, dtype=torch.int64, device=device)

    def _copies(self, device):
        return [type(part)(*(tensor.to(device, copy=True) for tensor in part)) for part in self.sound]

    def fill(self):
        records, inputs = self._copies("cpu")
        inject(self.fault, self.rng, self.geometry, records, inputs)
        for ours, tensor in zip((*self.records, *self.inputs), (*records, *inputs), strict=True):
            ours.copy_(tensor)
        self.expected = inspect(reference, records, self.geometry, inputs)
        self.findings.fill_(-5)

    def launch(self):
        launch(cuda, self.records, self.geometry, self.inputs, self.findings)

    def check(self):
        for ours, expected in zip((self.findings, *self.records[:4]), self.expected, strict=True):
            assert torch.equal(ours.cpu(), expected)


def assert_matches_reference(kernels):
    broken_by = {fault: set() for fault in FAULTS}
    cases = [(geometry, fault, 60) for geometry in GEOMETRIES for fault in FAULTS]
    for case in [*cases, (Geometry(16), "stamp", 1300)]:
        geometry, fault, longest = case
        rng = random.Random(str(case))
        records, inputs = sound_batch(rng, geometry, longest)
        inject(fault, rng, geometry, records, inputs)
        ours, expected = (inspect(k, records, geometry, inputs) for k in (kernels, reference))
        assert all(map(torch.equal, ours, expected)), (case, ours[0], expected[0])

        broken = {decode(code).rule for code in expected[0][:, CODE].tolist() if code != CLEAN}
        assert broken <= (STATE_RULES if geometry.is_recurrent else FAULTS[fault]), (case, broken)
        assert fault != "none" or not broken
        assert fault != "slot_over_a_draft" or broken or geometry.is_recurrent or geometry.cp_size > 1
        assert fault != "owner" or broken or not geometry.is_recurrent
        assert fault != "false_hit" or broken == {Rule.PREFIX} or not geometry.is_recurrent
        if not geometry.is_recurrent:
            broken_by[fault] |= broken

    # A fault may land on a position that nobody reads, but not in every geometry.
    assert [fault for fault, rules in broken_by.items() if not rules] == ["none", "loaded"]
    assert set().union(*broken_by.values()) == set(Rule) - {Rule.OVERWRITE}


def assert_sees_changes_after_a_pass(kernels):
    """A kernel may skip the tokens of a tile that has passed, but must still see every change to the records."""
    rng, geometry = random.Random(0), Geometry(16)
    records, inputs = sound_batch(rng, geometry, 1300)
    while inputs.seq_lens[0] - inputs.query_start_loc[1] < 600:
        records, inputs = sound_batch(rng, geometry, 1300)
    findings, block = torch.empty(len(inputs.rows), 3, dtype=torch.int64), int(inputs.block_table[0, 2])
    operands = kernels.operands(records, geometry, inputs, findings)
    kernels.stamp(*operands)

    def verdict():
        findings[:, 0] = CLEAN
        kernels.check(*operands)
        return None if findings[0, 0] == CLEAN else decode(int(findings[0, 0]))[:2]

    assert verdict() is None
    sound = records.stamps[block].clone()
    for damaged in (sound.roll(1), sound ^ 1, sound * 0):
        records.stamps[block] = damaged
        assert verdict() == verdict() == (32, Rule.STAMP)
    records.stamps[block] = sound
    inputs.tokens[inputs.rows[0], 5] += 1  # The one thing that is not read again, until the row has a new request.
    assert verdict() is None
    records.owners[block] += 1
    assert verdict() == (32, Rule.OWNER)
    records.tile_sums.zero_()
    assert verdict() == (5, Rule.STAMP)
