"""Builds a model's layers as a CUDA worker would, but on the meta device. The process needs the stub driver."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed import _symmetric_memory
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_dp_group,
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager


def prepare_process():
    _answer_for_the_driver()
    # vLLM would otherwise start a process, and import itself again, to inspect each architecture.
    registry._run_in_subprocess = lambda function: function()


def build_model(config, scratch):
    """The first rank's layers. `scratch` is a folder that lasts as long as the process builds models."""
    if not model_parallel_is_initialized():
        with set_current_vllm_config(VllmConfig()):
            init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            initialize_model_parallel(backend="gloo")
    tp_size = config.parallel_config.tensor_parallel_size
    dp_size = config.parallel_config.data_parallel_size
    with (
        mock.patch.object(get_tp_group(), "world_size", tp_size),
        mock.patch.object(get_dp_group(), "world_size", dp_size),
        mock.patch.object(get_ep_group(), "world_size", tp_size * dp_size),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        _as_a_worker(),
    ):
        return initialize_model(config)


def _answer_for_the_driver():
    """torch would ask CUDA for these, and the stub driver answers only through NVML."""
    major, minor = current_platform.get_device_capability()
    properties = SimpleNamespace(
        name=current_platform.get_device_name(),
        major=major,
        minor=minor,
        multi_processor_count=132,
        total_memory=current_platform.get_device_total_memory(),
    )
    type(current_platform).device_count = classmethod(lambda cls: 8)
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.get_device_properties = lambda device=None: properties


@contextlib.contextmanager
def _as_a_worker():
    """Some models make streams, name the device of their buffers, or share memory between ranks."""
    with (
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle, current_device=lambda: "meta"),
        mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, synchronize=lambda: None),
        mock.patch.multiple(_symmetric_memory, empty=torch.empty, rendezvous=lambda storage, group: _Shared(storage)),
        torch.device("meta"),
        _CudaAsMeta(),
    ):
        init_workspace_manager(torch.device("meta"))
        yield


class _CudaAsMeta(TorchFunctionMode):
    """Gives each of torch's functions the meta device wherever its caller names a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not torch.device:
            args = [_cuda_as_meta(value) for value in args]
            kwargs = {name: _cuda_as_meta(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _cuda_as_meta(value):
    names_a_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "meta" if names_a_gpu else value


class _Idle:
    """Stands in for a stream or an event."""

    def __init__(self, *args, **kwargs):
        pass


class _Shared:
    """Stands in for memory that every rank maps."""

    multicast_ptr = 0

    def __init__(self, storage):
        self.get_buffer = lambda *args: storage
        self.barrier = lambda: None
