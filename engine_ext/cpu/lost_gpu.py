"""Tells a machine that has no GPU from one that has lost it. The second must fail, as it does without snug."""

import ctypes
import os
from pathlib import Path

from vllm.logger import init_logger

logger = init_logger("vllm.snug")

_NO_DEVICES = ("", "-1", "none", "void")  # CUDA and NVIDIA's container runtime take these values for no GPU.


def has_lost_its_gpu() -> bool:
    """For a process in which vLLM has found no device. If so, this also logs why the CPU does not stand in."""
    sign = _sign_of_a_gpu()
    if sign is None:
        return False
    logger.warning_once(
        "vLLM found no GPU, but %s, so snug does not fall back to the CPU. Check nvidia-smi, or to run on the CPU "
        'set CUDA_VISIBLE_DEVICES="".',
        sign,
        scope="process",
    )
    return True


def _sign_of_a_gpu() -> str | None:
    """What shows that this machine was meant to have a GPU, as a clause for the warning."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # The user's word settles it, either way.
        return "CUDA_VISIBLE_DEVICES is set" if _names_a_device("CUDA_VISIBLE_DEVICES") else None
    if _names_a_device("NVIDIA_VISIBLE_DEVICES"):
        return "NVIDIA_VISIBLE_DEVICES is set"
    device_file = next(Path("/dev").glob("nvidia[0-9]*"), None)
    if device_file is not None:
        return f"{device_file} exists"
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return "NVIDIA's driver is installed"


def _names_a_device(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in _NO_DEVICES
