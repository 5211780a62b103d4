"""Tensor-parallel sums between CPU ranks on one machine."""

from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.parallel_state import in_the_same_node_as


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


class LocalCommunicator(CpuCommunicator):
    """The first rank adds up the others' parts, over Unix sockets.

    Gloo hands each sum between threads, which takes milliseconds when a rank has no core to spare for them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.links: list[Connection] = []
        if self.unique_name.startswith("tp") and all(in_the_same_node_as(self.cpu_group)):
            with Listener(family="AF_UNIX", backlog=self.world_size) as listener:
                address = [listener.address]
                torch.distributed.broadcast_object_list(address, self.ranks[0], self.cpu_group)
                first = self.rank_in_group == 0
                self.links = [listener.accept() for _ in self.ranks[1:]] if first else [Client(address[0])]

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if not self.links or not input_.numel():
            return super().all_reduce(input_)
        part = input_.contiguous()
        if self.rank_in_group:
            self.links[0].send_bytes(_bytes(part))
            self.links[0].recv_bytes_into(_bytes(part))
            return part
        total = part.to(torch.float32 if part.is_floating_point() else part.dtype, copy=True)
        for link in self.links:
            link.recv_bytes_into(_bytes(part))
            total += part
        part.copy_(total)
        for link in self.links:
            link.send_bytes(_bytes(part))
        return part
