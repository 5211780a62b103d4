"""The devices that `--gpu` names."""

import contextlib
import math
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str  # As the driver reports it. vLLM chooses some kernels by it.
    capability: tuple[int, int] | None  # None for the CPU.
    memory_gib: float  # As nvidia-smi reports it.


GPUS = {
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 40.0),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 80.0),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 45.0),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 79.6),
    "h20": Gpu("NVIDIA H20", (9, 0), 95.6),
    "h200": Gpu("NVIDIA H200", (9, 0), 140.4),
    "b200": Gpu("NVIDIA B200", (10, 0), 179.1),
    "b300": Gpu("NVIDIA B300 SXM6 AC", (10, 3), 268.6),
}
CPU = "cpu"
CHOICES = f"{', '.join(GPUS)}, {CPU}, or a Hopper GPU's memory in GiB"


def gpu_named(name: str, memory_gib: float | None) -> Gpu:
    """`memory_gib` takes the place of the device's own."""
    if memory_gib is not None and not 0 < memory_gib < math.inf:
        raise ValueError("--memory must be above 0.")
    if name.lower() == CPU:
        if memory_gib is None:
            raise ValueError("--gpu cpu needs --memory, in GiB for each rank.")
        return Gpu(CPU, None, memory_gib)
    gpu = GPUS.get(name.lower()) or _hopper_with(name)
    return gpu._replace(memory_gib=memory_gib or gpu.memory_gib)


def _hopper_with(memory_gib: str) -> Gpu:
    with contextlib.suppress(ValueError):
        if 0 < float(memory_gib) < math.inf:
            return GPUS["h100"]._replace(memory_gib=float(memory_gib))
    raise ValueError(f"--gpu must be {CHOICES}.")
