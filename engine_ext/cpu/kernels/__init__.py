"""The CPU's kernels for a model's small layers, RMS norm and rotary embedding. Nothing here imports vLLM.

The products and the experts are in `quant_methods.kernels`, and attention is in `attention_backends.kernels`.
"""
