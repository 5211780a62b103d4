"""vLLM's CPU worker, with snug's kernels and its own share of the cores."""

import os
from typing import Any

import numba
import numpy as np
import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.worker.cpu_worker import CPUWorker

from engine_ext.cpu import nixl
from engine_ext.cpu.graphs import DecodeGraphs, can_replay
from engine_ext.cpu.layers.install import install_layers_for, require_cpu_layers
from engine_ext.cpu.operations.register import define_operations
from quant_methods.kernels.simd.amx import USABLE as HAS_AMX
from quant_methods.options import read_options

define_operations()

_NUM_WARM_UP_REQUESTS = 4
_LONG_PROMPT_TOKENS = 512


class SnugCpuWorker(CPUWorker):
    """The worker of every engine on this platform, whether or not the engine has asked for snug."""

    graphs: DecodeGraphs | None = None

    def __init__(self, vllm_config: VllmConfig, local_rank: int, *args: Any, **kwargs: Any) -> None:
        self.options = read_options(vllm_config.additional_config)
        num_threads = torch.get_num_threads()
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            num_threads = _take_share_of_cores(vllm_config.parallel_config, local_rank)
        _set_num_threads(num_threads)

        install_layers_for(vllm_config.model_config)
        transfer = vllm_config.kv_transfer_config
        if transfer is not None and transfer.has_connector("NixlConnector"):
            nixl.install()
        super().__init__(vllm_config, local_rank, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        require_cpu_layers(self.get_model())

    def compile_or_warm_up_model(self) -> Any:
        """The warm-up compiles snug's kernels. That takes a few requests, not the full batch that vLLM would run."""
        # The layers have registered Triton kernels to warm up. A new registry has none.
        self.model_runner.jit_warmup_registry = JitWarmupRegistry(self.vllm_config)
        max_num_seqs = self.scheduler_config.max_num_seqs
        self.scheduler_config.max_num_seqs = min(max_num_seqs, _NUM_WARM_UP_REQUESTS)
        try:
            compilation_times = super().compile_or_warm_up_model()
        finally:
            self.scheduler_config.max_num_seqs = max_num_seqs
        if HAS_AMX:  # Only a long prompt gives the experts enough rows for the matrix units.
            self.model_runner._dummy_run(min(_LONG_PROMPT_TOKENS, self.scheduler_config.max_num_batched_tokens))

        if can_replay(self.vllm_config, self.options):
            model = self.get_model()
            self.graphs = DecodeGraphs(model.forward, self.model_config.dtype)
            # It must be a bound method. vLLM would keep any other callable in a cache, and the model with it.
            model.forward = self.graphs.__call__
        return compilation_times

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.graphs is not None:
            self.graphs.recorded.clear()  # A graph would go on reading the old weights' memory.
        super().reload_weights(*args, **kwargs)


def _take_share_of_cores(parallel: ParallelConfig, local_rank: int) -> int:
    """Binds this process to its part of the cores that it may use. Returns the number of threads that it should run."""
    num_workers = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    worker_index = parallel.local_world_size * (parallel.data_parallel_rank_local or 0) + local_rank
    num_threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:  # Then torch's default is for the whole machine.
        num_threads = max(num_threads // num_workers, 1)

    cores = _share_of_cores(os.sched_getaffinity(0), worker_index, num_workers)
    os.sched_setaffinity(0, cores)
    parallel.assigned_physical_gpu_ids = None  # vLLM would take these for NUMA nodes, and want one for each rank.
    return min(num_threads, len(cores))


def _share_of_cores(cores: set[int], worker_index: int, num_workers: int) -> set[int]:
    """Where there are more workers than cores, several get the same core."""
    shares = np.array_split(sorted(cores), min(num_workers, len(cores)))
    return set(shares[worker_index % len(cores)].tolist())


def _set_num_threads(num_threads: int) -> None:
    """If numba and torch ask for the same number, OpenMP reuses one team of threads for both."""
    # numba goes first, since starting its threads resets OpenMP's default, which torch relies on.
    numba.set_num_threads(min(num_threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(num_threads)
