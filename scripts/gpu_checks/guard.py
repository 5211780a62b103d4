"""The time of the guard's two kernels in a step of decode, and the rate of its checksums."""

from collections.abc import Callable

import torch

from attention_backends.guard.checksums import cuda as checksum_kernels
from attention_backends.guard.checksums.reference import pieces_of
from attention_backends.guard.tags import cuda, reference
from attention_backends.guard.tags.reference import CLEAN, TILE, Geometry, Records, Step
from gpu_checks.plan import Plan
from gpu_checks.report import Report
from gpu_checks.timing import copies_past_l2, microseconds

_GEOMETRY, _TARGET = Geometry(16), 30


def _decode_step(batch: int, context: int, verdicts: torch.Tensor) -> Callable[[], None]:
    size = _GEOMETRY.block_size
    host_tokens = torch.randint(50000, (batch, context), dtype=torch.int32).pin_memory()  # Where vLLM keeps them.
    tokens = host_tokens.cuda()
    with torch.device("cuda"):
        table = 1 + torch.randperm(batch * context // size).view(batch, -1)
        owners = torch.randint(2, 2**62, (1 + table.numel(),))
        stamps = torch.zeros(len(owners), size, dtype=torch.int32)
        stamps[table] = reference.stamp_of(
            owners[table].repeat_interleave(size, 1), torch.arange(context), tokens
        ).view(batch, -1, size)
        verified = torch.zeros(batch, context // TILE + 1, dtype=torch.int64)
        records = Records(owners, stamps, torch.zeros_like(owners), owners[table], verified)
        lengths = torch.arange(batch + 1).int(), torch.full((batch,), context).int()
        slots = table[:, -1] * size + size - 1
        step = Step(torch.arange(batch), *lengths, tokens[:, -1].clone(), host_tokens, table.int(), slots)

    def launch() -> None:
        cuda.stamp(records, _GEOMETRY, step, verdicts)
        cuda.check(records, _GEOMETRY, step, verdicts)

    launch()  # A request's first step reads all its tokens.
    return launch


def _seal_or_verify(cache: torch.Tensor) -> Callable[[], None]:
    blocks = cache.shape[1]
    pieces, owners, checksums = pieces_of({0: list(cache)}).cuda(), *torch.zeros(2, blocks, dtype=torch.int64).cuda()
    work = torch.cat([torch.arange(blocks), torch.zeros(3 * blocks, dtype=torch.int64)]).cuda()
    return lambda: checksum_kernels.seal_or_verify(pieces, owners, checksums, work.clone())


def measure(report: Report, plan: Plan) -> None:
    batch, context = plan.typical
    with report.attempt("guard, at full size"):
        verdicts = torch.zeros(batch, 3, dtype=torch.int64, device="cuda")
        taken = microseconds(
            [_decode_step(batch, context, verdicts) for _ in range(copies_past_l2(batch * context * 4))]
        )
        assert (verdicts[:, 0] == CLEAN).all(), "a sound batch was flagged"
        outcome = f"{'met' if taken <= _TARGET else 'MISSED'} {_TARGET} µs"
        report.add("Guard", {"batch": batch, "context": context, "µs": taken, "targets": outcome})
    with report.attempt("checksums, at full size"):
        cache = torch.ones(
            2 if plan.rehearsal else 61, 2 if plan.rehearsal else 256, 64 * 576, dtype=torch.uint8, device="cuda"
        )
        report.add(
            "Checksums",
            {"MiB": cache.nbytes >> 20, "GB/s": cache.nbytes / microseconds([_seal_or_verify(cache)]) / 1e3},
        )
