"""Seeded caches for the checksum kernels, in each of vLLM's layouts."""

import itertools
import random

import torch

from attention_backends.guard.checksums import cuda, reference
from attention_backends.guard.checksums.layout import Work, pieces_of

BLOCKS = 6
# Layer, block, head, slot and content, outermost first.
ORDERS = ((0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (0, 2, 1, 3, 4), (1, 0, 2, 3, 4), (1, 0, 3, 2, 4), (1, 2, 0, 3, 4))


def random_layers(order, heads, content, device="cpu"):
    shape = (2, BLOCKS, heads, 16, content)
    cache = torch.randint(256, [shape[axis] for axis in order], dtype=torch.uint8).to(device)
    return list(cache.permute([order.index(axis) for axis in range(5)]))


def work_for(block_ids, labels):
    zeros = [0] * len(block_ids)
    return Work(*torch.tensor([list(block_ids), labels, zeros, zeros]))


class ChecksumsCase:
    """Blocks 1 to 3 are sealed, and one has changed since. Block 4 is new and listed twice, and 5 is not full."""

    def __init__(self, seed, device, kernels=cuda):
        self.rng, self.kernels = random.Random(seed), kernels
        shapes = {0: [(3, 132), (1, 2304)], 2: [(2, 64)]}  # One group's layers are longer than a piece.
        self.layers, self.host = (
            {
                group: [
                    *itertools.chain(*(random_layers(ORDERS[seed % len(ORDERS)], *shape, place) for shape in found))
                ]
                for group, found in shapes.items()
            }
            for place in (device, "cpu")
        )
        self.pieces, self.host_pieces = pieces_of(self.layers).to(device), pieces_of(self.host)
        self.planned = work_for([1, 2, 3, 4, 4, 5], [0, 2, 2**63 - 256, 0x502, 0x502, -1])
        self.owners, self.checksums = torch.zeros(2, BLOCKS, dtype=torch.int64, device=device)
        self.work = Work(*(torch.zeros_like(part, device=device) for part in self.planned))

    def fill(self):
        owners, checksums = torch.arange(10, 10 + BLOCKS), torch.zeros(BLOCKS, dtype=torch.int64)
        reference.seal_or_verify(self.host_pieces, owners, checksums, work_for([1, 2, 3], [0, 2, 2**63 - 256]))
        self.changed = block = self.rng.randint(1, 3)
        layer = self.rng.choice(self.host[2 if block == 2 else 0])[block]
        layer[tuple(map(self.rng.randrange, layer.shape))] ^= 1 << self.rng.randrange(8)
        for group, layers in self.layers.items():
            for ours, theirs in zip(layers, self.host[group], strict=True):
                ours.copy_(theirs)
        for ours, theirs in zip(
            (self.owners, self.checksums, *self.work), (owners, checksums, *self.planned), strict=True
        ):
            ours.copy_(theirs)
        reference.seal_or_verify(self.host_pieces, owners, checksums, self.planned)
        self.expected = owners, checksums

    def launch(self):
        self.kernels.seal_or_verify(self.pieces, self.owners, self.checksums, self.work)

    def check(self):
        owners, checksums = self.expected
        assert (owners < 0).nonzero().tolist() == [[self.changed]]
        assert checksums.nonzero().flatten().tolist() == [1, 2, 3, 4]
        assert torch.equal(self.owners.cpu(), owners)
        assert torch.equal(self.checksums.cpu(), checksums)


def assert_matches_reference(kernels):
    for seed in range(len(ORDERS)):
        case = ChecksumsCase(seed, "cpu", kernels)
        case.fill()
        case.launch()
        case.check()
