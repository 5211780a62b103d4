import struct

import pytest
import torch

from attention_backends.kernels.conversion import cpu, reference
from attention_backends.kernels.conversion.rows import DS_MLA, FP8, RowParts
from attention_backends.kernels.gqa import reference as gqa

from rig.kernels.handoff_cases import CONVERSIONS, ConversionCase, random_rows
from rig.kernels.kernel_cases import verify

FIRST_BLOCK = torch.tensor([0])


def converted(source, dtype, row_size, parts):
    """A cache of one block, in another format."""
    target = torch.zeros(*source.shape[:-1], row_size, dtype=dtype)
    reference.convert(source, target, FIRST_BLOCK, FIRST_BLOCK, parts)
    return target


@pytest.mark.parametrize("conversion", CONVERSIONS, ids=str)
def test_cpu_kernel_matches_the_reference(conversion):
    verify("conversion", ConversionCase(0, "cpu", conversion, cpu))


def test_block_is_what_a_decode_pool_would_have_written_itself():
    torch.manual_seed(0)
    rows = random_rows(1, 2, 16, 128).bfloat16()
    parts = RowParts(first_size=64, first_scale=0.013, second_scale=3.7)
    keys, values = rows[0].transpose(0, 1).chunk(2, -1)
    written = torch.zeros(1, 2, 16, 128, dtype=FP8)
    gqa.write(written, keys, values, torch.arange(16), parts.first_scale, parts.second_scale)
    assert torch.equal(converted(rows, FP8, 128, parts).view(torch.uint8), written.view(torch.uint8))


def test_ds_mla_row_has_the_codes_then_the_scales_then_the_rotary_part():
    row = torch.zeros(576)
    row[[0, 1, 128, 256, 512, 575]] = torch.tensor([448, -2, 450, 1e-3, 1, -2])
    block = converted(row.bfloat16().view(1, 1, 1, -1), DS_MLA, 656, RowParts(512))
    row_bytes = bytes(block.flatten().tolist())
    codes = row_bytes[:512]
    scales = row_bytes[512:528]
    rotary = row_bytes[528:]
    assert [codes[column] for column in (0, 1, 128, 256)] == [0x7E, 0xC0, 0x76, 0x50]  # 448, -2, 224 and 8.
    assert struct.unpack("<4f", scales) == (1, 2, 2**-13, 2**-13)
    assert rotary[:2] + rotary[-2:] == bytes([0x80, 0x3F, 0x00, 0xC0])  # 1 and -2.


@pytest.mark.parametrize(("dtype", "row_size"), [(FP8, 576), (DS_MLA, 656)])
def test_fp8_block_widens_to_within_half_a_step(dtype, row_size):
    torch.manual_seed(0)
    rows = torch.randn(1, 1, 16, 576).bfloat16()
    parts = RowParts(first_size=512, first_scale=0.25, second_scale=0.25)
    rounded = converted(rows, dtype, row_size, parts)
    widened = converted(rounded, torch.bfloat16, 576, parts)
    torch.testing.assert_close(widened, rows, rtol=2**-4, atol=2**-12)
