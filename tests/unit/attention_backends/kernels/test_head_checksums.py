import torch

from attention_backends.kernels.head_checksums import cpu
from attention_backends.kernels.head_checksums.runs import runs_of

from rig.kernels.handoff_cases import BLOCKS, HeadChecksumsCase, random_caches, runs_for
from rig.kernels.kernel_cases import verify


def checksums_of(runs):
    sums = torch.zeros(BLOCKS, 3, dtype=torch.int64)
    cpu.sum_heads(runs, torch.arange(BLOCKS), sums)
    return sums


def test_cpu_kernel_matches_the_reference():
    verify("checksums", HeadChecksumsCase(0, "cpu", cpu))


def test_every_byte_counts_for_its_own_block_and_head_alone():
    torch.manual_seed(0)
    runs = runs_for(caches := random_caches())
    sound, head = checksums_of(runs), caches["layers.1.attn"][3, 1].view(-1)
    for at in range(len(head)):
        head[at] ^= 1 << at % 8
        assert (checksums_of(runs) != sound).nonzero().tolist() == [[3, 1]]
        head[at] ^= 1 << at % 8


def test_ranks_that_share_the_heads_and_layers_add_up_to_the_whole():
    torch.manual_seed(0)
    caches = random_caches()
    shares = [
        {name: (cache[:, head, None].clone(), [2 if "indexer" in name else head])}
        for name, cache in caches.items()
        for head in range(cache.shape[1])
    ]
    assert torch.equal(sum(checksums_of(runs_of(share)) for share in shares), checksums_of(runs_for(caches)))


def test_exchanged_layers_change_every_checksum():
    torch.manual_seed(0)
    first, second = torch.randint(256, (2, BLOCKS, 3, 16, 128), dtype=torch.uint8)
    sound, exchanged = (
        checksums_of(runs_of({"layers.0": (a, range(3)), "layers.1": (b, range(3))}))
        for a, b in ((first, second), (second, first))
    )
    assert (sound != exchanged).all()
