"""What happens before any engine: which platform starts, and what a vLLM without the plugin does."""

import os
import subprocess

import pytest

from rig.engines import on_the_cpu
from rig.models.checkpoints import tiny_config
from rig.processes import run_python

PLATFORM = "from vllm.platforms import current_platform; print(type(current_platform).__name__)"
NVML_UNKNOWN_ERROR = "int nvmlInitWithFlags(unsigned flags) { return 999; }"


@pytest.fixture
def broken_driver(tmp_path):
    """As in a container that has lost the right to its devices."""
    (tmp_path / "nvml.c").write_text(NVML_UNKNOWN_ERROR)
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "nvml.c", "-o", tmp_path / "libnvidia-ml.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


@on_the_cpu
@pytest.mark.skipif("CUDA_VISIBLE_DEVICES" in os.environ, reason="the CPU was asked for")
def test_machine_that_has_lost_its_gpu_fails_as_without_snug_unless_the_cpu_is_asked_for(broken_driver):
    lost = run_python("-c", PLATFORM, **broken_driver)
    assert lost.stdout.split()[-1] == "UnspecifiedPlatform"
    assert "NVIDIA's driver is installed, so snug does not fall back to the CPU" in lost.stdout + lost.stderr
    asked_for = run_python("-c", PLATFORM, CUDA_VISIBLE_DEVICES="", **broken_driver)
    assert asked_for.stdout.split()[-1] == "SnugCpuPlatform"


@on_the_cpu
@pytest.mark.parametrize(
    ("variables", "starts"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, False),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, True),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": ""}, True),
    ],
)
def test_cpu_does_not_stand_in_for_a_gpu_that_was_asked_for(monkeypatch, variables, starts):
    from engine_ext.plugin import cpu_platform

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (cpu_platform() is not None) == starts


WITHOUT_THE_PLUGIN = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
registry._run_in_subprocess = lambda function: function()  # This saves importing vLLM in a second process.
for spelling in ("snug", "snug_guard"):
    try:
        EngineArgs(sys.argv[1], quantization=spelling, skip_tokenizer_init=True).create_model_config()
    except ValueError as error:
        print(error)
"""


def test_vllm_without_the_plugin_refuses_both_spellings(tmp_path):
    tiny_config("moe").save_pretrained(tmp_path)
    output = run_python("-c", WITHOUT_THE_PLUGIN, tmp_path, VLLM_PLUGINS="snug_cpu").stdout
    assert "Unknown quantization method: snug." in output
    assert "Unknown quantization method: snug_guard." in output
