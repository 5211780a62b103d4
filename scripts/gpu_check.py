"""Checks and times snug's Triton kernels on this machine's GPU. Run it from a clone; docs/kernels.md explains it.

This file only prepares the environment, and then becomes `python -m gpu_checks`. Triton and vLLM read their variables
as they are imported, and the code under test must be this clone's, whether or not snug is installed.
"""

import argparse
import os
import sys
from pathlib import Path

CLONE = Path(__file__).resolve().parents[1]


def is_rehearsal() -> bool:
    """All other arguments are for gpu_checks/__main__.py."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--interpret", action="store_true")
    arguments, _ = parser.parse_known_args()
    return arguments.interpret


def environment(rehearsal: bool) -> dict[str, str]:
    paths = [str(CLONE), str(CLONE / "tests"), str(CLONE / "scripts")]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    variables = {
        "VLLM_LOGGING_LEVEL": "WARNING",  # The user's own value overrides this one.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_INTERPRET": "1" if rehearsal else "0",
        # These keep vLLM and its dependencies off the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if rehearsal:
        variables["CUDA_VISIBLE_DEVICES"] = ""
        variables["TORCHDYNAMO_DISABLE"] = "1"
    return variables


if __name__ == "__main__":
    # -P keeps the working directory, which may be another clone, off the path.
    command = [sys.executable, "-P", "-m", "gpu_checks", *sys.argv[1:]]
    os.execve(sys.executable, command, environment(is_rehearsal()))
