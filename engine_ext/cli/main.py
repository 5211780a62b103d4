"""The `snug` command. It imports neither torch nor vLLM until a subcommand needs them.

Each subcommand is a module, whose docstring is its help. It has three functions:

- `add_arguments(parser)` adds its own arguments.
- `run(arguments)` returns the result that `--json` prints, or raises ValueError with a sentence for the user.
- `render(result)` turns that result into text.
"""

import argparse
import contextlib
import json
import sys

from engine_ext.cli import calibrate, compress
from engine_ext.cli.drill import command as drill
from engine_ext.cli.eval import command as evaluate
from engine_ext.cli.plan import command as plan

_COMMANDS = {"plan": plan, "drill": drill, "compress": compress, "calibrate": calibrate, "eval": evaluate}
_TAKE_ENGINE_FLAGS = ("plan", "drill", "eval")  # These pass every argument that they do not know on to vLLM.
_THRESHOLD_STATUS = 3  # A refusal has the status 1, and a wrong argument 2.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="snug", description="Tools for serving with vLLM's --quantization snug.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("model", help="a hub name or a folder")
        command.add_argument("--revision", help="a branch, tag or commit of a hub name (default: main)")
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
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the result.
            result = module.run(arguments)
    except ValueError as error:
        sys.exit(f"snug {arguments.command}: {error}")
    print(json.dumps(result, indent=2) if arguments.json else module.render(result))
    if result.get("missed"):  # The drill lists the faults that the guard did not catch.
        sys.exit(1)
    if result.get("failures"):  # An evaluation lists the thresholds that it did not meet.
        sys.exit(_THRESHOLD_STATUS)
