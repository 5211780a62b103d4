"""Arithmetic on tensors. Nothing here imports vLLM.

- `int4`: the INT4 format, and the rounding to it.
- `linear`: matrix products, with a module for each device and format of weights.
- `experts`: a whole layer of routed experts, built on those products.
- `simd`: the vectors and the launcher that every CPU kernel of snug uses.
- `tuning`: the tables of tile sizes for every Triton kernel of snug.

An operation has a `reference.py` in plain torch, against which its kernels are tested.
"""
