"""Python in a process of its own, for tests of what is fixed at import."""

import os
import subprocess
import sys

import rig


def run_python(*arguments, check=True, **variables):
    """Runs a fresh interpreter that sees the installed package and the rig, with more environment variables."""
    paths = [str(rig.TESTS)]
    if variables.get("PYTHONPATH"):
        paths.insert(0, variables["PYTHONPATH"])
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)
    if check:
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
