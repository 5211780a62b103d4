"""A layer of routed experts. For each token x, the sum over its chosen experts of

    router_weight * (w2 @ activation(w13 @ x + w13_bias) + w2_bias)

In most models there are no biases, `w13` holds an expert's gate rows and then its up rows, and the activation is
silu(gate) * up. An assignment is one token's choice of one expert, and has the number `token * topk + choice`.

- `form`: the other activations, and the biases.
- `reference`: the definition, with the tensors' shapes.
- `cpu`: in numba, for INT4, FP8, MXFP4 and unquantized weights. `cpu_activation` has its activation.
- `cuda`: the launcher of the Triton kernels, for INT4 weights. The kernels are in `cuda_few`, for few tokens, and in
  `cuda_many`. `cuda_shared` has the steps that both take.
"""
