"""Collectives between CPU ranks: a quick sum on one machine, and those that data parallelism needs."""

from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.parallel_state import in_the_same_node_as


class LocalCommunicator(CpuCommunicator):
    """In a tensor-parallel group on one machine, the first rank adds up the others' parts, over Unix sockets.

    Gloo hands each sum between threads, which takes milliseconds when a rank has no core to spare for them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The first rank has a connection to each other rank, and those have one each. Without any, Gloo sums.
        self.connections: list[Connection] = []
        if self.unique_name.startswith("tp") and all(in_the_same_node_as(self.cpu_group)):
            self.connections = self._connect()

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if not self.connections or not input_.numel():
            return super().all_reduce(input_)
        tensor = input_.contiguous()
        if self.rank_in_group == 0:
            self._sum_for_all_ranks(tensor)
        else:
            (first_rank,) = self.connections
            first_rank.send_bytes(_bytes_of(tensor))
            first_rank.recv_bytes_into(_bytes_of(tensor))
        return tensor

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        """`sizes` gives each rank's number of rows. Gloo gathers only equal parts, so this pads them."""
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        sizes = sizes or [len(input_)] * self.world_size
        padding = input_.new_zeros(max(sizes) - len(input_), *input_.shape[1:])
        padded_parts = self.all_gather(torch.cat([input_, padding]), 0).chunk(self.world_size)
        return torch.cat([part[:size] for part, size in zip(padded_parts, sizes, strict=True)])

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = self.all_reduce(input_.clone())
        equal_size = total.shape[dim] // self.world_size
        parts = total.split(sizes or equal_size, dim)
        return parts[self.rank_in_group]

    def _connect(self) -> list[Connection]:
        with Listener(family="AF_UNIX", backlog=self.world_size) as listener:
            addresses = [listener.address]  # The broadcast replaces it with the first rank's.
            torch.distributed.broadcast_object_list(addresses, self.ranks[0], self.cpu_group)
            if self.rank_in_group == 0:
                return [listener.accept() for _ in range(self.world_size - 1)]
            return [Client(addresses[0])]

    def _sum_for_all_ranks(self, tensor: torch.Tensor) -> None:
        """`tensor` holds this rank's part, then each other rank's in turn, and at the end the sum."""
        sum_dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        total = tensor.to(sum_dtype, copy=True)
        for connection in self.connections:
            connection.recv_bytes_into(_bytes_of(tensor))
            total += tensor
        tensor.copy_(total)
        for connection in self.connections:
            connection.send_bytes(_bytes_of(tensor))


def _bytes_of(tensor: torch.Tensor) -> Any:
    """The memory of a contiguous tensor, not a copy."""
    return tensor.view(-1).view(torch.uint8).numpy()
