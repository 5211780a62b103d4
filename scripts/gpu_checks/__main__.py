"""The arguments of scripts/gpu_check.py, which starts this module in the environment that it needs."""

import argparse
import sys
from pathlib import Path

_DESCRIPTION = "Checks and times snug's Triton kernels on this machine's GPU; docs/kernels.md explains it."
_CHECK_MINUTES = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check.py", description=_DESCRIPTION)
    parser.set_defaults(mode="check")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--tune", dest="mode", action="store_const", const="tune", help="search for faster tiles")
    modes.add_argument(
        "--engine", dest="mode", action="store_const", const="engine", help="check and time whole engines; needs vLLM"
    )
    parser.add_argument("--interpret", action="store_true", help="rehearse at small sizes, without a GPU")
    parser.add_argument("--only", default="", help="take only the models and kernels whose names contain this")
    parser.add_argument(
        "--minutes", type=float, help=f"stop and report by then (default: {_CHECK_MINUTES} for a GPU's check)"
    )
    parser.add_argument("--out", type=Path, default=Path("build/gpu_check"), help="folder for the report and the table")
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    if arguments.minutes is None and arguments.mode == "check" and not arguments.interpret:
        arguments.minutes = _CHECK_MINUTES
    return arguments


def main() -> int:
    arguments = parse_arguments()

    from gpu_checks.run import run  # Imported late, so that --help and a wrong argument do not wait for torch.

    return run(arguments.mode, arguments.interpret, arguments.only, arguments.minutes, arguments.out)


if __name__ == "__main__":
    sys.exit(main())
