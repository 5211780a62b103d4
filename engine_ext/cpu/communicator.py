"""Collectives between CPU ranks: quick sums on one machine, and what data parallelism needs."""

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

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        """Each rank has its own number of rows. Gloo gathers only equal parts."""
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        sizes = sizes or [len(input_)] * self.world_size
        padded = torch.cat([input_, input_.new_zeros(max(sizes) - len(input_), *input_.shape[1:])])
        parts = self.all_gather(padded, 0).chunk(self.world_size)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = self.all_reduce(input_.clone())
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
