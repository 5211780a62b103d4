"""vLLM's CPU worker, with snug's kernels and its own share of the cores."""

import os
from typing import Any

import numba
import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.worker.cpu_worker import CPUWorker

from engine_ext.cpu import nixl
from engine_ext.cpu.graphs import DecodeGraphs, can_replay
from engine_ext.cpu.layers import dense as layers
from engine_ext.cpu.operations import batch as batch_operations  # noqa: F401  (importing defines them)
from engine_ext.cpu.operations import sampling as sampling_operations  # noqa: F401  (importing defines them)

layers.install()

_WARM_UP_REQUESTS = 4


def share_of_cores(cores: set[int], index: int, workers: int) -> set[int]:
    """Where there are more workers than cores, they have to share."""
    return set(np.array_split(sorted(cores), min(workers, len(cores)))[index % len(cores)].tolist())


class SnugCpuWorker(CPUWorker):
    graphs: DecodeGraphs | None = None

    def __init__(self, vllm_config: VllmConfig, local_rank: int, *args: Any, **kwargs: Any) -> None:
        parallel, threads = vllm_config.parallel_config, torch.get_num_threads()
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            workers = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
            index = parallel.local_world_size * (parallel.data_parallel_rank_local or 0) + local_rank
            cores = share_of_cores(os.sched_getaffinity(0), index, workers)
            os.sched_setaffinity(0, cores)
            # vLLM would take these for NUMA nodes, and want one for each rank.
            parallel.assigned_physical_gpu_ids = None
            threads = min(len(cores), threads if "OMP_NUM_THREADS" in os.environ else max(threads // workers, 1))
        # With teams of one size, OpenMP reuses the same threads for both. numba goes first: starting its pool
        # resets OpenMP's default, which is torch's.
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)
        if vllm_config.model_config.use_mla:  # Its imports take a second.
            from engine_ext.cpu.layers import indexer

            indexer.install()
        if vllm_config.kv_transfer_config is not None and vllm_config.kv_transfer_config.has_connector("NixlConnector"):
            nixl.install()
        super().__init__(vllm_config, local_rank, *args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        """The warm-up compiles our kernels. It needs a few requests for that, not the full batch that vLLM runs."""
        self.model_runner.jit_warmup_registry = JitWarmupRegistry(self.vllm_config)  # Without layers' Triton kernels.
        limit = self.scheduler_config.max_num_seqs
        self.scheduler_config.max_num_seqs = min(limit, _WARM_UP_REQUESTS)
        try:
            return super().compile_or_warm_up_model()
        finally:
            self.scheduler_config.max_num_seqs = limit
            if can_replay(self.vllm_config):
                self.graphs = DecodeGraphs(self.get_model().forward)
                # A bound method: vLLM would keep any other callable in a cache, and the model with it.
                self.get_model().forward = self.graphs.__call__

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.graphs is not None:
            self.graphs.recorded.clear()
        super().reload_weights(*args, **kwargs)
