"""Checks and times snug's Triton kernels on this machine's GPU. Run it from a clone; docs/kernels.md explains it."""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = map(str, (ROOT, ROOT / "scripts", ROOT / "tests"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--tune", action="store_true", help="search for faster tiles")
    modes.add_argument("--engine", action="store_true", help="check and time whole engines; needs vLLM")
    parser.add_argument("--interpret", action="store_true", help="rehearse at small sizes, without a GPU")
    parser.add_argument("--only", default="", help="take only the models and kernels whose names contain this")
    parser.add_argument("--minutes", type=float, help="stop and report by then (default: 8 for a GPU's check)")
    parser.add_argument("--out", type=Path, default=Path("build/gpu_check"), help="folder for the report and the table")
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # Triton and vLLM read these as they are imported.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", TRITON_INTERPRET=str(int(arguments.interpret)))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if arguments.interpret:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

    from gpu_checks.run import run

    mode = "engine" if arguments.engine else "tune" if arguments.tune else "check"
    minutes = arguments.minutes or (8 if mode == "check" and not arguments.interpret else 0)
    return run(mode, arguments.interpret, arguments.only, minutes, arguments.out)


if __name__ == "__main__":
    sys.exit(main())
