import itertools

from engine_ext.handoff.decode.receiver import loaded_indices


def test_ranks_that_take_turns_digest_each_loaded_page_once():
    for pages, shards, hit in itertools.product(range(1, 12), (1, 2, 4), range(3)):
        loaded = max(-(-pages // shards) - hit, 0)
        found = [index for shard in range(shards) for index in loaded_indices(loaded, pages, shards, shard)]
        assert sorted(found) == list(range(hit * shards, pages))
