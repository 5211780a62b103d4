"""How the programs of the attention kernel share the work.

Each tile's context is cut into splits of about one length, whichever request it belongs to. Every program works this
out for itself, from lengths that it reads on the device. So a CUDA graph stays right, and balanced, as they change.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attention_backends.kernels.triton_attention.arguments import Config

# The records of the tiles to merge are int32 [1 + tiles, RECORD_SIZE]. The very first number is their count. Each later
# row has these columns:
RECORD_REQUEST = tl.constexpr(0)
RECORD_FIRST_ROW = tl.constexpr(1)
RECORD_FIRST_PARTIAL = tl.constexpr(2)  # A tile's partials follow one another.
RECORD_NUM_SPLITS = tl.constexpr(3)
RECORD_SIZE = tl.constexpr(4)

_LENGTH_UNIT = tl.constexpr(128)  # Work is counted in this many positions, so that no split is much shorter.

# A sum over the batch takes a barrier, so several numbers share one int64 sum. From the highest bits down:
#   of earlier programs:  partials (32 bits), tiles to merge (32)
#   of this program:      its number within its request (32 bits), the request (20), the splits of each tile (12)
_SPLIT_BITS = tl.constexpr(12)
MAX_SPLITS = tl.constexpr((1 << _SPLIT_BITS.value) - 1)


class Split(NamedTuple):
    """One program's work."""

    request: tl.tensor
    first_row: tl.tensor  # Of the tile, among the request's rows.
    number: tl.tensor  # Which of the tile's splits this is.
    num_splits: tl.tensor  # Of the tile. It is 0 for a program that has no work.
    partial: tl.tensor  # Where the result goes, if the tile has several splits.


@triton.jit
def record_pointer(records_ptr: tl.tensor, record: tl.tensor) -> tl.tensor:
    return records_ptr + (1 + record) * RECORD_SIZE


@triton.jit
def _count_work(
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    num_requests: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    spare_programs: tl.tensor,
    config: Config,
) -> tuple[tl.tensor, tl.tensor]:
    """Each request's number of tiles, and the number of splits in each of them. Both are [MAX_REQUESTS]."""
    requests = tl.arange(0, config.MAX_REQUESTS)
    is_request = requests < num_requests
    query_starts = tl.load(query_start_loc_ptr + requests, mask=is_request, other=0)
    query_lens = tl.load(query_start_loc_ptr + requests + 1, mask=is_request, other=0) - query_starts
    lengths = tl.load(seq_lens_ptr + requests, mask=is_request, other=0)
    if config.WINDOW:
        lengths = tl.minimum(lengths, config.WINDOW + config.ROWS // config.GROUP)
    units = tl.cdiv(tl.maximum(lengths, 1), _LENGTH_UNIT)

    is_served = (query_lens >= min_query_len) & (query_lens <= max_query_len)
    num_tiles = tl.where(is_served, tl.cdiv(query_lens * config.GROUP, config.ROWS), 0)
    units_per_split = tl.maximum(tl.cdiv(tl.sum(num_tiles * units, 0), spare_programs), 1)
    return num_tiles, tl.cdiv(units, units_per_split)


@triton.jit
def find_split(
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    records_ptr: tl.tensor,
    num_requests: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    spare_programs: tl.tensor,
    config: Config,
) -> Split:
    """This program's split. On the way, the programs write the records of the tiles to merge.

    Only requests with `min_query_len` to `max_query_len` new tokens are served. Under each key head they take a program
    for each tile, and up to `spare_programs` more. So there are fewer than `spare_programs` tiles to merge, and fewer
    than twice as many partials.
    """
    program = tl.program_id(0) // config.KV_HEADS
    requests = tl.arange(0, config.MAX_REQUESTS)
    num_tiles, splits_per_tile = _count_work(
        query_start_loc_ptr, seq_lens_ptr, num_requests, min_query_len, max_query_len, spare_programs, config
    )
    num_programs = num_tiles * splits_per_tile
    program_ends = tl.cumsum(num_programs, 0)
    is_own = (program_ends > program) & (program_ends - num_programs <= program)

    tiles_to_merge = tl.where(splits_per_tile > 1, num_tiles, 0)
    is_earlier = program_ends <= program
    packed_earlier = (tiles_to_merge * splits_per_tile).to(tl.int64) << 32 | tiles_to_merge
    earlier = tl.sum(tl.where(is_earlier, packed_earlier, 0), 0)
    # The number counts down, so a request's last tiles, which have the longest contexts, start first.
    packed_own = (program_ends - 1 - program).to(tl.int64) << 32 | requests << _SPLIT_BITS | splits_per_tile
    own = tl.sum(tl.where(is_own, packed_own, 0), 0)

    request = own.to(tl.int32) >> _SPLIT_BITS
    num_splits = own.to(tl.int32) & MAX_SPLITS
    number_in_request = (own >> 32).to(tl.int32)
    earlier_partials = (earlier >> 32).to(tl.int32)
    earlier_records = earlier.to(tl.int32)

    partial = earlier_partials + number_in_request
    tile = number_in_request // tl.maximum(num_splits, 1)
    number = number_in_request % tl.maximum(num_splits, 1)
    # The last program never has work, so every request counts as earlier.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(records_ptr, earlier_records)
    if num_splits > 1 and number == 0 and tl.program_id(0) % config.KV_HEADS == 0:
        record_ptr = record_pointer(records_ptr, earlier_records + tile)
        tl.store(record_ptr + RECORD_REQUEST, request)
        tl.store(record_ptr + RECORD_FIRST_ROW, tile * config.ROWS)
        tl.store(record_ptr + RECORD_FIRST_PARTIAL, partial)
        tl.store(record_ptr + RECORD_NUM_SPLITS, num_splits)
    return Split(request, tile * config.ROWS, number, num_splits, partial)
