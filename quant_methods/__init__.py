"""snug's numbers: its options, the formats of checkpoints, and INT4 experts.

From `--quantization snug` to a kernel, in the order in which things happen:

1. engine_ext/plugin.py registers `config.SnugConfig`, and engine_ext/configuration/wrappers.py hooks the configuration.
2. `options` reads the `snug` key of `--additional-config`, and `formats` tells what kind of checkpoint this is.
3. engine_ext/configuration/configure.py gives a quantized checkpoint back to vLLM's own method if snug has no work in
   it. The path then ends here.
4. vLLM builds the quantization config in `config`. An FP8 or INT4 checkpoint gets one from `checkpoint_configs`.
5. Each layer asks that config for its method. `base_config` passes the question on to `layer_methods`.
   The experts of `kept_layer` keep the checkpoint's own method.
6. Routed experts get a subclass of `experts.int4.Int4Experts`. On the CPU it is `CpuInt4Experts`, from
   engine_ext/cpu/layers/experts.py. On a GPU, `experts.cuda.int4_on_cuda` chooses: vLLM's kernels, unless the option or
   a table prefers snug's. An INT4 checkpoint that vLLM would serve on the same kernel keeps vLLM's own method.
7. When a layer has loaded, its method rounds the weights with `kernels.int4`, and lays them out for its kernel.
8. In each step, the method calls `kernels.experts`, or a kernel of vLLM's. The products themselves are in
   `kernels.linear`: `cpu_int4._tile`, `cpu_amx._int4_products` and `cuda_int4.product`.

`offline` reads, calibrates and compresses checkpoints without an engine.
"""
