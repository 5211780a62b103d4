"""The time of the guard's two kernels in a step of decode, and the rate of its checksums."""

from collections.abc import Callable

import torch

from attention_backends.guard.checksums import cuda as checksum_kernels
from attention_backends.guard.checksums.layout import Work, pieces_of
from attention_backends.guard.findings import CLEAN, CODE, FINDING_COLUMNS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CHECK_TILE, GroupInputs, Records, stamp_of
from attention_backends.guard.tags import cuda
from gpu_checks.plan import Plan
from gpu_checks.report import Report
from gpu_checks.timing import copies_past_l2, microseconds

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
            checksums=torch.zeros_like(owners),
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


def _seal_or_verify(cache: torch.Tensor) -> Callable[[], None]:
    """Launches the checksums of every block of a cache, which is [layers, blocks, bytes]."""
    num_blocks = cache.shape[1]
    pieces = pieces_of({0: list(cache)}).cuda()
    owners, checksums = torch.zeros(2, num_blocks, dtype=torch.int64).cuda()
    zeros = [0] * num_blocks
    work = torch.tensor([list(range(num_blocks)), zeros, zeros, zeros]).cuda()
    return lambda: checksum_kernels.seal_or_verify(pieces, owners, checksums, Work(*work.clone()))


def measure(report: Report, plan: Plan) -> None:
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
        num_layers, num_blocks = (2, 2) if plan.rehearsal else (61, 256)  # Kimi's layers.
        cache = torch.ones(num_layers, num_blocks, 64 * 576, dtype=torch.uint8, device="cuda")
        taken = microseconds([_seal_or_verify(cache)])
        report.add("Checksums", {"MiB": cache.nbytes >> 20, "GB/s": cache.nbytes / taken / 1e3})
