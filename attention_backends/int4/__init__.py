"""`--kv-cache-dtype snug_int4` in vLLM, on the CPU and on CUDA. ../kernels/int4/layout.py describes the format.

specs.py      a layer's two caches, as vLLM is to allocate them
recent.py     the layer that owns the second cache
backends.py   the GQA and MLA backends
"""
