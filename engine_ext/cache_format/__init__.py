"""Chooses the cache's format: FP8 where this model and device can, and 16 bits elsewhere.

choice.py        the rule, and the reason that the start-up message gives
fp8_trial.py     asks vLLM's attention backends which FP8 format they would serve
off_the_gpu.py   asks them in another process, so that this one does not start CUDA
int4.py          the 4-bit cache, which only the user chooses
capacity.py      how many requests a cache holds
"""
