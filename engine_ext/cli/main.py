"""The `snug` command. It imports neither torch nor vLLM until a subcommand needs them."""

import argparse
import json
import sys

from engine_ext.cli import plan


def main() -> None:
    parser = argparse.ArgumentParser(prog="snug", description="Tools for serving with vLLM's --quantization snug.")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "plan", help=plan.__doc__, description=plan.__doc__
    )
    command.add_argument("model", help="a hub name or a folder")
    command.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    plan.add_arguments(command)
    arguments = parser.parse_args()
    try:
        result = plan.run(arguments)
    except ValueError as error:
        sys.exit(f"snug plan: {error}")
    print(json.dumps(result, indent=2) if arguments.json else plan.render(result))
