import ast
import re
import sys
from importlib.metadata import packages_distributions, requires

import pytest

import rig

OURS = {"engine_ext", "attention_backends", "quant_methods", "rig"}
OURS |= {path.stem for path in (rig.CLONE / "scripts").iterdir()}


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imported_by(folder):
    modules = set()
    for path in (rig.CLONE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - OURS


def declared(extra):
    """What the package needs by itself, or with this extra."""
    needed = [line for line in requires("vllm-snug") if "extra ==" not in line or f'extra == "{extra}"' in line]
    return {canonical(re.match(r"[\w.-]+", line)[0]) for line in needed}


@pytest.mark.parametrize(
    ("folder", "extra"),
    [
        ("engine_ext", None),
        ("attention_backends", None),
        ("quant_methods", None),
        ("tests", "slow-test"),
        ("scripts", "benchmark"),
    ],
)
def test_every_package_that_is_imported_is_declared(folder, extra):
    distributions = {"llama_cpp": ["llama-cpp-python"]} | packages_distributions()
    needed = {canonical(distributions.get(module, [module])[0]) for module in imported_by(folder)}
    assert "torch" in needed
    assert needed - declared(extra) == set()
