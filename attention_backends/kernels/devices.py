"""Picks an operation's kernels for a device. Triton is imported only for a GPU, and numba only for the CPU."""

import importlib
from types import ModuleType

import torch

KERNELS = {"cpu": "cpu", "cuda": "cuda"}  # Each device's file in an operation's folder. Tests change it.


def kernels_of(operation: ModuleType, device: torch.device) -> ModuleType:
    """`operation` is a package with a cpu.py and a cuda.py, which have the same functions."""
    return importlib.import_module(f"{operation.__name__}.{KERNELS[device.type]}")
