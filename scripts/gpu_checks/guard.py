"""The time of the guard's tag kernels in a step of decode, and the speed of its sentinels and its audits."""

from collections.abc import Callable

import torch

from attention_backends.guard.checksums import cuda as checksum_kernels
from attention_backends.guard.checksums.layout import Contents, Layer, pieces_of
from attention_backends.guard.findings import CLEAN, CODE, FINDING_COLUMNS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CHECK_TILE, GroupInputs, Records, stamp_of
from attention_backends.guard.tags import cuda
from engine_ext.tuning.timing import copies_past_l2, microseconds
from gpu_checks.plan import Suite
from gpu_checks.report import GpuReport

_GEOMETRY = Geometry(16)
_TARGET_MICROSECONDS = 30


def _decode_step(batch: int, context: int, findings: torch.Tensor) -> Callable[[], None]:
    """Launches a sound step in which each request writes its last position."""
    block_size = _GEOMETRY.block_size
    host_tokens = torch.randint(50000, (batch, context), dtype=torch.int32).pin_memory()  # Where vLLM keeps them.
    tokens = host_tokens.cuda()
    with torch.device("cuda"):
        table = 1 + torch.randperm(batch * context // block_size).view(batch, -1)
        owners = torch.randint(2, 2**62, (1 + table.numel(),))
        tags = owners[table].repeat_interleave(block_size, 1)
        stamps = torch.zeros(len(owners), block_size, dtype=torch.int32)
        stamps[table] = stamp_of(tags, torch.arange(context), tokens).view(batch, -1, block_size)
        records = Records(
            owners=owners,
            stamps=stamps,
            lengths=torch.zeros_like(owners),
            expected=owners[table],
            tile_sums=torch.zeros(batch, context // CHECK_TILE + 1, dtype=torch.int64),
        )
        inputs = GroupInputs(
            rows=torch.arange(batch),
            query_start_loc=torch.arange(batch + 1).int(),
            seq_lens=torch.full((batch,), context).int(),
            input_ids=tokens[:, -1].clone(),
            tokens=host_tokens,
            block_table=table.int(),
            slots=table[:, -1] * block_size + block_size - 1,
        )

    def launch() -> None:
        cuda.stamp(records, _GEOMETRY, inputs, findings)
        cuda.check(records, _GEOMETRY, inputs, findings)

    launch()  # A request's first step reads all its tokens.
    return launch


def _byte_checks(cache: torch.Tensor) -> tuple[Callable[[], None], Callable[[], None]]:
    """Launches of an audit, and of the sentinels, for one request that holds all of a cache but its null block.

    `cache` is [layers, blocks, 1, 1, slots, bytes].
    """
    num_layers, num_blocks, _, _, block_size, _ = cache.shape
    with torch.device("cuda"):
        owners = torch.arange(num_blocks)
        checksums = torch.zeros(num_blocks, block_size, dtype=torch.int64)
        lengths = torch.zeros_like(owners)
        changed = torch.zeros_like(owners)
        slots = torch.arange(num_blocks * block_size)
        row = torch.zeros(1, dtype=torch.int64)
        findings = torch.tensor([[CLEAN, (num_blocks - 1) * block_size, 0]])
    pieces = pieces_of([Layer([layer]) for layer in cache.unbind()]).cuda()
    contents = Contents(pieces, owners, lengths, checksums, checksums.int(), num_layers, block_size)
    checksum_kernels.record(contents, slots)

    # The sentinels' kernel reads only the fields that are given.
    held = owners[None, 1:]
    records = Records._make([row] * len(Records._fields))._replace(owners=owners, expected=held)
    inputs = GroupInputs._make([row] * len(GroupInputs._fields))._replace(block_table=held.int())
    return (
        lambda: checksum_kernels.verify(contents, owners, owners, changed),
        lambda: checksum_kernels.check_sentinels(contents, records, Geometry(block_size), inputs, findings),
    )


def measure(report: GpuReport, plan: Suite) -> None:
    batch, context = plan.typical
    with report.attempt("guard, at full size"):
        findings = torch.zeros(batch, FINDING_COLUMNS, dtype=torch.int64, device="cuda")
        num_copies = copies_past_l2(batch * context * torch.int32.itemsize)  # Of the stamps.
        taken = microseconds([_decode_step(batch, context, findings) for _ in range(num_copies)])
        assert (findings[:, CODE] == CLEAN).all(), "a sound batch was flagged"
        outcome = "met" if taken <= _TARGET_MICROSECONDS else "MISSED"
        targets = f"{outcome} {_TARGET_MICROSECONDS} µs"
        report.add("Guard", {"batch": batch, "context": context, "µs": taken, "targets": targets})
    with report.attempt("checksums, at full size"):
        num_layers, num_blocks = (2, 2) if plan.rehearsal else (61, 2048)  # Kimi's layers, at 128k tokens.
        cache = torch.ones(num_layers, num_blocks, 1, 1, 64, 576, dtype=torch.uint8, device="cuda")
        audit, sentinels = (microseconds([launch]) for launch in _byte_checks(cache))
        row = {"MiB": cache.nbytes >> 20, "audit, GB/s": cache.nbytes / audit / 1e3, "sentinels, µs": sentinels}
        report.add("Checksums", row)
