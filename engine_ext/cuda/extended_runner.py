"""A guarded CUDA worker's runner. vLLM imports its own only once the worker has its device, and so does snug."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from engine_ext.guard.worker.runner import RecordingRunner


class RecordingCudaRunner(RecordingRunner, GPUModelRunner):
    pass
