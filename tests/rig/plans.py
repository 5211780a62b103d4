"""`snug plan` for many cases in one process, since most of a plan's time goes to importing vLLM."""

import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

from rig.processes import run_python


def plans_on(gpu, cases, folder):
    """Each case is the command's arguments. Returns what `--json` prints for each, or the message of its refusal."""
    (folder / "cases.json").write_text(json.dumps({name: [*map(str, case)] for name, case in cases.items()}))
    run_python("-m", "rig.plans", gpu, folder / "cases.json", folder / "plans.json")
    return json.loads((folder / "plans.json").read_text())


def main():
    from engine_ext.cli.plan import command, gpus, stand_in

    from rig.commands import snug

    def in_this_process(function_name, *arguments):
        return pkgutil.resolve_name(function_name)(*arguments)

    gpu, cases_file, plans_file = sys.argv[1:]
    stand_in.become(gpus.gpu_named(gpu, 1))
    plans = {}
    with mock.patch.object(command, "in_own_process", in_this_process), mock.patch.object(stand_in, "become"):
        for name, case in json.loads(Path(cases_file).read_text()).items():
            try:
                plans[name] = json.loads(snug("plan", *case, "--gpu", gpu, "--json"))
            except SystemExit as refusal:
                plans[name] = str(refusal)
    Path(plans_file).write_text(json.dumps(plans))


if __name__ == "__main__":
    main()
