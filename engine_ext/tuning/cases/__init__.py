"""Seeded work for a kernel, on any device. A case has `fill`, `launch` and `check`.

`fill` draws new inputs into the same tensors, as a step does before a graph is replayed.
"""
