"""The `snug` command. It imports neither torch nor vLLM until a subcommand needs them."""

import argparse
import contextlib
import json
import sys

from engine_ext.cli import calibrate, compress
from engine_ext.cli.drill import command as drill
from engine_ext.cli.eval import command as evaluate
from engine_ext.cli.plan import command as plan

_COMMANDS = {"plan": plan, "drill": drill, "compress": compress, "calibrate": calibrate, "eval": evaluate}


def main() -> None:
    parser = argparse.ArgumentParser(prog="snug", description="Tools for serving with vLLM's --quantization snug.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("model", help="a hub name or a folder")
        command.add_argument("--revision", help="a branch, tag or commit of a hub name (default: main)")
        command.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
        module.add_arguments(command)
    arguments, flags = parser.parse_known_args()
    arguments.engine_flags = flags
    if flags and arguments.command not in ("drill", "eval"):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    module = _COMMANDS[arguments.command]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the result.
            result = module.run(arguments)
    except ValueError as error:
        sys.exit(f"snug {arguments.command}: {error}")
    print(json.dumps(result, indent=2) if arguments.json else module.render(result))
    if result.get("missed"):
        sys.exit(1)
