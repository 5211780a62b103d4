import itertools

import pytest
import torch

from attention_backends.guard.checksums import cpu
from attention_backends.guard.checksums.layout import Layer, pieces_of
from attention_backends.guard.geometry import Geometry

from rig.kernels.checksum_cases import ORDERS, assert_matches_reference, contents_of, random_tensors
from rig.processes import run_python

BLOCKS, SLOTS = 4, 8


def sums_of(layers):
    """The checksum and the sentinel of every slot."""
    contents = contents_of(layers, *torch.zeros(2, BLOCKS, dtype=torch.int64), SLOTS)
    cpu.record(cpu.operand(contents), torch.arange(BLOCKS * SLOTS))
    return contents.checksums, contents.sentinels


def test_cpu_kernels_match_the_reference():
    assert_matches_reference(cpu)


def test_triton_kernels_match_the_reference_in_the_interpreter():
    code = "from rig.kernels import checksum_cases as cases; cases.assert_matches_reference(cases.cuda, range(6))"
    run_python("-c", code, TRITON_INTERPRET="1")


@pytest.mark.parametrize("is_by_slot", [True, False])
@pytest.mark.parametrize("order", ORDERS)
def test_every_byte_counts_for_one_slot_alone(order, is_by_slot):
    """That is its own slot, or the last of its block if the layer's format is not known."""
    torch.manual_seed(0)
    tensors = random_tensors(order, BLOCKS, SLOTS, heads=2, content=4, parts=2)
    layers = [Layer([tensor], is_by_slot) for tensor in tensors]
    sound, _ = sums_of(layers)
    places = itertools.product(tensors, range(2), range(2), range(SLOTS // 2), range(4))
    for count, (tensor, part, head, slot, byte) in enumerate(places):
        tensor[3, part, head, slot, byte] ^= 1 << count % 8
        offset = part * SLOTS // 2 + slot if is_by_slot else SLOTS - 1
        assert (sums_of(layers)[0] != sound).nonzero().tolist() == [[3, offset]]
        tensor[3, part, head, slot, byte] ^= 1 << count % 8


def test_compressed_entry_counts_for_the_slot_that_completes_it():
    torch.manual_seed(0)
    tensor, _ = random_tensors(ORDERS[0], BLOCKS, SLOTS // 4, heads=1, content=8)
    layers = [Layer([tensor], slots_per_entry=4)]
    sound = sums_of(layers)
    tensor[3, 0, 0, 0, 5] ^= 1
    checksums, sentinels = (
        (found != before).nonzero().tolist() for found, before in zip(sums_of(layers), sound, strict=True)
    )
    assert checksums == [[3, 3]]
    assert sentinels == [[3, 3], [3, 4], [3, 5], [3, 6]]


def test_sentinel_reads_one_sector_of_each_layer():
    torch.manual_seed(0)
    tensors = random_tensors(ORDERS[0], BLOCKS, SLOTS, heads=2, content=300)
    layers = [Layer([tensor]) for tensor in tensors]
    _, sound = sums_of(layers)
    counted = []
    for layer, head, byte in itertools.product(range(2), range(2), range(300)):
        tensors[layer][1, 0, head, 5, byte] ^= 16
        if not torch.equal(sums_of(layers)[1], sound):
            counted.append((layer, head, byte))
        tensors[layer][1, 0, head, 5, byte] ^= 16
    assert counted == list(itertools.product(range(2), [0], range(32)))


def test_every_word_of_a_slot_has_a_key_of_its_own():
    """So no exchange of two words, heads or layers goes unseen."""
    tensors = [torch.zeros(BLOCKS, 1, 1, SLOTS, 1200, dtype=torch.int32) for _ in range(2)]
    seen = set()
    for tensor, first in itertools.product(tensors, range(0, 1200, SLOTS)):
        tensor[1, 0, 0, range(SLOTS), range(first, first + SLOTS)] = 1
        seen.update(sums_of([Layer([each]) for each in tensors])[0][1, :SLOTS].tolist())
        tensor.zero_()
    assert len(seen - {0}) == 2 * 1200


@pytest.mark.parametrize("geometry", [Geometry(4), *(Geometry(4, 0, 0, 3, rank, 2) for rank in range(3))])
def test_count_of_a_ranks_positions_agrees_with_their_locations(geometry):
    counts = geometry.locate(torch.arange(40)).is_on_rank.cumsum(0)
    assert torch.equal(geometry.num_on_rank(torch.arange(1, 41)), counts)
    assert [geometry.num_on_rank(end) for end in range(1, 41)] == counts.tolist()


def test_blocks_that_are_not_whole_words_are_refused():
    with pytest.raises(ValueError, match='"checksums"'):
        pieces_of([Layer([torch.zeros(4, 1, 1, 2, 3, dtype=torch.uint8)])])
