"""Seeded batches for the guard's kernels: sound ones, and the same with something broken."""

import random

import torch

from attention_backends.guard.tags import cuda, reference
from attention_backends.guard.tags.reference import CLEAN, CORRUPT, POISON, Geometry, Records, Rule, Step, decode

GEOMETRIES = [
    Geometry(16),
    Geometry(12, window=20),
    Geometry(8, chunk=24),
    Geometry(8, cp_size=2, cp_rank=1, cp_interleave=4),
    Geometry(4, cp_size=3, cp_rank=0, cp_interleave=1),
    Geometry(8, states=3),
]
FAULTS = ("none", "table", "wild_table", "owner", "false_hit", "short_grant", "stamp", "token", "slot", "poison")
FAULTS += ("corrupt", "slot_over_a_draft")


def sound_batch(rng, geometry, longest):
    """Records as the earlier steps left them, with shuffled blocks and rows, and a step that has yet to stamp."""
    requests, span = rng.randint(2, 4), geometry.block_size * geometry.cp_size
    width = -(-longest // span)
    blocks = 1 + requests * width
    table = torch.tensor(rng.sample(range(1, blocks), blocks - 1), dtype=torch.int32).view(requests, width)
    rows = torch.tensor(rng.sample(range(6), requests))
    owners = torch.tensor([0, *(rng.randrange(2, 2**62) for _ in range(1, blocks))])
    tables = (torch.zeros(6, columns, dtype=torch.int64) for columns in (width + 1, 3))
    records = Records(owners, torch.zeros(blocks, 16, dtype=torch.int32), torch.ones(blocks).long(), *tables)
    records.expected[rows, :width] = owners[table]
    tokens = torch.randint(50000, (6, longest), generator=torch.Generator().manual_seed(rng.getrandbits(32))).int()
    lengths, fed, slots = [rng.randint(longest // 2, longest) for _ in rows], [], []
    for row, blocks_of, length in zip(rows, table, lengths, strict=True):
        start, positions = length - rng.choice((1, 1, 3, length // 2, length)), torch.arange(length)
        index, offset, held = reference.locate(geometry, positions)
        block, old = blocks_of[index].long(), held & (positions < start)
        records.stamps[block[old], offset[old]] = reference.stamp_of(owners[block], positions, tokens[row, :length])[
            old
        ]
        fed.append(tokens[row, start:length].clone())
        tokens[row, start:] = -1  # As with drafts, which are in the step's inputs only.
        slots.append(torch.where(held, block * geometry.block_size + offset, -1)[start:])
    bounds = torch.tensor([0, *map(len, fed)]).cumsum(0).int()
    return records, Step(rows, bounds, torch.tensor(lengths).int(), torch.cat(fed), tokens, table, torch.cat(slots))


def inject(fault, rng, geometry, records, step):
    position = rng.randrange(int(step.seq_lens[0])) if not geometry.states else int(step.seq_lens[0]) - 1
    (index, offset, _), row = reference.locate(geometry, position), step.rows[0]
    block = int(step.block_table[0, index])
    match fault:
        case "table":
            step.block_table[0, index] = rng.choice(
                [0, int(step.block_table[1, 0]), int(step.block_table[0, index - 1])]
            )
        case "wild_table":
            step.block_table[0, index] = rng.choice([-7, 2**31 - 1])
        case "owner":
            records.owners[block] += 1
        case "false_hit":
            records.expected[row, index] *= -1
        case "short_grant":
            records.expected[row, index] = 0
        case "stamp":
            records.stamps[block, offset] ^= 1
        case "token":
            step.tokens[row, position] += 1
        case "slot":  # Not one that this step writes: which of two stamps lands is a race.
            free = set(range(geometry.block_size, len(records.owners) * geometry.block_size)) - set(step.slots.tolist())
            step.slots[0] = rng.choice([-1, 2**40, rng.choice(sorted(free))])
        case "poison":
            records.owners[block] = POISON
        case "corrupt":
            records.owners[block] = CORRUPT
        case "slot_over_a_draft":  # Which left the right stamp.
            reference.stamp(records, geometry, step, torch.empty(len(step.rows), 3, dtype=torch.int64))
            step.slots[0] = 1


def launch(kernels, records, geometry, step, verdicts):
    arguments = records, geometry, step, verdicts
    for kernel in (kernels.check_states,) if geometry.states else (kernels.stamp, kernels.check):
        kernel(*(arguments if kernels is reference else kernels.operands(*arguments)))


def inspect(kernels, records, geometry, step):
    records, verdicts = Records(*(t.clone() for t in records)), torch.full((len(step.rows), 3), -5)
    launch(kernels, records, geometry, step, verdicts)
    return verdicts, *records[:4]


class TagsCase:
    """For the Triton kernels on any device. Each `fill` breaks the same sound batch in another place."""

    def __init__(self, seed, device, geometry, fault, longest=60):
        self.rng, self.geometry, self.fault = random.Random(seed), geometry, fault
        self.sound = sound_batch(self.rng, geometry, longest)
        self.records, self.step = self._copies(device)
        self.verdicts = torch.empty(len(self.step.rows), 3, dtype=torch.int64, device=device)

    def _copies(self, device):
        return [type(part)(*(tensor.to(device, copy=True) for tensor in part)) for part in self.sound]

    def fill(self):
        records, step = self._copies("cpu")
        inject(self.fault, self.rng, self.geometry, records, step)
        for ours, tensor in zip((*self.records, *self.step), (*records, *step), strict=True):
            ours.copy_(tensor)
        self.expected = inspect(reference, records, self.geometry, step)
        self.verdicts.fill_(-5)

    def launch(self):
        launch(cuda, self.records, self.geometry, self.step, self.verdicts)

    def check(self):
        for ours, expected in zip((self.verdicts, *self.records[:4]), self.expected, strict=True):
            assert torch.equal(ours.cpu(), expected)


def assert_matches_reference(kernels):
    rules = set()
    cases = [(geometry, fault, 60) for geometry in GEOMETRIES for fault in FAULTS]
    for seed, (geometry, fault, longest) in enumerate([*cases, (Geometry(16), "stamp", 1300)]):
        rng = random.Random(seed)
        records, step = sound_batch(rng, geometry, longest)
        inject(fault, rng, geometry, records, step)
        ours, expected = (inspect(k, records, geometry, step) for k in (kernels, reference))
        assert all(map(torch.equal, ours, expected)), (seed, geometry, fault, ours[0], expected[0])
        found = {decode(code)[1] for code in expected[0][:, 0].tolist() if code != CLEAN}
        assert fault != "none" or not found
        assert fault != "slot_over_a_draft" or found or geometry.states or geometry.cp_size > 1
        assert fault != "owner" or found or not geometry.states
        rules |= found
    assert rules == set(Rule)


def assert_sees_changes_after_a_pass(kernels):
    """A kernel may note what has passed, but then it must still see every change to the records."""
    rng, geometry = random.Random(0), Geometry(16)
    records, step = sound_batch(rng, geometry, 1300)
    while step.seq_lens[0] - step.query_start_loc[1] < 600:
        records, step = sound_batch(rng, geometry, 1300)
    verdicts, block = torch.empty(len(step.rows), 3, dtype=torch.int64), int(step.block_table[0, 2])
    operands = kernels.operands(records, geometry, step, verdicts)
    kernels.stamp(*operands)

    def verdict():
        verdicts[:, 0] = CLEAN
        kernels.check(*operands)
        return None if verdicts[0, 0] == CLEAN else decode(int(verdicts[0, 0]))[:2]

    assert verdict() is None
    sound = records.stamps[block].clone()
    for damaged in (sound.roll(1), sound ^ 1, sound * 0):
        records.stamps[block] = damaged
        assert verdict() == verdict() == (32, Rule.STAMP)
    records.stamps[block] = sound
    step.tokens[step.rows[0], 5] += 1  # The one thing that is not read again, until the row has a new request.
    assert verdict() is None
    records.owners[block] += 1
    assert verdict() == (32, Rule.OWNER)
    records.verified.zero_()
    assert verdict() == (5, Rule.STAMP)
