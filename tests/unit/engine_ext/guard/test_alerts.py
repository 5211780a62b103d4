"""docs/alerts.yml, through Prometheus' own `promtool test rules`. Series have one sample a minute."""

import os
import shutil
import subprocess

import pytest
import yaml

import rig
from rig.dashboard import queries

RULES = rig.CLONE / "docs" / "alerts.yml"
SERVER = {"instance": "node:8000", "model_name": "granite", "engine": "0"}
ALERTS = {  # Each one's own labels, and its summary.
    "SnugCacheViolation": (
        {"severity": "page", "rule": "owner"},
        "A request to granite on node:8000 broke the cache rule 'owner'.",
    ),
    "SnugGuardSilent": ({"severity": "ticket"}, "node:8000 serves requests, but no cache guard checks their blocks."),
    "SnugStagingFull": ({"severity": "ticket"}, "The staging buffer of node:8000 is full, so prompts wait for it."),
}
RISING, FLAT = "0+100x40", "0x40"

pytestmark = pytest.mark.skipif(
    shutil.which("promtool") is None and "CI" not in os.environ,
    reason="needs promtool on the PATH; it comes with Prometheus",
)


def series(name, values, **labels):
    selector = ",".join(f'{key}="{value}"' for key, value in (SERVER | labels).items())
    return {"series": f"vllm:{name}{{{selector}}}", "values": values}


def violations(values):
    return series("snug_violations_total", values, rule="owner")


GENERATING, PROMPTED = series("generation_tokens_total", RISING), series("prompt_tokens_total", RISING)
CHECKING, NOT_CHECKING = series("snug_pages_checked_total", RISING), series("snug_pages_checked_total", FLAT)

# The series, the minute, and the one alert that fires then.
CASES = {
    "sound_server": (
        [GENERATING, PROMPTED, CHECKING, violations(FLAT), series("snug_staging_usage_perc", "0.3x40")],
        30,
        None,
    ),
    "violation": ([violations("0x20 1x20")], 22, "SnugCacheViolation"),
    "violation_long_ago": ([violations("0x10 1x30")], 30, None),
    "violation_before_the_first_scrape": ([violations("_x20 1x20")], 22, "SnugCacheViolation"),
    "violation_before_the_first_scrape_long_ago": ([violations("_x10 1x30")], 30, None),
    "old_violation_after_a_gap_in_scrapes": ([violations("1x5 _x24 1x10")], 32, None),
    "restart_after_a_violation": ([violations("1x20 0x20")], 25, None),
    "guard_checks_nothing": ([GENERATING, PROMPTED, NOT_CHECKING], 30, "SnugGuardSilent"),
    "guard_is_absent": ([GENERATING, PROMPTED], 30, "SnugGuardSilent"),
    "guard_is_absent_only_for_a_while": ([GENERATING], 8, None),
    "guard_is_gone_after_a_restart": (
        [GENERATING, series("snug_pages_checked_total", "0+100x5 stale")],
        30,
        "SnugGuardSilent",
    ),
    "only_another_engine_is_guarded": (
        [GENERATING, series("snug_pages_checked_total", RISING, engine="1")],
        30,
        "SnugGuardSilent",
    ),
    "pooling_model_without_a_guard": ([PROMPTED, series("generation_tokens_total", FLAT)], 30, "SnugGuardSilent"),
    "idle_server": ([series("generation_tokens_total", FLAT), series("prompt_tokens_total", FLAT)], 30, None),
    "full_staging": ([series("snug_staging_usage_perc", "0.95x40")], 20, "SnugStagingFull"),
    "briefly_full_staging": ([series("snug_staging_usage_perc", "0.3x10 1x2 0.3x20")], 13, None),
}


def expected(alert):
    labels, summary = ALERTS[alert]
    return {"exp_labels": SERVER | labels, "exp_annotations": {"summary": summary}}


@pytest.mark.parametrize("case", CASES)
def test_only_the_right_alert_fires(case, tmp_path):
    inputs, minute, firing = CASES[case]
    checks = [
        {"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": [expected(alert)] if alert == firing else []}
        for alert in ALERTS
    ]
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    (path := tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries())]
    (path := tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    result = subprocess.run(["promtool", "check", "rules", path], capture_output=True, text=True)
    assert f"SUCCESS: {len(rules)} rules found" in result.stdout, result.stdout + result.stderr


def test_every_alert_has_a_case_that_fires():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {firing for *_, firing in CASES.values()} - {None}
