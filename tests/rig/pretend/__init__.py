"""Two stand-ins that let vLLM's CUDA platform run where it otherwise could not.

pretend_gpu.py stands in for the GPU, and bare.py for vLLM's compiled operations. A rehearsal needs both. A real GPU
whose vLLM was not compiled for it needs only the second.
"""
