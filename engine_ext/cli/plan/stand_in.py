"""Makes this process pass for a worker on a GPU that the machine need not have. No kernel can run in it afterwards.

vLLM asks for its platform as it is imported, so `become` comes first, and the functions import what they need.
"""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from engine_ext.cli.plan.gpus import Gpu

MAX_GPUS = 1024


def become(gpu: Gpu) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU may be serving.
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # Otherwise vLLM asks NVIDIA's server for them.
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"  # Its warnings would come once for each column.
    gc.disable()  # The process is short, and the collector would take a third of its time.
    sys.unraisablehook = lambda unraisable: None  # Some layers call the driver as they are deleted.
    if gpu.capability is not None:
        _load_empty_driver()
        _install_platform(gpu, gpu.capability)

    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    registry._run_in_subprocess = lambda function: function()  # A child would not have this platform.
    load_general_plugins()


def _load_empty_driver() -> None:
    """vLLM's compiled libraries link to the driver, but call it only from kernels. So they load if they bind lazily."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libcuda.so.1"
        try:
            subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull, "-o", path], check=True)
            ctypes.CDLL(path)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ValueError(f"It needs a C compiler named cc, and a TMPDIR that allows programs: {error}.") from None
    sys.setdlopenflags(os.RTLD_LAZY)


def _install_platform(gpu: Gpu, capability: tuple[int, int]) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    major, minor = capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        total_memory=int(gpu.memory_gib * 2**30),
        multi_processor_count=132,  # It sizes only small buffers.
        is_integrated=False,
    )
    answer_for_the_driver(properties)

    class PlannedPlatform(NonNvmlCudaPlatform):
        @classmethod
        def device_count(cls) -> int:
            return MAX_GPUS

        @classmethod
        def logical_device_id_to_visible_device_id(cls, device_id: int) -> int:
            return device_id

    vllm.platforms._current_platform = PlannedPlatform()


def answer_for_the_driver(properties: Any) -> None:
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (properties.major, properties.minor)
    torch.cuda.get_device_name = lambda device=None: properties.name


@contextlib.contextmanager
def as_rank(config: Any, rank: int) -> Iterator[None]:
    """Inside this context, vLLM has the groups of that rank, and every new tensor is on the meta device."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    with (
        set_current_vllm_config(config),
        _groups_without_peers(config.parallel_config, rank),
        set_default_torch_dtype(config.model_config.dtype),
        _without_a_device(),
    ):
        init_workspace_manager(torch.device("meta"))
        yield


@contextlib.contextmanager
def _groups_without_peers(parallel: Any, rank: int) -> Iterator[None]:
    """vLLM lays the groups out by its own rules, over torch's process group that sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    new_group = torch.distributed.new_group

    def coordinator(group_ranks: list[list[int]], local_rank: int, backend: str, **others: Any) -> Any:
        own_ranks = [ranks for ranks in group_ranks if rank in ranks]
        return parallel_state.GroupCoordinator(own_ranks, local_rank, backend, use_device_communicator=False)

    world_size = parallel.world_size_across_dp
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        with (
            mock.patch.object(torch.distributed, "new_group", lambda ranks, **others: new_group(ranks)),
            mock.patch.multiple(parallel_state, init_model_parallel_group=coordinator, _NODE_COUNT=parallel.nnodes),
        ):
            parallel_state._WORLD = coordinator([list(range(world_size))], 0, "fake")
            parallel_state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
                backend="fake",
            )
            yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


@contextlib.contextmanager
def _without_a_device() -> Iterator[None]:
    """Some models make streams, name the device of their buffers, or share memory between ranks."""
    from torch.distributed import _symmetric_memory

    with (
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle, current_device=lambda: "meta"),
        mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, synchronize=lambda: None),
        mock.patch.multiple(_symmetric_memory, empty=torch.empty, rendezvous=lambda storage, group: _Shared(storage)),
        torch.device("meta"),
        _CudaAsMeta(),
    ):
        yield


class _CudaAsMeta(TorchFunctionMode):
    """Gives each of torch's functions the meta device wherever its caller names a GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.device:
            args = [_cuda_as_meta(value) for value in args]
            kwargs = {name: _cuda_as_meta(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _cuda_as_meta(value: Any) -> Any:
    names_a_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "meta" if names_a_gpu else value


class _Idle:
    """Stands in for a stream or an event."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Shared:
    """Stands in for memory that every rank maps."""

    multicast_ptr = 0

    def __init__(self, storage: torch.Tensor) -> None:
        self.get_buffer = lambda *args: storage
        self.barrier = lambda: None
