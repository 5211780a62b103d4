"""A driver that tells vLLM which GPUs it has, and runs nothing."""

import json
import re
import subprocess
from pathlib import Path

import vllm

from rig.processes import run_python

# Each GPU's name, and the major number of its compute capability.
GPUS = {"sm_80": ("NVIDIA A100-SXM4-80GB", 8), "sm_90": ("NVIDIA H100 80GB HBM3", 9), "sm_100": ("NVIDIA B200", 10)}

_CUDA_ERROR_NO_DEVICE = 100


def _driver_functions():
    """The functions of CUDA's driver that vLLM's compiled libraries link to."""
    libraries = Path(vllm.__file__).parent.rglob("*.so")
    undefined_symbols = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    return set(re.findall(r"U (cu[A-Z]\w+)", undefined_symbols))


def build_driver(folder, gpu):
    """Builds the driver's two libraries in `folder`. Returns the environment in which a process finds them."""
    failing_functions = [f"int {name}(void) {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n" for name in _driver_functions()]
    (folder / "cuda.c").write_text("".join(failing_functions))
    (folder / "deep_ep.py").write_text("Buffer = Config = EventOverlap = object\n")  # Only its presence matters.
    name, major = GPUS[gpu]
    compiler = ["cc", "-shared", "-fPIC", f'-DNAME="{name}"', f"-DMAJOR={major}"]
    subprocess.run([*compiler, folder / "cuda.c", "-o", folder / "libcuda.so.1"], check=True)
    subprocess.run([*compiler, Path(__file__).with_name("nvml.c"), "-o", folder / "libnvidia-ml.so.1"], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(folder),
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton on, as on a GPU, though Triton finds no device.
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Otherwise vLLM asks an outside host for FlashInfer's kernels.
    }


def choices_on(gpu, cases, folder):
    """What vLLM chooses for each case, or its error. on_stub_gpu.py says what a case holds."""
    (folder / "cases.json").write_text(json.dumps(cases))
    run_python("-m", "rig.stub.on_stub_gpu", folder / "cases.json", folder / "found.json", **build_driver(folder, gpu))
    return json.loads((folder / "found.json").read_text())
