"""The cache: how attention writes and reads it, and the rules that it must keep.

    selection.py       chooses between snug's Triton backends and vLLM's own
    gqa_triton.py      the Triton backend for GQA; gqa.py has what it shares with the CPU's
    mla_triton.py      the Triton backend for MLA; triton_base.py has what the two share
    int4/              the 4-bit cache, on any device; mla.py has what its MLA shares with the CPU's
    calibrated.py      applies a calibration in front of any backend; key_transform.py gives it its kernel
    observed.py        stands in for a layer while the engine fits its own calibration
    latent_scales.py   folds MLA's cache scale into the weights
    kernels/           the arithmetic
    guard/             the guard's rules

The CPU's backends are with its platform, in engine_ext/cpu/layers.
"""
