"""Times an engine on vLLM's kernels, tunes snug's, times an engine on each of those, and stores the outcome."""

import tempfile
import time
from pathlib import Path
from typing import Any

from engine_ext.cli.engines import in_own_process
from engine_ext.cli.tune.engines import Trial, settings_of
from engine_ext.cli.tune.steps import Times
from engine_ext.loading import tuned
from engine_ext.tuning.report import Report
from quant_methods.kernels.tuning.tiles import Table

_TRIAL = "engine_ext.cli.tune.engines:run_trial"
_KERNELS = "engine_ext.cli.tune.kernels:tune_kernels"


def _require_writable(folder: Path, fix: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder} ({error.strerror}); {fix}.") from None


def tune(model: str, flags: list[str], num_layers: int, minutes: float, report_path: Path | None) -> dict[str, Any]:
    report = Report()
    settings = settings_of(model, flags, num_layers)
    report_path = report_path or tuned.folder() / f"{settings.architecture}.md"
    _require_writable(tuned.folder(), "set VLLM_CACHE_ROOT to a folder that the engines will see too")
    _require_writable(report_path.parent, "give another --report")
    if report_path.is_dir():
        raise ValueError(f"{report_path} is a folder; give --report a file's name.")

    def time_engine(snugs_option: str | None, table: Table) -> Trial:
        kernels = f"snug's {snugs_option}" if snugs_option else "vLLM's kernels"
        report.say(f"timing an engine on {kernels}")
        trial = in_own_process(_TRIAL, model, flags, num_layers, snugs_option, table)
        report.add("Milliseconds in a step, by batch", trial.kernels.row() | trial.times.row())
        return trial

    stock = time_engine(None, tuned.as_table([]))
    if not stock.subjects:
        raise ValueError(f"There is nothing to tune: not {', and not '.join(stock.untuned)}.")
    # Each engine that is still to come will take about as long as the first. As much again is spare.
    num_engines = len({subject.option for subject in stock.subjects if subject.rival})
    deadline = report.started + 60 * minutes - (num_engines + 1) * (time.monotonic() - report.started)
    shapes = [subject.shape for subject in stock.subjects]
    report, gpu_name, tiers_by_shape = in_own_process(_KERNELS, report, settings.plan, shapes, deadline)

    times: dict[str, Times] = {}
    failed = {subject.option for subject in stock.subjects if subject.shape.name not in tiers_by_shape}
    for option in sorted({subject.option for subject in stock.subjects if subject.rival} - failed):
        with report.attempt(f"an engine on snug's {option}"):
            times[option] = time_engine(option, {"tiles": tiers_by_shape, "beats": {}}).times

    outcomes = {}
    for option, shape, rival in stock.subjects:
        ours = times.get(option)
        won = ours is not None and ours.beats(stock.times)
        tiers = tiers_by_shape.get(shape.name, [])
        tuned.store(tuned.Tuning(gpu_name, tuned.versions(), shape.name, tiers, [rival] if rival and won else []))
        ratio = ours and ours.decode_ratio(stock.times)
        outcomes[shape.name] = {"passed": bool(tiers), "rival": rival, "step_ratio": ratio, "won": won}
        report.add("Outcome", {"shape": shape.name, **outcomes[shape.name]})

    facts = {"GPU": gpu_name, "model": settings.architecture, **tuned.versions(), "loads": str(settings.plan)}
    report_path.write_text(report.markdown("snug tune", facts), "utf-8")
    return {
        "model": model,
        "gpu": gpu_name,
        "versions": tuned.versions(),
        "shapes": outcomes,
        "untuned": stock.untuned,
        "failures": list(report.failures),
        "seconds": time.monotonic() - report.started,
        "folder": str(tuned.folder()),
        "report": str(report_path),
    }
