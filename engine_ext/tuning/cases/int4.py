"""Work for the 4-bit cache's kernels, in Triton or on the CPU."""

import importlib
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.int4 import codec, cuda, reference
from attention_backends.kernels.int4.layout import (
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    RECENT_TOKENS,
    SLOTS_PER_FP16_ROW,
    Caches,
    RowShape,
    codes_and_scales,
    first_rows,
)
from engine_ext.tuning.cases.tolerances import TENSOR_CORES, assert_close
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

NAN_BYTE = 0xFF  # It is NaN in FP8, and two of them are in FP16.


class Int4Shape(NamedTuple):
    heads: int
    kv_heads: int = 1
    row: RowShape = cuda.MLA_SHAPE
    block_size: int = 64

    @property
    def is_mla(self) -> bool:
        return self.row.rope_size > 0

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def name(self) -> str:
        return cuda.shape_name(self.row, self.group)

    def tiles(self, gpu: Gpu) -> Tiers[Any]:
        return cuda.tiles(gpu, self.row, self.group)


def empty_caches(shape: Int4Shape, num_blocks: int, device: torch.device | str, num_layers: int = 2) -> Caches:
    """As in vLLM, the two overlay each other, and a block belongs to one or the other. Other layers lie in between."""
    page_bytes = shape.kv_heads * shape.block_size * shape.row.slot_bytes
    pages = torch.empty(num_blocks, num_layers, page_bytes, dtype=torch.uint8, device=device)[:, -1]
    recent_block = (shape.kv_heads, shape.block_size // SLOTS_PER_FP16_ROW, shape.row.size)
    recent = pages.view(torch.float16)[:, : math.prod(recent_block)].unflatten(1, recent_block)
    return Caches(shape.row, pages.unflatten(1, (shape.kv_heads, shape.block_size, -1)), recent)


def blocks_for(shape: Int4Shape, max_seq_len: int) -> tuple[int, int]:
    """The widths of the two block tables."""
    return math.ceil(max_seq_len / shape.block_size), math.ceil(SLOTS_PER_FP16_ROW * max_seq_len / shape.block_size)


class Int4Case:
    """A step of requests with `query_lens` new tokens: both writes, and attention. Without tiers, it is the CPU's."""

    def __init__(
        self,
        shape: Int4Shape,
        caches: Caches,
        query_lens: list[int],
        max_seq_len: int,
        tiers: Any,
        dtype: torch.dtype = torch.bfloat16,
        padding: int = 0,
    ) -> None:
        self.shape = shape
        self.caches = caches
        self.query_lens = query_lens
        self.max_seq_len = max_seq_len
        self.tiers = tiers
        self.max_decode_len = 1
        head_size, rope_size = shape.row
        self.scale = 3 * head_size**-0.5

        def empty(*sizes: int, dtype: torch.dtype = dtype) -> torch.Tensor:
            return caches.packed.new_zeros(sizes, dtype=dtype)

        num_tokens = sum(query_lens) + padding
        self.query = empty(shape.heads, num_tokens, head_size).transpose(0, 1)
        self.query_rope = empty(num_tokens, shape.heads, rope_size) if shape.is_mla else None
        self.new_rows = empty(num_tokens, shape.kv_heads, shape.row.size)
        self.out = empty(num_tokens, shape.heads, head_size)
        self.slots, self.recent_slots = empty(2, num_tokens, dtype=torch.int64)
        num_requests = len(query_lens)
        table, recent_table = (empty(num_requests, n, dtype=torch.int32) for n in blocks_for(shape, max_seq_len))
        starts, seq_lens = empty(num_requests + 1, dtype=torch.int32), empty(num_requests, dtype=torch.int32)
        self.batch = Batch(starts, seq_lens, table)
        self.recent_batch = Batch(starts, seq_lens, recent_table)

    def fill_batch(
        self, query_lens: list[int], seq_lens: list[int], block_ids: torch.Tensor, recent_block_ids: torch.Tensor
    ) -> None:
        """Everything but the caches. The padding's inputs and all the outputs are NaN."""
        self.batch.query_start_loc[:] = torch.tensor([0, *query_lens]).cumsum(0)
        self.batch.seq_lens[:] = torch.tensor(seq_lens)
        self.batch.block_table[:] = block_ids.view(len(query_lens), -1)
        self.recent_batch.block_table[:] = recent_block_ids.view(len(query_lens), -1)
        for tensor in (self.query, self.query_rope, self.new_rows):
            if tensor is not None:
                tensor.normal_()
                tensor[sum(query_lens) :] = torch.nan
        self.out.fill_(torch.nan)

        requests = torch.arange(len(query_lens)).repeat_interleave(torch.tensor(query_lens))
        positions = torch.cat([torch.arange(end - n, end) for n, end in zip(query_lens, seq_lens, strict=True)])
        for slots, batch, cache in (
            (self.slots, self.batch, self.caches.packed),
            (self.recent_slots, self.recent_batch, self.caches.recent),
        ):
            size = cache.shape[2]
            slots.fill_(-1)
            slots[: len(positions)] = (
                batch.block_table.cpu()[requests, positions // size].long() * size + positions % size
            )

    def fill(self) -> None:
        """Ragged lengths and shuffled blocks. Every byte that no query may see is NaN."""
        rng = random.Random(torch.randint(2**31, ()).item())
        query_lens = rng.sample(self.query_lens, len(self.query_lens))
        seq_lens = [self._random_seq_len(rng, query_len) for query_len in query_lens]
        sizes = [self.batch.block_table.numel(), self.recent_batch.block_table.numel()]
        tables = torch.randperm(len(self.caches.packed))[: sum(sizes)].split(sizes)
        self.fill_batch(query_lens, seq_lens, *tables)
        self.caches.packed.fill_(NAN_BYTE)
        for request, (query_len, seq_len) in enumerate(zip(query_lens, seq_lens, strict=True)):
            self._fill_context(request, seq_len - query_len)
        self.before = self.caches.packed.clone()

    def _random_seq_len(self, rng: random.Random, query_len: int) -> int:
        if query_len == 0:  # The request only pads the batch.
            return 0
        near_an_edge = rng.choice((FIRST_SLOTS, RECENT_TOKENS, RECENT_TOKENS + FIRST_TOKENS)) + rng.randint(-2, 2)
        seq_len = rng.choice((0, near_an_edge, rng.randint(0, self.max_seq_len), self.max_seq_len))
        return min(max(seq_len, query_len), self.max_seq_len)

    def _fill_context(self, request: int, length: int) -> None:
        """As earlier steps would have left it. Its tokens differ in size, so that a wrong scale shows."""
        row, packed, recent = self.caches
        rows = torch.randn(max(length, FIRST_TOKENS), self.shape.kv_heads, row.size)
        rows = (rows * (0.5 + torch.rand(len(rows), self.shape.kv_heads, 1))).half().to(packed.device)
        block_ids = self.batch.block_table[request]
        slots = torch.arange(FIRST_SLOTS, max(length, FIRST_SLOTS), device=packed.device)
        for plane, content in zip(codes_and_scales(packed), codec.encode(row, rows[slots - LAG]), strict=True):
            plane[block_ids[slots // packed.shape[2]], :, slots % packed.shape[2]] = content
        if length:
            first_rows(packed, row)[block_ids[0]] = rows[:FIRST_TOKENS].transpose(0, 1)
            codes_and_scales(packed)[0][block_ids[0], :, length:FIRST_SLOTS] = NAN_BYTE
        positions = torch.arange(max(length + 1 - RECENT_TOKENS, 0), length, device=packed.device)
        recent_ids = self.recent_batch.block_table[request, positions // recent.shape[2]]
        recent[recent_ids, :, positions % recent.shape[2]] = rows[positions]

    def _write(self, kernels: Any, caches: Caches) -> None:
        kernels.write_recent(caches, *self.new_rows.tensor_split([self.shape.row.head_size], -1), self.recent_slots)
        kernels.pack(caches, self.recent_batch, self.slots)

    def _attention_arguments(self, batch: Batch, out: torch.Tensor) -> tuple[Any, Any, Caches, Batch, Any, Any, float]:
        return self.query, self.query_rope, self.caches, batch, self.recent_batch.block_table, out, self.scale

    def attend(self) -> None:
        arguments = self._attention_arguments(self.batch, self.out)
        cuda.attend(*arguments, self.max_decode_len, max(self.query_lens), self.tiers)

    def launch(self) -> None:
        if self.tiers is None:
            cpu = importlib.import_module("attention_backends.kernels.int4.cpu")  # A GPU's machine may lack numba.
            self._write(cpu, self.caches)
            cpu.attend(*self._attention_arguments(self.batch, self.out))
        else:
            self._write(cuda, self.caches)
            self.attend()

    def expected(self, batch: Batch) -> torch.Tensor:
        """The reference's output over the caches as they are."""
        out = torch.full_like(self.out, torch.nan)
        reference.attend(*self._attention_arguments(batch, out))
        return out

    def check(self) -> None:
        self._check_writes()
        expected = self.expected(self.batch)
        for token in range(sum(self.query_lens)):
            # In Triton, the rotations of the query and of the output each round once more.
            assert_close(self.out[token], expected[token], 1 if self.tiers is None else TENSOR_CORES)

    def _check_writes(self) -> None:
        """A rotation's last bit depends on the order of its sums, and the best grid may be a near tie."""
        ours = self.caches
        theirs = empty_caches(self.shape, len(ours.packed), ours.packed.device, num_layers=1)
        theirs.packed.copy_(self.before)
        self._write(reference, theirs)
        recent_ids = self.recent_batch.block_table.flatten()
        torch.testing.assert_close(
            ours.recent[recent_ids], theirs.recent[recent_ids], rtol=1e-3, atol=1e-5, equal_nan=True
        )

        theirs.recent[recent_ids] = ours.recent[recent_ids]
        reference.pack(theirs, self.recent_batch, self.slots)
        is_changed = torch.zeros(ours.packed.shape[:3], dtype=torch.bool, device=ours.packed.device)
        our_planes, their_planes = codes_and_scales(ours.packed), codes_and_scales(theirs.packed)
        for our_plane, their_plane in zip(our_planes, their_planes, strict=True):
            is_changed |= (our_plane.view(torch.uint8) != their_plane.view(torch.uint8)).any(-1)
        for block_id, head, slot in is_changed.nonzero().tolist():
            self._check_near_tie(block_id, head, slot, our_planes, their_planes)

    def _check_near_tie(
        self,
        block_id: int,
        head: int,
        slot: int,
        our_planes: Sequence[torch.Tensor],
        their_planes: Sequence[torch.Tensor],
    ) -> None:
        tokens = (self.slots == block_id * self.shape.block_size + slot).nonzero()
        assert len(tokens) == 1, f"slot {slot} of block {block_id} was written, and is no token's"
        request = int(torch.searchsorted(self.batch.query_start_loc, tokens[0], right=True)) - 1
        position = int(self.batch.seq_lens[request] - self.batch.query_start_loc[request + 1] + tokens[0])
        assert position >= FIRST_SLOTS, "a first token was changed"
        index, place = divmod(position - LAG, self.caches.recent.shape[2])
        row = self.caches.recent[self.recent_batch.block_table[request, index], head, place]
        our_error, their_error = (
            (codec.decode(self.shape.row, *(plane[block_id, head, slot] for plane in planes)) - row).norm()
            for planes in (our_planes, their_planes)
        )
        assert our_error < 1.002 * their_error, f"position {position} is rounded worse than by the reference"


def int4_case(
    shape: Int4Shape,
    query_lens: list[int],
    max_seq_len: int,
    tiers: Any,
    device: torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    num_layers: int = 2,
) -> Int4Case:
    num_blocks = len(query_lens) * sum(blocks_for(shape, max_seq_len)) + 2
    return Int4Case(
        shape, empty_caches(shape, num_blocks, device, num_layers), query_lens, max_seq_len, tiers, dtype, 2
    )
