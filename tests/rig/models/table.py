"""The table of families in docs/models.md. The tests take their cases and their expectations from it."""

from pathlib import Path

import pytest

_PAGE = Path(__file__).parents[3] / "docs" / "models.md"


def _read_table():
    section = _PAGE.read_text().partition("## Families")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    columns, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}


TABLE = _read_table()


def families(column="Family", *cells, quick=()):
    """For `parametrize`: those with one of `cells` in the column, or else all. All but the `quick` ones are slow."""
    names = [name for name, row in TABLE.items() if not cells or row[column] in cells]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
