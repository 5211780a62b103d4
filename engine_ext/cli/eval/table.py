"""An evaluation's results as text."""

from typing import Any, NamedTuple

from engine_ext.cli.eval.settings import REFERENCE


class _Column(NamedTuple):
    measure: str
    heading: str
    number_format: str
    is_comparison: bool = True  # It is then empty for the reference.


_COLUMNS = [
    _Column("kl", "KL", ".4f"),
    _Column("top1_agreement", "Top-1 agreement", ".1%"),
    _Column("perplexity", "Perplexity", ".2f", is_comparison=False),
    _Column("perplexity_ratio", "Against the reference", ".3f"),
    _Column("kl_ratio", "KL against uncalibrated", ".2f"),
    _Column("kl_ratio_to_plain", "KL against plain", ".2f"),
    _Column("recall", "Facts recalled", ".0%", is_comparison=False),
    _Column("recall_change", "Change in recall", "+.0%"),
    _Column("tool_calls", "Well-formed tool calls", ".0%", is_comparison=False),
    _Column("tool_calls_change", "Change in tool calls", "+.0%"),
]


def _in_words(name: str) -> str:
    return name.replace("_", " ")


def _cell(name: str, result: dict[str, dict[str, float]], column: _Column) -> str:
    if (name == REFERENCE and column.is_comparison) or column.measure not in result:
        return ""
    estimate = result[column.measure]
    spec = column.number_format
    return f"{estimate['value']:{spec}} ({estimate['low']:{spec}} to {estimate['high']:{spec}})"


def one_row(name: str, result: dict[str, dict[str, float]]) -> str:
    """What is printed as an engine ends."""
    cells = {column.heading: _cell(name, result, column) for column in _COLUMNS}
    return f"{_in_words(name)}: " + "; ".join(f"{heading} {cell}" for heading, cell in cells.items() if cell)


def _table(results: dict[str, Any]) -> list[str]:
    """It has a row for each setting. A column that would be empty is left out."""
    columns = [["", *map(_in_words, results)]]
    for column in _COLUMNS:
        cells = [_cell(name, result, column) for name, result in results.items()]
        if any(cells):
            columns.append([column.heading, *cells])
    widths = [max(map(len, cells)) for cells in columns]
    lines = []
    for row in zip(*columns, strict=True):
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def render(evaluation: dict[str, Any]) -> str:
    lines = _table(evaluation["results"])
    for name, reason in (evaluation["skipped"] | evaluation["skipped_measures"]).items():
        lines.append(f"{_in_words(name)}: skipped, as {reason}.")
    lines.append("")
    lines.append(
        f"{evaluation['tokens']:,} tokens in {evaluation['samples']} samples, with 95% intervals. The reference is "
        f"{evaluation['model']} with its own weights and a 16-bit cache."
    )
    if evaluation["facts"]:
        lines.append(
            f"Recall is of {evaluation['facts']} facts, in a prompt of {evaluation['recall_tokens']:,} tokens."
        )
    if evaluation["tool_requests"]:
        lines.append(f"Tool calls are of {evaluation['tool_requests']} requests.")
    lines += [f"FAILED: {failure}" for failure in evaluation["failures"]]
    return "\n".join(lines)
