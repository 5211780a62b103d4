"""A run's report, saved as JSON, as Markdown and as the GPU's table of tiles."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
import triton

from engine_ext.tuning.report import Report
from quant_methods.kernels.tuning.tiles import TABLES, Gpu, read_table, table_path

Mode = Literal["check", "tune", "engine"]

WINS = "Wins"  # The title of the figures that also go into the table's `beats`.


class GpuReport(Report):
    def __init__(self, mode: Mode, gpu: Gpu, rehearsal: bool, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self.mode = mode
        self.gpu = gpu
        self.rehearsal = rehearsal
        self.folder = folder
        self.bandwidth = 0.0  # The bytes that a copy reads and writes in a second.
        self.has_stand_ins = False  # Whether they have taken the place of vLLM's compiled operations.
        self.table: dict[str, Any] = read_table(gpu.name) | {"architecture": gpu.architecture}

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
        markdown_path.write_text(self.markdown(f"GPU {self.mode}", self._facts()), "utf-8")
        self.say(f"{len(self.passed)} passed and {len(self.failures)} failed; see {markdown_path}")
        for name in self.failures:
            print(f"  failed: {name}")
        self._save_table()

    def _facts(self) -> dict[str, str]:
        facts = {"GPU": self.gpu.name, "torch": str(torch.__version__), "Triton": triton.__version__}
        if self.rehearsal:
            facts["**A rehearsal**"] = "in Triton's interpreter, so its times mean nothing"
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
