"""The README's test command skips each Python that a machine lacks, and must lose no test by that."""

import configparser
import itertools
import re
import shlex

import rig

ROOT = rig.CLONE


def commands_of(settings, environment):
    name = re.escape(environment.removesuffix("-vllm35"))
    sections = [section for section in settings.sections() if re.fullmatch(rf"testenv:{name}(\{{,.*\}})?", section)]
    return settings[sections[0] if sections else "testenv"]["commands"].replace("\\\n", " ").splitlines()


def files_of(command):
    words = shlex.split(command)
    ignored = [ROOT / word for before, word in itertools.pairwise(words) if before == "--ignore"]
    given = [ROOT / word for word in words if word.startswith("tests") and ROOT / word not in ignored]
    files = {file for path in given for file in (path.rglob("test_*.py") if path.is_dir() else [path])}
    return {file for file in files if not any(map(file.is_relative_to, ignored))}


def test_every_file_of_tests_runs_whichever_python_the_machine_has():
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(ROOT / "tox.ini")
    environments = [name for name in settings["tox"]["env_list"].split(", ") if not re.match(r"py3\d+", name)]
    commands = [command for name in environments for command in commands_of(settings, name)]
    assert set((ROOT / "tests").rglob("test_*.py")) - set().union(*map(files_of, commands)) == set()
