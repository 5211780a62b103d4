import itertools

import pytest
import torch

from attention_backends.guard.checksums import cpu
from attention_backends.guard.checksums.layout import pieces_of

from rig.kernels.checksum_cases import BLOCKS, ORDERS, assert_matches_reference, random_layers, work_for
from rig.processes import run_python


def checksums_of(layers):
    owners, checksums = torch.zeros(2, BLOCKS, dtype=torch.int64)
    cpu.seal_or_verify(pieces_of({0: layers}), owners, checksums, work_for(range(BLOCKS), [0] * BLOCKS))
    return checksums


def test_cpu_kernel_matches_the_reference():
    assert_matches_reference(cpu)


def test_triton_kernel_matches_the_reference_in_the_interpreter():
    code = "from rig.kernels import checksum_cases as cases; cases.assert_matches_reference(cases.cuda)"
    run_python("-c", code, TRITON_INTERPRET="1")


@pytest.mark.parametrize("order", ORDERS)
def test_every_byte_counts_for_its_own_block_alone(order):
    torch.manual_seed(0)
    layers = random_layers(order, 2, 4)
    sound = checksums_of(layers)
    for count, (layer, *at) in enumerate(itertools.product(layers, range(2), range(16), range(4))):
        layer[3, *at] ^= 1 << count % 8
        assert (checksums_of(layers) != sound).nonzero().tolist() == [[3]]
        layer[3, *at] ^= 1 << count % 8


def test_every_word_has_a_key_of_its_own():
    """So no exchange of two words, rows or layers goes unseen."""
    layers, seen = [torch.zeros(BLOCKS, 9000, dtype=torch.int32) for _ in range(2)], {0}
    seen.add(int(checksums_of(layers)[0]))  # Not 0, which stands for no checksum.
    for layer, first in itertools.product(layers, range(0, 9000, BLOCKS)):
        layer[range(BLOCKS), range(first, first + BLOCKS)] = 1
        seen.update(checksums_of(layers).tolist())
        layer.zero_()
    assert len(seen) == 2 + 2 * 9000


def test_blocks_that_are_not_whole_words_are_refused():
    with pytest.raises(ValueError, match='"checksums"'):
        pieces_of({0: [torch.zeros(4, 6, dtype=torch.uint8)]})
