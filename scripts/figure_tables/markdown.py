"""Cells and tables, and their places in the page."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[object]]  # The first has the headings.


def judged(text: str, is_met: bool) -> str:
    """A figure that misses its target is bold."""
    return text if is_met else f"**{text}**"


def with_interval(estimate: dict[str, float], spec: str, factor: float = 1) -> str:
    value, low, high = (format(factor * estimate[key], spec) for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def with_error(spread: dict[str, float], spec: str) -> str:
    return f"{spread['mean']:{spec}} ± {spread['95% within']:{spec}}"


def table_of(rows: Rows) -> str:
    headings, *body = rows
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (headings, *body)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)


def names_in(page: str) -> list[str]:
    return re.findall(r"^<!-- table (\w+) -->$", page, re.MULTILINE)


def replaced(page: str, name: str, text: str) -> str:
    """The page with this text between the table's two marks."""
    start = f"<!-- table {name} -->\n"
    before, after = page.split(start)
    return f"{before}{start}{text}\n{after[after.index('<!-- end -->') :]}"
