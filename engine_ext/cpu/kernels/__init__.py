"""The CPU's kernels for RMS norm, rotary embedding, routing and recurrent layers. Nothing here imports vLLM.

The products and the experts are in `quant_methods.kernels`, and attention is in `attention_backends.kernels`.
"""
