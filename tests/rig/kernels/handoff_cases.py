"""Seeded caches for a handoff's two kernels: the conversion, and the checksums of heads."""

from typing import NamedTuple

import torch

from attention_backends.kernels.conversion import cuda as conversion_cuda
from attention_backends.kernels.conversion import reference as conversion_reference
from attention_backends.kernels.conversion.rows import DS_MLA, FP8, RowParts
from attention_backends.kernels.head_checksums import cuda as head_checksums_cuda
from attention_backends.kernels.head_checksums import reference as head_checksums_reference
from attention_backends.kernels.head_checksums.runs import runs_of

_DS_MLA_ROW_BYTES = 656  # quant_methods.formats has it too, but needs more than torch and Triton.

NUM_BLOCKS = 6
NUM_SLOTS = 16

# The layers of `random_caches`, and the lane of each of their heads.
LANES = {"layers.0.attn": [0, 1], "layers.1.attn": [0, 1], "layers.1.indexer": [2]}
NUM_LANES = 3
# The first layer's heads are longer than what the Triton kernel loads at a time.
_ROW_BYTES = {"layers.0.attn": 640, "layers.1.attn": 128, "layers.1.indexer": 132}


class Conversion(NamedTuple):
    source_dtype: torch.dtype
    target_dtype: torch.dtype
    num_heads: int
    row_size: int
    parts: RowParts


CONVERSIONS = [
    Conversion(torch.bfloat16, FP8, num_heads=3, row_size=128, parts=RowParts(64)),
    Conversion(torch.float16, FP8, num_heads=2, row_size=160, parts=RowParts(80, 0.013, 3.7)),
    Conversion(torch.bfloat16, FP8, num_heads=1, row_size=576, parts=RowParts(512, 0.3, 0.3)),
    Conversion(torch.bfloat16, DS_MLA, num_heads=1, row_size=576, parts=RowParts(512)),
    Conversion(FP8, torch.bfloat16, num_heads=2, row_size=128, parts=RowParts(64, 0.5, 3.0)),
    Conversion(FP8, FP8, num_heads=2, row_size=128, parts=RowParts(64, 0.5, 3.0)),
]


def random_rows(*shape):
    """From below FP8's least step to above its largest value, with a row of zeros and one that starts with NaN."""
    rows = torch.randn(shape) * torch.logspace(-4, 3, shape[-2])[:, None]
    rows[..., 0, :] = 0
    rows[..., 1, 0] = torch.nan
    return rows


class ConversionCase:
    def __init__(self, seed, device, conversion, kernels=conversion_cuda):
        self.seed = seed
        self.parts = conversion.parts
        self.kernels = kernels
        shape = (NUM_BLOCKS, conversion.num_heads, NUM_SLOTS)
        target_row_size = _DS_MLA_ROW_BYTES if conversion.target_dtype == DS_MLA else conversion.row_size
        self.source = torch.empty(*shape, conversion.row_size, dtype=conversion.source_dtype, device=device)
        self.target = torch.empty(*shape, target_row_size, dtype=conversion.target_dtype, device=device)
        # As in a prefill pool, the two lists are rows of one tensor, so the second is not aligned.
        self.source_ids, self.target_ids = torch.tensor([[5, 1, 2], [0, 4, 3]]).to(device)

    def fill(self):
        torch.manual_seed(self.seed)
        rows = random_rows(*self.source.shape)
        if self.source.dtype == FP8:
            rows = rows.nan_to_num().clamp(-448, 448)
        self.source.copy_(rows.to(self.source.dtype))
        self.target.view(torch.uint8).fill_(7)  # The blocks that are not listed must keep this.
        self.expected = self.target.cpu().clone()
        conversion_reference.convert(
            self.source.cpu(), self.expected, self.source_ids.cpu(), self.target_ids.cpu(), self.parts
        )

    def launch(self):
        self.kernels.convert(self.source, self.target, self.source_ids, self.target_ids, self.parts)

    def check(self):
        assert torch.equal(self.target.cpu().view(torch.uint8), self.expected.view(torch.uint8))


def random_caches(device="cpu"):
    caches = {}
    for name, lanes in LANES.items():
        shape = (NUM_BLOCKS, len(lanes), NUM_SLOTS, _ROW_BYTES[name])
        caches[name] = torch.randint(256, shape, dtype=torch.uint8).to(device)
    return caches


class HeadChecksumsCase:
    def __init__(self, seed, device, kernels=head_checksums_cuda):
        torch.manual_seed(seed)
        self.kernels = kernels
        self.caches = random_caches(device)
        self.runs = runs_of(self.caches, LANES).to(device)
        self.block_ids = torch.tensor([4, 0, 5]).to(device)
        self.sums = torch.empty(len(self.block_ids), NUM_LANES, dtype=torch.int64, device=device)

    def fill(self):
        self.sums.zero_()
        self.expected = self.sums.cpu().clone()
        host_caches = {name: cache.cpu() for name, cache in self.caches.items()}
        head_checksums_reference.sum_heads(runs_of(host_caches, LANES), self.block_ids.cpu(), self.expected)

    def launch(self):
        self.kernels.sum_heads(self.runs, self.block_ids, self.sums)

    def check(self):
        assert self.expected.unique().numel() == self.expected.numel()
        assert torch.equal(self.sums.cpu(), self.expected)
