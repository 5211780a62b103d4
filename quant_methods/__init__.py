"""snug's numbers: its options, the formats of checkpoints, and INT4 experts.

From `--quantization snug` to a kernel, in the order in which things happen:

1. `options` reads the `snug` key of `--additional-config`, and `formats` tells what kind of checkpoint this is.
2. engine_ext/configuration/configure.py gives a quantized checkpoint back to vLLM's own method if snug has no work in
   it. The path then ends here.
3. vLLM builds the quantization config in `config`. An FP8 or INT4 checkpoint gets one from `checkpoint_configs`.
4. Each layer asks that config for its method. `base_config` passes the question on to `layer_methods`.
5. Routed experts get a subclass of `experts.int4.Int4Experts`. On a GPU, `kernel_choice` says which one: by default
   that on vLLM's kernels, until a table records that snug's beat them. On the CPU it is `CpuInt4Experts`, from
   engine_ext/cpu/layers/experts.py, which the plugin registers in `cpu_methods`.
6. When a layer has loaded, its method rounds the weights with `kernels.int4`, and lays them out for its kernel.
7. In each step, the method calls a kernel of `kernels.experts`, or one of vLLM's.

`offline` reads, calibrates and compresses checkpoints without an engine.
"""
