"""How scripts/figures.py rewrites the page, with its one table that is only counted."""

import shutil

import pytest

import rig
from rig.processes import run_python


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(rig.CLONE / "scripts", tmp_path / "scripts")
    shutil.copytree(rig.CLONE / "docs", tmp_path / "docs")
    return tmp_path


def figures(clone, *arguments, **options):
    scripts = clone / "scripts"
    return run_python(scripts / "figures.py", *arguments, PYTHONPATH=str(scripts), **options)


def test_stale_table_is_rewritten_and_nothing_else_changes(clone):
    page = clone / "docs" / "performance.md"
    current = page.read_text("utf-8")
    page.write_text(current.replace("| 128k | ", "| 128k | stale "), "utf-8")
    assert page.read_text("utf-8") != current
    figures(clone, "guard_reads")
    assert page.read_text("utf-8") == current


def test_every_table_of_the_page_has_a_function(clone):
    code = "from figures import *; print(len([*map(measurer_of, markdown.names_in(PAGE.read_text('utf-8')))]))"
    count = run_python("-c", code, PYTHONPATH=str(clone / "scripts")).stdout
    assert int(count) == (clone / "docs" / "performance.md").read_text("utf-8").count("<!-- end -->")


@pytest.mark.parametrize(("arguments", "message"), [(["speed"], "has no table 'speed'"), ([], "with --gsm8k")])
def test_wrong_argument_names_the_fix(clone, arguments, message):
    result = figures(clone, *arguments, check=False)
    assert result.returncode == 2
    assert message in result.stderr
