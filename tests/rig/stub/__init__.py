"""vLLM's CUDA configuration and layers without a GPU, on a stub driver that runs nothing.

stub_gpus.py          for tests: builds the driver, from nvml.c, and runs a process on it
on_stub_gpu.py        such a process, which reports what vLLM chooses for each of several engines
loads_on_stub_gpu.py  another, which reports the tensors that each of several checkpoints lacks
meta_models.py        for both: builds a model's layers on the meta device
"""
