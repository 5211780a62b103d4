"""What a run has found: printed as it goes, and put into Markdown at its end."""

import contextlib
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

Row = dict[str, Any]  # The cells of one row, by their columns' names.

_TRACEBACK_FRAMES = 6


class Report:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.passed: list[str] = []
        self.failures: dict[str, str] = {}  # The error of each check that failed.
        self.absent: dict[str, str] = {}  # The error of what could not run.
        self.figures: dict[str, list[Row]] = {}  # By title.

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

    def markdown(self, title: str, facts: dict[str, str]) -> str:
        lines = [f"# {title}: {len(self.passed)} passed, {len(self.failures)} failed", ""]
        lines += [f"- {name}: {fact}" for name, fact in facts.items()]
        for heading, rows in self.figures.items():
            lines += ["", f"## {heading}", "", *_markdown_table(rows)]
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
