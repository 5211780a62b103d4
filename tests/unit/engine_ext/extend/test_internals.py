"""What snug relies on in vLLM is still there, and all of it is in `internals.py`."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import msgspec
import pytest
import torch

from engine_ext.cpu.communicator import LocalCommunicator
from engine_ext.cpu.operations.register import define_operations
from engine_ext.cpu.platform import SnugCpuPlatform
from engine_ext.extend.internals import ATTRIBUTES, CALLABLES, FIELDS
from engine_ext.extend.subclasses import subclass_of
from engine_ext.guard.executor import GatheringExecutor
from engine_ext.guard.front_end.responses import FailingResponses
from engine_ext.guard.scheduler.allocation import TaggingBlockPool, TaggingManager
from engine_ext.guard.scheduler.scheduler import GuardedScheduler
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.handoff.connector import NixlConnector
from engine_ext.handoff.decode.receiver import Receiver
from engine_ext.handoff.decode.scheduler import DecodeSide
from engine_ext.handoff.prefill.scheduler import PrefillSide
from engine_ext.handoff.prefill.sender import Sender
from engine_ext.handoff.prefill.worker import PrefillWorker
from engine_ext.handoff.scheduler import PoolScheduler

from rig.processes import run_python


@pytest.mark.parametrize("name", CALLABLES)
def test_vllm_callable_keeps_its_parameters(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert " ".join(parameters) == CALLABLES[name]


@pytest.mark.parametrize("name", FIELDS)
def test_message_has_no_field_that_snug_has_not_considered(name):
    message = pkgutil.resolve_name(name)
    fields = dataclasses.fields(message) if dataclasses.is_dataclass(message) else msgspec.structs.fields(message)
    assert {field.name for field in fields} == set(FIELDS[name].split())


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_vllm_keeps_its_attributes(name):
    source = inspect.getsource(pkgutil.resolve_name(name))
    assert set(ATTRIBUTES[name].split()) <= set(re.findall(r"\w+", source))


@pytest.mark.parametrize(
    ("mixin", "base"),
    [
        (GuardedWorker, "vllm.v1.worker.gpu_worker:Worker"),
        (RecordingRunner, "vllm.v1.worker.gpu.model_runner:GPUModelRunner"),
        (GuardedScheduler, "vllm.v1.core.sched.scheduler:Scheduler"),
        (GatheringExecutor, "vllm.v1.executor.multiproc_executor:MultiprocExecutor"),
        (PoolScheduler, "vllm.v1.core.sched.scheduler:Scheduler"),
        (PrefillWorker, "vllm.v1.worker.gpu_worker:Worker"),
        (FailingResponses, "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"),
        (TaggingBlockPool, "vllm.v1.core.block_pool:BlockPool"),
        (TaggingManager, "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager"),
    ],
)
def test_every_override_is_in_the_table(mixin, base):
    assert_listed(subclass_of(mixin, pkgutil.resolve_name(base)), base)


@pytest.mark.parametrize("subclass", [NixlConnector, PrefillSide, DecodeSide, Sender, Receiver])
def test_every_override_of_the_nixl_connector_is_in_the_table(subclass):
    stock = next(cls for cls in subclass.__mro__ if cls.__module__.startswith("vllm"))
    assert_listed(subclass, f"{stock.__module__}:{stock.__name__}")


@pytest.mark.parametrize("subclass", [SnugCpuPlatform, LocalCommunicator])
def test_every_method_of_the_cpu_platform_overrides_one_of_vllms(subclass):
    methods = [name for name in vars(subclass) if callable(getattr(subclass, name)) and not name.startswith("_")]
    assert methods
    assert [name for name in methods if not inspect.getattr_static(subclass.__base__, name, None)] == []


def assert_listed(subclass, base):
    """`base` is the name in `CALLABLES` of the class of vLLM's that `subclass` extends."""
    stock = pkgutil.resolve_name(base)
    our_names = set()
    for cls in subclass.__mro__:
        if cls.__module__.startswith("engine_ext"):
            our_names.update(vars(cls))
    overrides = {name for name in our_names if hasattr(stock, name) and not name.startswith("__")}
    assert {f"{base}.{name}" for name in overrides - {"_abc_impl"}} <= CALLABLES.keys()


def test_every_operation_of_the_cpu_runner_is_defined_with_its_arity():
    from vllm import _cpu_ops
    from vllm.v1.worker import cpu

    define_operations()
    sources = "".join(path.read_text() for path in Path(cpu.__path__[0]).rglob("*.py"))
    names = set(re.findall(r"\bops\.(\w+_cpu)\(", sources))
    assert len(names) == 10
    for name in names:
        arity = len(inspect.signature(getattr(_cpu_ops, name)).parameters)
        assert len(getattr(torch.ops._C, name).default._schema.arguments) == arity, name


def test_gpu_checks_cases_need_only_torch_and_triton():
    """scripts/gpu_check.py runs them on a machine that has nothing else."""
    code = "import sys, rig.kernels.kernel_cases; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = set(run_python("-c", code).stdout.split())
    assert imported & {"numba", "triton", "vllm", "msgspec", "transformers"} == {"triton"}


def test_kernels_import_neither_vllm_nor_msgspec():
    code = """
import importlib, pkgutil, sys
roots = "quant_methods.kernels", "attention_backends.kernels", "attention_backends.guard", "engine_ext.cpu.kernels"
for root in roots:
    for module in pkgutil.walk_packages(importlib.import_module(root).__path__, f"{root}."):
        importlib.import_module(module.name)
print(*{name.partition(".")[0] for name in sys.modules})
"""
    imported = set(run_python("-c", code).stdout.split())
    assert imported & {"numba", "triton", "vllm", "msgspec"} == {"numba", "triton"}
