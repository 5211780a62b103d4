"""Gloo between the ranks of pretend GPUs."""

from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class Communicator(DeviceCommunicatorBase):
    pass
