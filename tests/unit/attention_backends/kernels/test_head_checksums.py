import torch

from attention_backends.kernels.head_checksums import cpu
from attention_backends.kernels.head_checksums.runs import runs_of

from rig.kernels.handoff_cases import LANES, NUM_BLOCKS, NUM_LANES, HeadChecksumsCase, random_caches
from rig.kernels.kernel_cases import verify


def checksums_of(caches, lanes=LANES):
    sums = torch.zeros(NUM_BLOCKS, NUM_LANES, dtype=torch.int64)
    cpu.sum_heads(runs_of(caches, lanes), torch.arange(NUM_BLOCKS), sums)
    return sums


def test_cpu_kernel_matches_the_reference():
    verify("checksums", HeadChecksumsCase(0, "cpu", cpu))


def test_every_byte_counts_for_its_own_block_and_head_alone():
    torch.manual_seed(0)
    caches = random_caches()
    sound = checksums_of(caches)
    block_id = 3
    head = 1
    head_bytes = caches["layers.1.attn"][block_id, head].view(-1)
    for offset in range(len(head_bytes)):
        bit = 1 << (offset % 8)
        head_bytes[offset] ^= bit
        assert (checksums_of(caches) != sound).nonzero().tolist() == [[block_id, head]]
        head_bytes[offset] ^= bit


def test_ranks_that_share_the_heads_and_layers_add_up_to_the_whole():
    torch.manual_seed(0)
    caches = random_caches()
    shares = []
    for name, cache in caches.items():
        for head, lane in enumerate(LANES[name]):
            one_head = cache[:, head : head + 1].clone()
            shares.append(checksums_of({name: one_head}, {name: [lane]}))
    assert torch.equal(sum(shares), checksums_of(caches))


def test_exchanged_layers_change_every_checksum():
    torch.manual_seed(0)
    first, second = torch.randint(256, (2, NUM_BLOCKS, NUM_LANES, 16, 128), dtype=torch.uint8)
    lanes = {"layers.0": range(NUM_LANES), "layers.1": range(NUM_LANES)}
    sound = checksums_of({"layers.0": first, "layers.1": second}, lanes)
    exchanged = checksums_of({"layers.0": second, "layers.1": first}, lanes)
    assert (sound != exchanged).all()
