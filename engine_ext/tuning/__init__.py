"""Checks, times and tunes the Triton kernels on a GPU, for `snug tune`. It needs only torch and Triton.

cases/        inputs for a kernel, with the check of its output against the reference
benches/      the same at full size, as work by which to judge a tile
plan.py       the sizes of that work
search.py     finds the best tiles
builds.py     compiles the candidates on every core, through compiling.py
timing.py     times a launch
probe.py      times the steps of an engine
report.py     what a run has found
"""
