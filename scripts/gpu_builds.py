"""Reads decode's kernels as they are built for sm_90 and sm_100, and counts their main loops against the roofline.

    python scripts/gpu_builds.py

It needs no GPU, and measures nothing. A count shows only what would bound a kernel if no instruction ever waited.
"""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from attention_backends.kernels.mla.cuda import ROPE_SIZE
from engine_ext.tuning.builds import build_case
from engine_ext.tuning.cases.experts import ExpertShape
from engine_ext.tuning.compiling import Build, builds_of
from quant_methods.kernels.experts import cuda as experts
from quant_methods.kernels.tuning.tiles import Gpu

from rig.kernels.shapes import ATTENTION, INT4_ATTENTION

_SCHEDULERS = 4  # Of a multiprocessor. Each issues one warp's instruction in a cycle.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([A-Z][\w.]*)([^;]*);")
_WHOLE_EXPERTS = ExpertShape(7168, 2048, 48, 8)  # Kimi's, on one of eight ranks. Narrower ones may have no loop left.
_PRODUCTS = ("HMMA", "HGMMA", "UTCHMMA")
_BYTES_IN_A_PANELS_COLUMN = 9  # Sixteen weights of 4.5 bits.


class DataSheet(NamedTuple):
    name: str
    gpu: Gpu
    bytes_per_second: float
    cycles_per_second: float

    @property
    def bytes_per_cycle(self) -> float:
        """One multiprocessor's share of the memory's speed."""
        return self.bytes_per_second / self.cycles_per_second / self.gpu.multiprocessors


DATA_SHEETS = (
    DataSheet("H200", Gpu("sm_90", 90, multiprocessors=132), 4.8e12, 1.98e9),
    DataSheet("B200", Gpu("sm_100", 100, multiprocessors=148), 8e12, 1.965e9),
)


def _loops(build: Build) -> Iterator[list[str]]:
    """The operations between each conditional branch that goes back, and its target."""
    code = _INSTRUCTION.findall(build.sass)
    index_of = {int(address, 16): index for index, (address, *_) in enumerate(code)}
    for end, (_, predicate, operation, operands) in enumerate(code):
        if operation == "BRA.U" or (predicate and operation == "BRA"):
            start = index_of[int(operands.rpartition("0x")[2], 16)]
            if start < end:
                yield [operation for _, _, operation, _ in code[start : end + 1]]


def _count(loop: list[str], *names: str) -> int:
    return sum(operation.partition(".")[0] in names for operation in loop)


def main_loop(build: Build) -> list[str] | None:
    """The shortest that both prefetches into shared memory and multiplies on the tensor cores."""
    loops = [loop for loop in _loops(build) if _count(loop, "LDGSTS") and _count(loop, *_PRODUCTS)]
    return min(loops, key=len, default=None)


def _decode_cases(gpu: Gpu) -> Iterator[tuple[Any, dict[str, int]]]:
    """Each has its table's first tile. For its kernels in order, it has the bytes of cache or weights in a pass."""
    for shape in ATTENTION.values():
        tile = shape.tiles(gpu).tiles[0]
        kind, slot_bytes = ("MLA", shape.size + ROPE_SIZE) if shape.is_mla else ("GQA", 2 * shape.size)
        yield build_case(shape, tile), {f"{kind} in FP8": tile.positions * slot_bytes}
    for shape in INT4_ATTENTION.values():
        tile = shape.tiles(gpu).tiles[0]
        kind = "MLA" if shape.is_mla else "GQA"
        yield build_case(shape, tile), {f"{kind} in 4 bits": tile.positions * shape.row.slot_bytes}
    shape = _WHOLE_EXPERTS
    tiling = experts.tilings(gpu, shape.name).tiles[0]
    tiles = {"Experts, gate and up": tiling.gate_up, "Experts, down": tiling.down}
    num_bytes = {name: tile.panels * tile.depth * _BYTES_IN_A_PANELS_COLUMN for name, tile in tiles.items()}
    yield build_case(shape, tiling), num_bytes


def _counts(build: Build, loop: list[str], num_bytes: int, sheet: DataSheet) -> dict[str, float]:
    """The share is of those that a multiprocessor has while the memory delivers its part of the bytes."""
    prefetches = [operation for operation in loop if operation.startswith("LDGSTS")]
    num_wide = sum(".128" in operation for operation in prefetches)
    num_slots = _SCHEDULERS * num_bytes / sheet.bytes_per_cycle
    return {
        "registers": build.registers,
        "bytes spilled": build.spilled,
        "bytes in a pass": num_bytes,
        "instructions in a pass": len(loop) * build.warps,
        "a thread's prefetches of 16 bytes": num_wide,
        "its narrower prefetches": len(prefetches) - num_wide,
        "its other loads": _count(loop, "LDG"),
        "share of the issue slots": round(len(loop) * build.warps / num_slots, 2),
    }


def count(case: Any, bytes_by_kernel: dict[str, int], sheet: DataSheet) -> dict[str, dict[str, float]]:
    builds = builds_of(case, sheet.gpu.architecture)
    loops = [(build, loop) for build in builds if (loop := main_loop(build))]
    named_loops = zip(bytes_by_kernel.items(), loops, strict=True)
    return {name: _counts(build, loop, num_bytes, sheet) for (name, num_bytes), (build, loop) in named_loops}


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    results: dict[str, dict[str, Any]] = {sheet.name: {} for sheet in DATA_SHEETS}
    for sheet in DATA_SHEETS:
        for case, bytes_by_kernel in _decode_cases(sheet.gpu):
            results[sheet.name] |= count(case, bytes_by_kernel, sheet)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
