import itertools
import math

from engine_ext.handoff.decode.receiver import loaded_block_indices


def test_ranks_that_take_turns_sum_each_loaded_block_once():
    for num_blocks, dcp_size, hits_per_rank in itertools.product(range(1, 12), (1, 2, 4), range(3)):
        num_loaded = max(math.ceil(num_blocks / dcp_size) - hits_per_rank, 0)
        block_indices = []
        for dcp_rank in range(dcp_size):
            block_indices += loaded_block_indices(num_loaded, num_blocks, dcp_size, dcp_rank)
        assert sorted(block_indices) == list(range(hits_per_rank * dcp_size, num_blocks))
