import struct

import pytest
import torch

from attention_backends.kernels.conversion import cpu, reference
from attention_backends.kernels.conversion.reference import FP8, Row
from attention_backends.kernels.gqa import reference as gqa

from rig.kernels.handoff_cases import CONVERSIONS, DS_MLA, ConversionCase, random_rows
from rig.kernels.kernel_cases import verify

FIRST_BLOCK = torch.zeros(2, 1, dtype=torch.int64)


def converted(source, dtype, size, row):
    target = torch.zeros(*source.shape[:3], size, dtype=dtype)
    reference.convert(source, target, FIRST_BLOCK, row)
    return target


@pytest.mark.parametrize("kind", CONVERSIONS, ids=str)
def test_cpu_kernel_matches_the_reference(kind):
    verify("conversion", ConversionCase(0, "cpu", kind, cpu))


def test_block_is_what_a_decoder_would_have_written_itself():
    torch.manual_seed(0)
    rows, written = random_rows(1, 2, 16, 128).bfloat16(), torch.zeros(1, 2, 16, 128, dtype=FP8)
    gqa.write(written, *rows[0].transpose(0, 1).chunk(2, -1), torch.arange(16), 0.013, 3.7)
    assert torch.equal(converted(rows, FP8, 128, Row(64, 0.013, 3.7)).view(torch.uint8), written.view(torch.uint8))


def test_ds_mla_row_has_the_codes_then_the_scales_then_the_rotary_part():
    row = torch.zeros(576)
    row[[0, 1, 128, 256, 512, 575]] = torch.tensor([448, -2, 450, 1e-3, 1, -2])
    found = bytes(converted(row.bfloat16().view(1, 1, 1, -1), DS_MLA, 656, Row(512)).flatten().tolist())
    assert struct.unpack("<4f", found[512:528]) == (1, 2, 2**-13, 2**-13)
    assert [found[at] for at in (0, 1, 128, 256)] == [0x7E, 0xC0, 0x76, 0x50]  # 448, -2, 224 and 8.
    assert found[528:530] + found[654:] == bytes([0x80, 0x3F, 0x00, 0xC0])


@pytest.mark.parametrize(("dtype", "size"), [(FP8, 576), (DS_MLA, 656)])
def test_fp8_block_widens_to_within_half_a_step(dtype, size):
    torch.manual_seed(0)
    rows, row = torch.randn(1, 1, 16, 576).bfloat16(), Row(512, 0.25, 0.25)
    back = converted(converted(rows, dtype, size, row), torch.bfloat16, 576, row)
    torch.testing.assert_close(back, rows, rtol=2**-4, atol=2**-12)
