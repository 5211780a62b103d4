"""The links between the ranks of pretend GPUs."""

from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class Communicator(DeviceCommunicatorBase):
    """The base class uses torch.distributed, here over Gloo, where CUDA's communicator would load NCCL."""
