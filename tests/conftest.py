import os

import pytest

pytest.register_assert_rewrite("rig")

# vLLM and its dependencies would otherwise contact outside addresses.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    UCX_NET_DEVICES="lo",
    UCX_TLS="tcp,self" + ",cuda_copy" * (os.environ.get("SNUG_TEST_DEVICE") == "cuda"),  # As between two machines.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps Ray on the loopback address.
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every engine compiles vLLM anew.

if os.environ.get("SNUG_TEST_DEVICE") == "pretend":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", OMP_NUM_THREADS="1")  # Ranks inherit the pretence.
    from rig.pretend import bare, pretend_gpu

    pretend_gpu.install()
    bare.install(pretend=True)
