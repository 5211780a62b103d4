"""Measures the figures of docs/performance.md again, and rewrites its tables and its plot.

    python scripts/figures.py --gsm8k QUESTIONS.jsonl    # every table, which takes hours on two cores
    python scripts/figures.py llama_cpp step             # only these
    python scripts/figures.py --avx2 llama_cpp step      # the same, with no newer instructions than AVX2

Each table is written as soon as it is known. What was measured is kept for this commit, so a rerun goes on from there.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import avx2
from figure_tables import accuracy, costs, int4, markdown, speed
from figure_tables.run import Run
from llvmlite.binding import get_host_cpu_name

from cpu_benchmark import CLONE, positive

PAGE = CLONE / "docs" / "performance.md"
_COUNTED = ("guard_reads", "int4_tokens", "gpu_builds")  # These depend on no processor.


def measurer_of(name: str) -> Callable[[Run], markdown.Rows]:
    """A table is measured by the function of its name."""
    (function,) = (vars(module)[name] for module in (speed, costs, accuracy, int4) if name in vars(module))
    return function


def _default_folder() -> Path:
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=CLONE, capture_output=True, text=True)
    return CLONE / "build" / "figures" / commit.stdout.strip()


def main() -> None:
    names = markdown.names_in(PAGE.read_text("utf-8"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="the first 600 lines of GSM8K's test.jsonl")
    parser.add_argument("--runs", type=positive, default=3, help="of each comparison between servers or with llama.cpp")
    parser.add_argument("--folder", type=Path, help="for the results (default: build/figures/COMMIT)")
    parser.add_argument("--avx2", action="store_true", help="hold snug and llama.cpp to AVX2")
    args = parser.parse_args()
    chosen = args.tables or names
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"the page has no table {unknown[0]!r}; choose from {', '.join(names)}")
    if "gsm8k" in chosen and not (args.gsm8k and args.gsm8k.is_file()):
        parser.error("the table gsm8k needs its questions; give their file with --gsm8k, or name other tables")

    folder = (args.folder or _default_folder()).resolve()
    host = f"On {len(os.sched_getaffinity(0))} cores of `{get_host_cpu_name()}`"
    if args.avx2:
        os.environ.update(avx2.FOR_SNUG | avx2.for_llama_cpp())
        folder /= "avx2"
        host += ", held to AVX2"
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder, args.runs, args.gsm8k and args.gsm8k.resolve())
    for name in chosen:
        table = markdown.table_of(measurer_of(name)(run))
        text = table if name in _COUNTED else f"{table}\n\n{host}."
        PAGE.write_text(markdown.replaced(PAGE.read_text("utf-8"), name, text), "utf-8")
        print(f"\n{name}\n{table}", flush=True)
    print("\nThe README repeats a few of these figures; check it too.", file=sys.stderr)


if __name__ == "__main__":
    main()
