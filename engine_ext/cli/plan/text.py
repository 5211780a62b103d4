"""A plan as text."""

from typing import Any

from quant_methods.kept_layer import describe_kept

_GIB = 1 << 30


def list_splits(splits: dict[int, list[int]]) -> str:
    choices = []
    for num_ranks, group_sizes in splits.items():
        choice = f"--tp {num_ranks}"
        if group_sizes:
            choice += f" (groups of {', '.join(map(str, group_sizes))})"
        choices.append(choice)
    return "; ".join(choices)


def _table(plan: dict[str, Any]) -> list[str]:
    columns = plan["pools"].values()
    rows = {
        "": ["without snug" if name.startswith("stock") else "with snug" for name in plan["pools"]],
        "Cache type": [column["cache"] for column in columns],
        "Whole model, GiB": [f"{column['model_bytes'] / _GIB:,.1f}" for column in columns],
        "Weights per GPU, GiB": [f"{column['weight_bytes_per_gpu'] / _GIB:,.1f}" for column in columns],
        "Cache bytes a token, per GPU": [f"{column['cache_bytes_per_token']:,}" for column in columns],
        "Tokens": [f"{column['tokens']:,}" for column in columns],
        f"Requests of {plan['context']:,} tokens": [f"{column['requests']:,}" for column in columns],
    }
    return [heading.ljust(32) + "".join(cell.rjust(14) for cell in cells) for heading, cells in rows.items()]


def render(plan: dict[str, Any]) -> str:
    lines = [
        f"{plan['model']} at --gpu {plan['gpu']} --tp {plan['tensor_parallel_size']}",
        "",
        *_table(plan),
        "",
        f"Valid: {list_splits(plan['group_sizes_by_tensor_parallel_size'])}",
        "",
    ]
    if plan["kept_layers"]:
        lines.append(f"With snug, the experts are INT4, and {describe_kept(plan['kept_layers'])}.")
    lines += plan["assumptions"]
    lines += [f"WARNING: {warning}" for warning in plan["warnings"]]
    if plan["command"]:
        lines += ["", plan["command"]]
    return "\n".join(lines)
