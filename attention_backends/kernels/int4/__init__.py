"""The 4-bit cache, for GQA and MLA. Start at layout.py, and then codec.py and reference.py.

cpu.py and cuda.py each have `write_recent`, `pack` and `attend`, which a step calls in that order.
"""
