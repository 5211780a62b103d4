"""Attention over the 4-bit cache on the CPU, from the parts of GQA's.

A task has one softmax for each row, to which it adds the first tokens, the packed ones and the recent ones. Its queries
see the first two as queries RECENT_TOKENS earlier would, so for those the task is moved back by that much.
"""

import numba
import numpy as np

from attention_backends.kernels.gqa import cpu_few_rows as few
from attention_backends.kernels.gqa import cpu_many_rows as many
from attention_backends.kernels.gqa.cpu_task import (
    CHUNK,
    NO_WINDOW,
    Fields,
    Layout,
    Scales,
    Sizes,
    Task,
    cut_into_runs,
    task_and_request,
)
from attention_backends.kernels.int4 import cpu_decode
from attention_backends.kernels.int4.cpu_read import Packed, read_first_tokens, read_packed
from attention_backends.kernels.int4.cpu_write import SlotShape
from attention_backends.kernels.int4.layout import (
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    RECENT_TOKENS,
)
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import WIDE, Array


@v.uncounted
def _add_older_to_many_rows(rows: many.Rows, cache: Packed, task: Task, sizes: Sizes, scales: Scales) -> None:
    """The rows share each chunk, so it is widened once."""
    end = task.first_position + task.num_tokens
    num_first = min(end, FIRST_TOKENS)
    read_first_tokens(cache, rows.slot_size, num_first, rows.chunk)
    many.add_chunk(rows, 0, num_first, task, sizes, scales)
    slot = FIRST_SLOTS
    while slot < end + LAG:
        num_slots = min(CHUNK - slot % CHUNK, end + LAG - slot)
        read_packed(cache, rows.slot_size, slot, num_slots, rows.chunk, rows.scores)
        many.add_chunk(rows, slot - LAG, num_slots, task, sizes, scales)
        slot += num_slots


@v.serial
def _add_older_to_few_rows(rows: few.Rows, cache: Packed, task: Task, sizes: Sizes, scales: Scales) -> None:
    """For GQA. The rows have taken in nothing yet."""
    cpu_decode.add_packed(rows, cache, task, sizes, scales.scores)
    num_first = min(task.first_position + task.num_tokens, FIRST_TOKENS)
    read_first_tokens(cache, rows.slot_size, num_first, rows.chunk)
    few.add_chunk(rows, 0, num_first, task, sizes, scales)


@v.threaded
def attend(
    query: Array,
    packed: Array,
    layout_fields: Fields,
    recent: Array,
    recent_layout_fields: Fields,
    shape_fields: Fields,
    query_start_loc: Array,
    seq_lens: Array,
    block_table: Array,
    table_width: int,
    recent_table: Array,
    recent_table_width: int,
    out: Array,
    group: int,
    score_scale: float,
    num_threads: int,
) -> None:
    """As the reference, but MLA's query has been rotated and joined to its rotary part, and `out` is left rotated."""
    layout = Layout(*layout_fields)
    recent_layout = Layout(*recent_layout_fields)
    shape = SlotShape(*shape_fields)
    recent_sizes = Sizes(group, shape.head_size + shape.rope_size, shape.head_size, RECENT_TOKENS)
    older_sizes = Sizes(group, recent_sizes.key, recent_sizes.value, NO_WINDOW)
    counters = threads.new_counters(num_threads)
    runs = cut_into_runs(query_start_loc, seq_lens)
    for thread in numba.prange(num_threads):
        scales = Scales(score_scale, 1.0, 0.0, np.empty(0, np.float32))
        for task_id in threads.claimed(counters, thread, len(runs) * layout.kv_heads):
            task, request = task_and_request(runs, task_id, layout.kv_heads)
            older_task = Task(task.kv_head, task.first_token, task.num_tokens, task.first_position - RECENT_TOKENS)
            block_ids = block_table[request * table_width :]
            recent_ids = recent_table[request * recent_table_width :]
            views = (packed, packed.view(np.int8), packed.view(np.int16), packed.view(np.int32))
            cache = Packed(*views, layout, shape, block_ids, task.kv_head)
            if task.num_tokens * group < WIDE and not shape.rope_size:
                few_rows = few.start(query, recent_layout, task, recent_sizes)
                _add_older_to_few_rows(few_rows, cache, older_task, older_sizes, scales)
                few.add_context(few_rows, recent, recent_layout, recent_ids, task, recent_sizes, scales)
                few.finish(few_rows, out, layout.kv_heads, task, recent_sizes, scales)
            else:
                many_rows = many.start(query, recent_layout, task, recent_sizes, scales)
                _add_older_to_many_rows(many_rows, cache, older_task, older_sizes, scales)
                many.add_context(many_rows, recent, recent_layout, recent_ids, task, recent_sizes, scales)
                many.finish(many_rows, out, layout.kv_heads, task, recent_sizes, scales)
