"""INT4 experts as vLLM's quantization methods. The arithmetic is in `quant_methods.kernels`.

- `int4`: `Int4Experts`, which loads and rounds a layer on any device. A subclass lays the result out for its kernel.
- `cuda`: the choice of a subclass on a GPU, and the subclass that runs on vLLM's kernels.
- `triton_kernel`: the subclass that runs on snug's Triton kernels.
- `activation`: vLLM's description of an activation, as snug's kernels take it.
- `padding`: what vLLM's kernels add to an expert's size.
- `modular`: what snug's kernels tell vLLM's modular MoE about themselves.
- `sharding`: a weight loader that keeps only this rank's share of the weights that wait to be rounded.

As in vLLM, `w13` is the gate projection's rows and then the up projection's, and `w2` is the down projection.
"""
