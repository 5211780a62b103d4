"""Holds snug and llama.cpp to AVX2, on a processor that has more."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

_LLAMA_CPP = Path(__file__).resolve().parents[1] / "build" / "llama_cpp" / "avx2"

FOR_SNUG = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def for_llama_cpp() -> dict[str, str]:
    """The variables for a second build of the installed release. The first call compiles it, which takes minutes."""
    libraries = _LLAMA_CPP / "llama_cpp" / "lib"
    if not libraries.exists():
        release = f"llama-cpp-python=={importlib.metadata.version('llama-cpp-python')}"
        from_source = ["--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
        command = [sys.executable, "-m", "pip", "install", *from_source, "--target", str(_LLAMA_CPP), release]
        options = {"CMAKE_ARGS": "-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF"}  # Its default instructions then end at AVX2.
        subprocess.run(command, env=os.environ | options, stdout=sys.stderr, check=True)
    return {"LLAMA_CPP_LIB_PATH": str(libraries), "LD_LIBRARY_PATH": str(libraries)}
