"""Tells a machine that has no GPU from one that has lost it. The second must fail, as it does without snug."""

import ctypes
import os
from pathlib import Path

from vllm.logger import init_logger

logger = init_logger("vllm.snug")

_NO_DEVICES = ("", "-1", "none", "void")  # What CUDA and NVIDIA's container runtime take for no GPU.


def _sign_of_a_gpu() -> str | None:
    for variable in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        if variable in os.environ:
            is_off = os.environ[variable].strip() in _NO_DEVICES
            if is_off and variable == "CUDA_VISIBLE_DEVICES":
                return None
            if not is_off:
                return f"{variable} is set"
    if device := next(Path("/dev").glob("nvidia[0-9]*"), None):
        return f"{device} exists"
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return "NVIDIA's driver is installed"


def has_lost_its_gpu() -> bool:
    """For a process in which vLLM has found no device."""
    sign = _sign_of_a_gpu()
    if sign is not None:
        logger.warning_once(
            "vLLM found no GPU, but %s, so snug does not fall back to the CPU. Check nvidia-smi, or to run on the CPU "
            'set CUDA_VISIBLE_DEVICES="".',
            sign,
            scope="process",
        )
    return sign is not None
