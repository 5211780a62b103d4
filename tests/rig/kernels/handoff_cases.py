"""Seeded caches for the conversion and checksum kernels."""

from typing import NamedTuple

import torch

from attention_backends.kernels.conversion import cuda as conversion_cuda
from attention_backends.kernels.conversion import reference as conversion
from attention_backends.kernels.conversion.reference import FP8, Row
from attention_backends.kernels.head_checksums import cuda as head_checksums_cuda
from attention_backends.kernels.head_checksums import reference as head_checksums
from attention_backends.kernels.head_checksums.runs import runs_of

BLOCKS, SLOTS, DS_MLA = 6, 16, torch.uint8


class Conversion(NamedTuple):
    source: torch.dtype
    target: torch.dtype
    heads: int
    size: int
    row: Row


CONVERSIONS = [
    Conversion(torch.bfloat16, FP8, 3, 128, Row(64)),
    Conversion(torch.float16, FP8, 2, 160, Row(80, 0.013, 3.7)),
    Conversion(torch.bfloat16, FP8, 1, 576, Row(512, 0.3, 0.3)),
    Conversion(torch.bfloat16, DS_MLA, 1, 576, Row(512)),
    Conversion(FP8, torch.bfloat16, 2, 128, Row(64, 0.5, 3.0)),
    Conversion(FP8, FP8, 2, 128, Row(64, 0.5, 3.0)),
]


def random_rows(*shape):
    """From below FP8's least step to above its largest value, with a row of zeros and one that starts with NaN."""
    rows = torch.randn(shape) * torch.logspace(-4, 3, shape[-2])[:, None]
    rows[..., 0, :], rows[..., 1, 0] = 0, torch.nan
    return rows


class ConversionCase:
    def __init__(self, seed, device, kind, kernels=conversion_cuda):
        self.seed, self.kind, self.kernels = seed, kind, kernels
        size = 656 if kind.target == DS_MLA else kind.size
        self.source = torch.empty(BLOCKS, kind.heads, SLOTS, kind.size, dtype=kind.source, device=device)
        self.target = torch.empty(BLOCKS, kind.heads, SLOTS, size, dtype=kind.target, device=device)
        self.blocks = torch.tensor([[5, 1, 2], [0, 4, 3]]).to(device)

    def fill(self):
        torch.manual_seed(self.seed)
        rows = random_rows(*self.source.shape)
        rows = rows.nan_to_num().clamp(-448, 448) if self.kind.source == FP8 else rows
        self.source.copy_(rows.to(self.kind.source))
        self.target.view(torch.uint8).fill_(7)
        self.expected = self.target.cpu().clone()
        conversion.convert(self.source.cpu(), self.expected, self.blocks.cpu(), self.kind.row)

    def launch(self):
        self.kernels.convert(self.source, self.target, self.blocks, self.kind.row)

    def check(self):
        assert torch.equal(self.target.cpu().view(torch.uint8), self.expected.view(torch.uint8))


def random_caches(device="cpu"):
    """One layer's heads are longer than a kernel's tile."""
    shapes = {"layers.0.attn": (2, 640), "layers.1.attn": (2, 128), "layers.1.indexer": (1, 132)}
    return {
        name: torch.randint(256, (BLOCKS, heads, SLOTS, row), dtype=torch.uint8).to(device)
        for name, (heads, row) in shapes.items()
    }


def runs_for(caches):
    return runs_of({name: (cache, [2] if "indexer" in name else [0, 1]) for name, cache in caches.items()})


class HeadChecksumsCase:
    def __init__(self, seed, device, kernels=head_checksums_cuda):
        torch.manual_seed(seed)
        self.kernels, self.caches = kernels, random_caches(device)
        self.runs, self.blocks = runs_for(self.caches).to(device), torch.tensor([4, 0, 5]).to(device)
        self.sums = torch.empty(3, 3, dtype=torch.int64, device=device)

    def fill(self):
        self.sums.zero_()
        host, self.expected = {name: cache.cpu() for name, cache in self.caches.items()}, self.sums.cpu().clone()
        head_checksums.sum_heads(runs_for(host), self.blocks.cpu(), self.expected)

    def launch(self):
        self.kernels.sum_heads(self.runs, self.blocks, self.sums)

    def check(self):
        assert self.expected.unique().numel() == 9
        assert torch.equal(self.sums.cpu(), self.expected)
