"""What a run has found, as it goes and as files."""

import contextlib
import json
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from quant_methods.kernels.tuning.tiles import TABLES, Gpu, read_table, table_path


class Report:
    def __init__(self, mode: str, gpu: Gpu, rehearsal: bool, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.mode, self.gpu, self.rehearsal, self.folder, self.started = mode, gpu, rehearsal, folder, time.monotonic()
        self.facts = {"GPU": gpu.name, "torch": str(torch.__version__), "Triton": triton.__version__}
        self.bandwidth = 0.0  # Of a copy, in bytes read and written a second.
        self.has_stand_ins = False
        self.passed: list[str] = []
        self.failures: dict[str, str] = {}
        self.absent: dict[str, str] = {}  # Peers that could not run.
        self.figures: dict[str, list[dict[str, Any]]] = {}
        self.table: dict[str, Any] = read_table(gpu.name) | {"architecture": gpu.architecture}

    @property
    def has_failed(self) -> bool:
        return bool(self.failures)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", flush=True)

    def record(self, name: str, error: str, required: bool = True) -> None:
        (self.failures if required else self.absent)[name] = error
        self.say(f"FAILED {name}\n{error}" if required else f"absent: {name}: {error.splitlines()[-1][:200]}")

    @contextlib.contextmanager
    def attempt(self, name: str, required: bool = True) -> Iterator[None]:
        """An error is recorded, and the run goes on."""
        failures = len(self.failures)
        try:
            yield
        except Exception:
            self.record(name, traceback.format_exc(-6).strip(), required)
        else:
            if required and len(self.failures) == failures:
                self.passed.append(name)

    def add(self, title: str, row: dict[str, Any]) -> None:
        self.figures.setdefault(title, []).append(row)
        self.say(f"{title}: " + ", ".join(f"{column} {_cell(value)}" for column, value in row.items()))

    def _record_wins(self) -> None:
        """Losses come last, so a shape that two models share must win in both."""
        for row in sorted(self.figures.get("Wins", []), key=lambda row: not row["won"]):
            others = set(self.table["beats"].get(row["shape"], [])) - {row["against"]}
            self.table["beats"][row["shape"]] = sorted(others | {row["against"]} if row["won"] else others)

    def save(self) -> None:
        if self.has_stand_ins:
            self.facts["vLLM's compiled operations"] = "stand-ins, which may slow the peers"
        if self.bandwidth:
            self.facts["copy bandwidth"] = f"{self.bandwidth / 1e9:,.0f} GB/s, read plus written"
        found = {
            name: getattr(self, name) for name in ("rehearsal", "facts", "passed", "failures", "absent", "figures")
        }
        (self.folder / f"{self.mode}.json").write_text(json.dumps(found, indent=1), "utf-8")
        (self.folder / f"{self.mode}.md").write_text(self._markdown(), "utf-8")
        self.say(f"{len(self.passed)} passed and {len(self.failures)} failed; see {self.folder / self.mode}.md")
        for name in self.failures:
            print(f"  failed: {name}")
        table = self.folder / table_path(self.gpu.name).name
        if not self.failures and (self.rehearsal or not self.has_stand_ins):  # They would slow only vLLM's kernels.
            self._record_wins()
        table.write_text(json.dumps(self.table, indent=1) + "\n", "utf-8")
        if not self.rehearsal:
            print(f"To use the table: cp {table} {TABLES}")

    def _markdown(self) -> str:
        lines = [f"# GPU {self.mode}: {len(self.passed)} passed, {len(self.failures)} failed", ""]
        if self.rehearsal:
            lines += ["**A rehearsal in Triton's interpreter. Its times mean nothing.**", ""]
        lines += [f"- {name}: {fact}" for name, fact in self.facts.items()]
        for title, rows in self.figures.items():
            columns = list({column: None for row in rows for column in row})
            cells = [columns, ["---"] * len(columns), *([_cell(row.get(c, "")) for c in columns] for row in rows)]
            lines += ["", f"## {title}", "", *(f"| {' | '.join(line)} |" for line in cells)]
        for heading, errors in (("Failed", self.failures), ("Could not run", self.absent)):
            for name, error in errors.items():
                lines += ["", f"## {heading}: {name}", "", "```", error, "```"]
        return "\n".join(lines) + "\n"


def _cell(value: Any) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else str(value)
