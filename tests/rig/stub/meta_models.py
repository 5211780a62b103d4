"""Builds a model's layers as a CUDA worker would, but on the meta device. The process needs the stub driver."""

from types import SimpleNamespace

from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from engine_ext.cli.plan.stand_in import answer_for_the_driver, as_rank


def prepare_process():
    """torch would ask CUDA for the properties, and the stub driver answers only through NVML."""
    major, minor = current_platform.get_device_capability()
    properties = SimpleNamespace(
        name=current_platform.get_device_name(),
        major=major,
        minor=minor,
        multi_processor_count=132,
        total_memory=current_platform.get_device_total_memory(),
    )
    answer_for_the_driver(properties)
    type(current_platform).device_count = classmethod(lambda cls: 8)
    type(current_platform).logical_device_id_to_visible_device_id = classmethod(lambda cls, device: device)
    # vLLM would otherwise start a process, and import itself again, to inspect each architecture.
    registry._run_in_subprocess = lambda function: function()


def build_model(config):
    """The first rank's layers."""
    with as_rank(config, 0):
        return initialize_model(config)
