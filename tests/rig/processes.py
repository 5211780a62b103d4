import os
import subprocess
import sys

import rig


def run_python(*arguments, check=True, **environment):
    """A fresh interpreter that sees the installed package and these support modules, for what is fixed at import."""
    paths = os.pathsep.join(filter(None, [environment.pop("PYTHONPATH", None), str(rig.TESTS)]))
    result = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=os.environ | environment | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 or not check, result.stdout[-3000:] + result.stderr[-6000:]
    return result
