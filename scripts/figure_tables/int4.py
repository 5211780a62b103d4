"""The 4-bit cache's tokens and its error."""

import re
from typing import Any

from cpu_benchmark import MODEL
from figure_tables.markdown import Rows, judged, with_interval
from figure_tables.run import Run

from rig.models.checkpoints import SMOL
from rig.models.full_size import save_config

_INT4 = ("--kv-cache-dtype", "snug_int4")
_ERROR_TARGETS = {512: 0.5, 2048: 0.5, 8192: 1.0}  # KL over stock FP8's, by the context.


def int4_tokens(run: Run) -> Rows:
    cases = {
        "Granite, on one GPU": (MODEL, 1, 3.5),
        "Kimi K2.5, on eight": (save_config(run.folder, "kimi"), 8, 3.2),
    }
    flags = ("--gpu", "h200", "--context", 8192, *_INT4, "--additional-config", '{"snug": {"experts": "keep"}}')
    rows = [["In the same bytes", "Over BF16", "Target", "Over FP8"]]
    for title, (model, ranks, target) in cases.items():
        columns = run.snug(f"plan-{ranks}", "plan", model, "--tp", ranks, *flags)["pools"]
        over_bf16, over_fp8 = (columns["snug"]["tokens"] / columns[name]["tokens"] for name in ("stock", "stock_fp8"))
        rows.append([title, judged(f"{over_bf16:.2f}", over_bf16 >= target), str(target), f"{over_fp8:.2f}"])
    return rows


def _evaluated(run: Run, context: int, model: str = MODEL) -> dict[str, Any]:
    """Only the shortest has the planted facts."""
    name = f"int4_error-{context}-{model.partition('/')[0]}"
    flags: list[object] = [*_INT4, "--tool-calls", 0]
    if context > 512:
        flags += ["--facts", 0, "--sample-length", context, "--tokens", 4 * context]
    return run.evaluation(name, "plain_cache,cache", *flags, model=model, text="txt" if context > 512 else "jsonl")


def _ratio(estimate: dict[str, float], target: float) -> str:
    return judged(with_interval(estimate, ".2f"), estimate["value"] <= target)


def _error_row(title: str, results: dict[str, Any], target: float) -> list[str]:
    errors = [f"{results[row]['kl']['value']:.4f}" for row in ("plain_cache", "cache")]
    return [title, *errors, _ratio(results["cache"]["kl_ratio_to_plain"], target)]


def int4_error(run: Run) -> Rows:
    in_decode = run.json_of("int4_in_decode", "int4_cache", "decode", run.text("held-out.txt"))
    ratios = ["Ratio, with its 95% interval", "The ratio in decode, after a prefix hit"]
    rows = [["Context", "Stock vLLM's FP8", "4 bits", *ratios]]
    for context, target in _ERROR_TARGETS.items():
        row = _error_row(f"{context:,}", _evaluated(run, context), target)
        rows.append([*row, _ratio(in_decode[str(context)]["ratio"], target)])
    rows.append([*_error_row("SmolLM2-135M, at 2,048", _evaluated(run, 2048, SMOL), 1.0), ""])
    return rows


def _recall_cells(results: dict[str, Any], row: str) -> list[str]:
    change = "" if row == "reference" else with_interval(results[row]["recall_change"], "+.0f", 100)
    return [f"{results[row]['recall']['value']:.0%}", change]


def int4_recall(run: Run) -> Rows:
    of_100 = _evaluated(run, 512)
    flags = (*_INT4, "--facts", 300, "--tool-calls", 0, "--tokens", 2048)
    of_300 = run.evaluation("int4_recall-300", "plain_cache,cache", *flags)
    rows = [["Cache", "Recalled of 100", "Paired change, in points", "Recalled of 300", "Paired change, in points"]]
    for title, row in {"BF16": "reference", "Stock vLLM's FP8": "plain_cache", "4 bits": "cache"}.items():
        rows.append([title, *_recall_cells(of_100, row), *_recall_cells(of_300, row)])
    return rows


def q4_0_error(run: Run) -> Rows:
    result = run.json_of("q4_0_error", "int4_cache", "llama-cpp", run.text("held-out.txt"))
    return [
        ["Context", "KL of llama.cpp's `q4_0` cache, from its FP16 cache"],
        ["2,048", with_interval(result["kl"], ".3f")],
    ]


def int4_mla(run: Run) -> Rows:
    output = run.tests("int4_mla", "tests/unit/attention_backends/kernels/test_int4.py", "-k", "outliers")
    rows = [["Those channels are larger by", "FP8", "4 bits"]]
    for factor, int4, fp8 in re.findall(r"outliers of (\d+): 4 bits (\S+); FP8 (\S+)", output):
        rows.append([factor, f"{float(fp8):.3f}", f"{float(int4):.3f}"])
    return rows
