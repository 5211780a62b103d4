import contextlib
import functools
import os

import pytest
import torch
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from engine_ext.extend.releases import installed_release

from rig.logs import listening
from rig.models.checkpoints import save_tiny
from rig.models.published import MODELS, save_published
from rig.models.recent import save_recent
from rig.pools import Prefiller


def pytest_configure():
    if os.environ.get("SNUG_TEST_DEVICE") == "cuda" and not current_platform.is_cuda():
        pytest.exit("These tests were asked to run on CUDA, but vLLM found no GPU.", returncode=1)
    if current_platform.is_cpu():
        # vLLM would otherwise start a process, and import itself again, for each architecture that it has not seen.
        registry._run_in_subprocess = lambda function: function()
    if os.environ.get("TRITON_INTERPRET") and current_platform.is_cpu():
        # vLLM's GPU runner and snug's Triton guard, interpreted, around the CPU's model kernels.
        from attention_backends.kernels.devices import KERNELS

        type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda cls: False)
        KERNELS["cpu"] = "cuda"
    if os.environ.get("TRITON_INTERPRET"):
        from attention_backends.guard.checksums import cuda

        cuda._SLOT_TILE = 64  # The interpreter's time goes by programs. The kernels' own tests keep the real tile.


def pytest_runtest_setup(item):
    if os.environ.get("TRITON_INTERPRET") and not current_platform.is_cpu() and torch.cuda.is_available():
        pytest.skip("the interpreter stands in for a GPU, and this machine has one")
    if item.get_closest_marker("two_ranks") and current_platform.is_cuda() and current_platform.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return functools.cache(lambda family="moe", **kwargs: save_tiny(tmp_path_factory.mktemp("tiny"), family, **kwargs))


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return functools.cache(lambda **kwargs: save_published(tmp_path_factory.mktemp("published"), **kwargs))


@pytest.fixture(scope="session")
def recent(tmp_path_factory):
    @functools.cache
    def checkpoint(name, **changes):
        if name == "Nemotron 3" and installed_release() == "0.35" and current_platform.is_cpu():
            pytest.skip("vLLM 0.35 refuses experts without a gate on the CPU")
        return save_recent(tmp_path_factory.mktemp("recent"), name, **changes)

    return checkpoint


@pytest.fixture(scope="session")
def family(published, recent):
    """A checkpoint of any family in the table of docs/models.md."""
    return lambda name: published(**MODELS[name], scaled=True) if name in MODELS else recent(name)


@pytest.fixture(scope="module")
def prefiller():
    with contextlib.closing(Prefiller()) as prefiller:
        yield prefiller


@pytest.fixture
def errors(monkeypatch):
    """What a server would raise for each request that ends with an error. Without a cause, that is a bare 500."""
    found = []
    stock = OutputProcessor.process_outputs

    def process_outputs(processor, outputs, *arguments, **keywords):
        found.extend(output.error for output in outputs if output.finish_reason == FinishReason.ERROR)
        return stock(processor, outputs, *arguments, **keywords)

    monkeypatch.setattr(OutputProcessor, "process_outputs", process_outputs)
    return found


@pytest.fixture
def log():
    with listening() as log:
        yield log
