import itertools

import pytest
import torch

from attention_backends.guard.checksums import cpu
from attention_backends.guard.checksums.reference import pieces_of

from rig.kernels.checksum_cases import ORDERS, PAGES, assert_matches_reference, random_layers, work_for
from rig.processes import run_python


def digests_of(layers):
    owners, digests = torch.zeros(2, PAGES, dtype=torch.int64)
    cpu.attest(pieces_of({0: layers}), owners, digests, work_for(range(PAGES), [0] * PAGES))
    return digests


def test_cpu_kernel_matches_the_reference():
    assert_matches_reference(cpu)


def test_triton_kernel_matches_the_reference_in_the_interpreter():
    code = "from rig.kernels import checksum_cases as cases; cases.assert_matches_reference(cases.cuda)"
    run_python("-c", code, TRITON_INTERPRET="1")


@pytest.mark.parametrize("order", ORDERS)
def test_every_byte_counts_for_its_own_page_alone(order):
    torch.manual_seed(0)
    layers = random_layers(order, 2, 4)
    sound = digests_of(layers)
    for count, (layer, *at) in enumerate(itertools.product(layers, range(2), range(16), range(4))):
        layer[3, *at] ^= 1 << count % 8
        assert (digests_of(layers) != sound).nonzero().tolist() == [[3]]
        layer[3, *at] ^= 1 << count % 8


def test_every_word_has_a_key_of_its_own():
    """So no exchange of two words, rows or layers goes unseen."""
    layers, seen = [torch.zeros(PAGES, 9000, dtype=torch.int32) for _ in range(2)], {0}
    seen.add(int(digests_of(layers)[0]))  # Not 0, which stands for no digest.
    for layer, first in itertools.product(layers, range(0, 9000, PAGES)):
        layer[range(PAGES), range(first, first + PAGES)] = 1
        seen.update(digests_of(layers).tolist())
        layer.zero_()
    assert len(seen) == 2 + 2 * 9000


def test_pages_that_are_not_whole_words_are_refused():
    with pytest.raises(ValueError, match='"checksums"'):
        pieces_of({0: [torch.zeros(4, 6, dtype=torch.uint8)]})
