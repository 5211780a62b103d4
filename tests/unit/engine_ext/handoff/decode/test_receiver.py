import itertools

from engine_ext.handoff.decode.receiver import loaded_indices


def test_ranks_that_take_turns_checksum_each_loaded_block_once():
    for blocks, shards, hit in itertools.product(range(1, 12), (1, 2, 4), range(3)):
        loaded = max(-(-blocks // shards) - hit, 0)
        found = [index for shard in range(shards) for index in loaded_indices(loaded, blocks, shards, shard)]
        assert sorted(found) == list(range(hit * shards, blocks))
