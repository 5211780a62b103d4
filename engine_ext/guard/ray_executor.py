"""The guard's executor under Ray. It has a module of its own, because importing it imports Ray."""

from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

from engine_ext.guard.executor import GatheringExecutor


class GatheringRayExecutor(GatheringExecutor, RayExecutorV2):
    pass
