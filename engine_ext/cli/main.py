"""The `snug` command. It imports neither torch nor vLLM until a subcommand needs them.

Each subcommand is a module, whose docstring is its help. It has three functions:

- `add_arguments(parser)` adds its own arguments.
- `run(arguments)` returns the result that `--json` prints, or raises ValueError with a sentence for the user.
- `render(result)` turns that result into text.

`pools` has no result. It has `serve(arguments)` in the place of the last two.
"""

import argparse
import contextlib
import json
import sys
from importlib.metadata import version

from engine_ext.cli import calibrate, compress, pools
from engine_ext.cli.drill import command as drill
from engine_ext.cli.eval import command as evaluate
from engine_ext.cli.plan import command as plan
from engine_ext.cli.tune import command as tune

_COMMANDS = {
    "plan": plan,
    "drill": drill,
    "compress": compress,
    "calibrate": calibrate,
    "eval": evaluate,
    "tune": tune,
    "pools": pools,
}
_TAKE_ENGINE_FLAGS = ("plan", "drill", "eval", "tune", "pools")  # These pass what they do not know on to vLLM.
_THRESHOLD_STATUS = 3  # A refusal has the status 1, and a wrong argument 2.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="snug", description="Tools for serving with vLLM's --quantization snug.")
    parser.add_argument("--version", action="version", version=f"snug {version('vllm-snug')}, vLLM {version('vllm')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("model", help="a hub name or a folder")
        command.add_argument("--revision", help="a branch, tag or commit of a hub name (default: main)")
        if module is not pools:
            command.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
        module.add_arguments(command)
    arguments, unknown = parser.parse_known_args()
    if unknown and arguments.command not in _TAKE_ENGINE_FLAGS:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.engine_flags = unknown
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    module = _COMMANDS[arguments.command]
    try:
        if module is pools:
            return pools.serve(arguments)
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the result.
            result = module.run(arguments)
    except ValueError as error:
        sys.exit(f"snug {arguments.command}: {error}")
    print(json.dumps(result, indent=2) if arguments.json else module.render(result))
    if result.get("missed"):  # The drill lists the faults that the guard did not catch.
        sys.exit(1)
    if result.get("failures"):  # The thresholds that an evaluation did not meet, or the checks that a tuning failed.
        sys.exit(_THRESHOLD_STATUS)
