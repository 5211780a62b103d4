"""What a run has found: printed as it goes, and saved as JSON, as Markdown and as the GPU's table of tiles."""

import contextlib
import json
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import triton

from quant_methods.kernels.tuning.tiles import TABLES, Gpu, read_table, table_path

Mode = Literal["check", "tune", "engine"]
Row = dict[str, Any]  # The cells of one row, by their columns' names.

WINS = "Wins"  # The title of the figures that also go into the table's `beats`.
_TRACEBACK_FRAMES = 6


class Report:
    def __init__(self, mode: Mode, gpu: Gpu, rehearsal: bool, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.mode = mode
        self.gpu = gpu
        self.rehearsal = rehearsal
        self.folder = folder
        self.started = time.monotonic()
        self.bandwidth = 0.0  # The bytes that a copy reads and writes in a second.
        self.has_stand_ins = False  # Whether they have taken the place of vLLM's compiled operations.
        self.passed: list[str] = []
        self.failures: dict[str, str] = {}  # The error of each check that failed.
        self.absent: dict[str, str] = {}  # The error of each peer that could not run.
        self.figures: dict[str, list[Row]] = {}  # By title.
        self.table: dict[str, Any] = read_table(gpu.name) | {"architecture": gpu.architecture}

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", flush=True)

    def record(self, name: str, error: str, required: bool = True) -> None:
        """Records an error, which fails the run if the work was required."""
        if required:
            self.failures[name] = error
            self.say(f"FAILED {name}\n{error}")
        else:
            self.absent[name] = error
            self.say(f"absent: {name}: {error.splitlines()[-1][:200]}")

    @contextlib.contextmanager
    def attempt(self, name: str, required: bool = True) -> Iterator[None]:
        """An error within is recorded, and the run goes on. An attempt passes only if those within it pass too."""
        num_earlier_failures = len(self.failures)
        try:
            yield
        except Exception:
            self.record(name, traceback.format_exc(-_TRACEBACK_FRAMES).strip(), required)
        else:
            if required and len(self.failures) == num_earlier_failures:
                self.passed.append(name)

    def add(self, title: str, row: Row) -> None:
        """Adds a row to the figures that have this title."""
        self.figures.setdefault(title, []).append(row)
        cells = [f"{column} {_cell(value)}" for column, value in row.items()]
        self.say(f"{title}: {', '.join(cells)}")

    def save(self) -> None:
        findings = {
            "rehearsal": self.rehearsal,
            "facts": self._facts(),
            "passed": self.passed,
            "failures": self.failures,
            "absent": self.absent,
            "figures": self.figures,
        }
        markdown_path = self.folder / f"{self.mode}.md"
        markdown_path.with_suffix(".json").write_text(json.dumps(findings, indent=1), "utf-8")
        markdown_path.write_text(self._markdown(), "utf-8")
        self.say(f"{len(self.passed)} passed and {len(self.failures)} failed; see {markdown_path}")
        for name in self.failures:
            print(f"  failed: {name}")
        self._save_table()

    def _facts(self) -> dict[str, str]:
        facts = {"GPU": self.gpu.name, "torch": str(torch.__version__), "Triton": triton.__version__}
        if self.has_stand_ins:
            facts["vLLM's compiled operations"] = "stand-ins, which may slow the peers"
        if self.bandwidth:
            facts["copy bandwidth"] = f"{self.bandwidth / 1e9:,.0f} GB/s, read plus written"
        return facts

    def _save_table(self) -> None:
        # Stand-ins would slow only vLLM's kernels. A rehearsal always has them, and its table is never used.
        is_fair = self.rehearsal or not self.has_stand_ins
        if is_fair and not self.failures:
            self._put_wins_in_table()
        path = self.folder / table_path(self.gpu.name).name
        path.write_text(json.dumps(self.table, indent=1) + "\n", "utf-8")
        if not self.rehearsal:
            print(f"To use the table: cp {path} {TABLES}")

    def _put_wins_in_table(self) -> None:
        # Losses come last, so a shape that two models share must win in both.
        contests = sorted(self.figures.get(WINS, []), key=lambda contest: not contest["won"])
        for contest in contests:
            beaten = set(self.table["beats"].get(contest["shape"], []))
            if contest["won"]:
                beaten.add(contest["against"])
            else:
                beaten.discard(contest["against"])
            self.table["beats"][contest["shape"]] = sorted(beaten)

    def _markdown(self) -> str:
        lines = [f"# GPU {self.mode}: {len(self.passed)} passed, {len(self.failures)} failed", ""]
        if self.rehearsal:
            lines += ["**A rehearsal in Triton's interpreter. Its times mean nothing.**", ""]
        lines += [f"- {name}: {fact}" for name, fact in self._facts().items()]
        for title, rows in self.figures.items():
            lines += ["", f"## {title}", "", *_markdown_table(rows)]
        for heading, errors in (("Failed", self.failures), ("Could not run", self.absent)):
            for name, error in errors.items():
                lines += ["", f"## {heading}: {name}", "", "```", error, "```"]
        return "\n".join(lines) + "\n"


def _markdown_table(rows: list[Row]) -> list[str]:
    """A row may lack a column, as it does where a peer could not run."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [_markdown_row(columns), _markdown_row("---" for _ in columns)]
    for row in rows:
        lines.append(_markdown_row(_cell(row.get(column, "")) for column in columns))
    return lines


def _markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(value: Any) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else str(value)
