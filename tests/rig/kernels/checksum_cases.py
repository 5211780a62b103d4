"""Seeded caches for the kernels of checksums and sentinels, in each of vLLM's layouts."""

import random

import torch

from attention_backends.guard.checksums import cuda, reference
from attention_backends.guard.checksums.layout import Contents, Layer, pieces_of
from attention_backends.guard.findings import CLEAN, CODE, decode
from attention_backends.guard.rules import Rule
from attention_backends.guard.tags import reference as tags_reference

from rig.kernels.tag_cases import GEOMETRIES, sound_batch

# Layer, block, head, slot and content, outermost first.
ORDERS = ((0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (0, 2, 1, 3, 4), (1, 0, 2, 3, 4), (1, 0, 3, 2, 4), (1, 2, 0, 3, 4))
WITH_SLOTS = [geometry for geometry in GEOMETRIES if not geometry.is_recurrent]


def random_tensors(order, num_blocks, block_size, heads, content, parts=1, device="cpu"):
    """Two layers, each [blocks, parts, heads, slots, content]."""
    shape = (2, num_blocks * parts, heads, block_size // parts, content)
    cache = torch.randint(256, [shape[axis] for axis in order], dtype=torch.uint8).to(device)
    return [layer.unflatten(0, (-1, parts)) for layer in cache.permute([order.index(axis) for axis in range(5)])]


def contents_of(layers, owners, lengths, block_size):
    checksums = torch.zeros(len(owners), 16, dtype=torch.int64, device=owners.device)
    pieces = pieces_of(layers).to(owners.device)
    return Contents(pieces, owners, lengths, checksums, checksums.int(), len(layers), block_size)


class _Side:
    """A cache and its records on one device."""

    def __init__(self, batch, geometry, order, device):
        self.records, self.inputs = (type(part)(*(tensor.to(device, copy=True) for tensor in part)) for part in batch)
        sizes = (order, len(self.records.owners), geometry.block_size)
        long_rows = random_tensors(*sizes, heads=1, content=600, device=device)  # Longer than a piece.
        in_parts = random_tensors(*sizes, heads=3, content=20, parts=2, device=device)  # Shorter than a sentinel.
        compressed, _ = random_tensors(*sizes[:2], geometry.block_size // 2, heads=1, content=40, device=device)
        self.tensors = [*long_rows, *in_parts, compressed]
        layers = [Layer([long_rows[0]]), Layer([long_rows[1], in_parts[0]]), Layer([in_parts[1]], is_by_slot=False)]
        layers.append(Layer([compressed], slots_per_entry=2))
        self.contents = contents_of(layers, self.records.owners, self.records.lengths, geometry.block_size)
        self.findings = torch.zeros(len(self.inputs.rows), 3, dtype=torch.int64, device=device)
        self.audit = torch.zeros(3, len(self.records.owners), dtype=torch.int64, device=device)

    @property
    def state(self):
        sums = (self.contents.checksums, self.contents.sentinels, self.contents.lengths)
        return [*sums, self.findings, self.audit, *self.tensors]


class ChecksumsCase:
    """A step in which one layer of a block has been overwritten, and a bit of another block has flipped."""

    def __init__(self, seed, device, kernels=cuda):
        self.rng, self.kernels = random.Random(seed), kernels
        self.geometry = WITH_SLOTS[seed % len(WITH_SLOTS)]
        while True:
            batch = sound_batch(self.rng, self.geometry, 40)
            _, inputs = batch
            self.first_written = (inputs.seq_lens - inputs.query_start_loc.diff()).tolist()
            if min(self.first_written[:2]) > self.geometry.span and self._reads_old_slots():
                break
        self.host, self.ours = (_Side(batch, self.geometry, ORDERS[seed % 6], place) for place in ("cpu", device))

    def _reads_old_slots(self):
        return self.geometry.first_read(self.first_written[0]) < self.first_written[0]

    def _old_slots(self):
        size = self.geometry.block_size
        for table_row, first_written in zip(self.host.inputs.block_table.tolist(), self.first_written, strict=True):
            for local in range(self.geometry.num_on_rank(first_written)):
                yield table_row[local // size] * size + local % size

    def fill(self):
        host = self.host
        host.records.lengths.zero_()
        reference.record(host.contents, torch.tensor([*self._old_slots()]))
        table = host.inputs.block_table
        last_old_index = (self.geometry.num_on_rank(self.first_written[0]) - 1) // self.geometry.block_size
        first_index = self.geometry.first_read(self.first_written[0]) // self.geometry.span
        self.overwritten = int(table[0, self.rng.randint(first_index, last_old_index)])
        self.rng.choice(host.tensors[:2])[self.overwritten].random_(256)
        self.flipped = int(table[1, 0])
        self.rng.choice(host.tensors)[self.flipped, 0, -1, 0, -1] ^= 1 << self.rng.randrange(8)

        tags_reference.stamp(host.records, self.geometry, host.inputs, host.findings)
        host.audit.copy_(torch.stack([torch.arange(len(host.records.owners)), host.records.owners, host.audit[2] * 0]))
        host.audit[1, table[1, 1]] += 1  # It has been granted again, so it does not count.
        host.tensors[0][table[1, 1], 0, 0, 0, -1] ^= 1
        for ours, theirs in zip(self.ours.state, host.state, strict=True):
            ours.copy_(theirs)
        self._run(reference, host.contents, host, (host.records, self.geometry, host.inputs, host.findings))

    @staticmethod
    def _run(kernels, contents, side, operands):
        kernels.record(contents, side.inputs.slots)
        kernels.verify(contents, *side.audit)
        kernels.check_sentinels(contents, *operands)

    def launch(self):
        ours = self.ours
        operands = (ours.records, self.geometry, ours.inputs, ours.findings)
        if self.kernels is not cuda:
            from attention_backends.guard.tags import cpu as cpu_tags  # The GPU check's machine may lack numba.

            operands = cpu_tags.operands(*operands)
        self._run(self.kernels, self.kernels.operand(ours.contents), ours, operands)

    def check(self):
        host = self.host
        assert set(host.audit[2].nonzero().flatten().tolist()) == {self.overwritten, self.flipped}
        first, *others = host.findings[:, CODE].tolist()
        assert decode(first)[1:] == (Rule.OVERWRITE, self.overwritten)
        assert set(others) == {CLEAN}
        for ours, theirs in zip(self.ours.state, host.state, strict=True):
            assert torch.equal(ours.cpu(), theirs)


def assert_matches_reference(kernels, seeds=range(12)):
    for seed in seeds:
        case = ChecksumsCase(seed, "cpu", kernels)
        case.fill()
        case.launch()
        case.check()
